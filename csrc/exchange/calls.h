// The arguments of the kernels, and what they report to the host.
//
// T tokens, K top-k, L local experts, R ranks. An "arrival" is a token that reaches a rank:
// one row in rank layout, one or more in expert layout.
#pragma once

#include "memory/segment.h"
#include "types.h"

namespace ep {

enum class Layout : int32_t { kExpert, kRank };

// Ordered by precedence: the verdict of a call is the highest that any rank gives.
enum class Verdict : int32_t {
  kGo,
  kResize,   // a receiver's buffers do not fit what comes; nothing was moved
  kShare,    // a rank has segments that its peers must map first; nothing was moved
  kRefused,  // a rank has bad input or no memory; nothing was moved
  // From here on the exchange is unusable.
  kMismatch,
  kTimeout,
  kLost,
  kInterrupted,
};

enum class Phase : int32_t { kPlan, kDispatchStart, kDispatchEnd, kCombineStart, kCombineEnd };

// What all ranks must agree on in a call.
struct Call {
  Phase phase;
  Layout layout;
  int32_t weighted;
  uint64_t route;
};

// Where one (token, slot) goes. The token travels with its last slot on each rank.
struct alignas(16) Slot {
  int32_t expert;        // local number on `rank`
  int32_t row;           // in that rank's result
  int32_t arrival;       // -1 unless this is the token's last slot on `rank`
  int16_t rank;          // -1 for a skipped slot
  int16_t rows_on_rank;  // how many rows the token has there
};

inline constexpr int32_t kNoBadSlot = INT32_MAX;

// The head of a route's plan; [T, K] slots follow it.
struct alignas(16) Plan {
  uint64_t id;
  Verdict verdict;
  int32_t rows;
  int32_t arrivals;
  int32_t first_own_arrival;
  int32_t own_arrivals;
  int32_t bad_slot;         // the first with no valid expert
  int32_t tokens_per_warp;  // of the plan kernel

  EP_ANYWHERE Slot* slots() { return reinterpret_cast<Slot*>(this + 1); }
  EP_ANYWHERE const Slot* slots() const { return reinterpret_cast<const Slot*>(this + 1); }
};

// A sender describes each arrival to its receiver in K + 1 notes. The first K give the slot's
// row (expert layout) or local expert (rank layout), or -1; the last gives the token's number.
struct alignas(8) Note {
  int32_t value;
  float weight;
};

// Padded to whole 32-byte sectors, which memory can take without reading them first.
EP_ANYWHERE constexpr int notes_per_arrival(int top_k) { return round_up(top_k + 1, 4); }

// One of this rank's buffers, as this rank and as its peers name it.
struct Buffer {
  char* pointer = nullptr;
  Address address = kNoAddress;
};

struct CommonArgs {
  Verdict status = Verdict::kGo;  // this rank's own
  Layout layout = Layout::kExpert;
  bool weighted = false;
  int32_t tokens = 0;
  Plan* plan = nullptr;
};

struct PlanArgs : CommonArgs {
  const void* ids = nullptr;  // [T, K]
  bool wide_ids = false;      // int64 rather than int32
  int32_t align = 1;
  int32_t* counts = nullptr;       // [L]
  int32_t* offsets = nullptr;      // [L + 1]
  int32_t* rank_counts = nullptr;  // [R]
};

struct TransferArgs : CommonArgs {
  const float* weights = nullptr;  // dispatch: [T, K]; combine: one a row
  Buffer rows;                     // dispatch's result or combine's y; maybe not peer-visible
  Buffer staging;                  // a row for each arrival that cannot use `rows` directly
  Buffer notes;                    // dispatch: each arrival's notes; combine: a weight each
  int32_t* arrivals = nullptr;     // [arrivals, K + 1], the notes' values
};

struct DispatchArgs : TransferArgs {
  bool fresh_plan = false;  // the first launch after the plan kernel, whose last step it runs
  const char* x = nullptr;
  int64_t x_stride = 0;  // bytes
  // The buffers are sized before the plan is known; outside these bounds the verdict is kResize.
  int32_t min_rows = 0;
  int32_t max_rows = 0;
  int32_t max_arrivals = 0;
  int32_t align = 1;
  const int32_t* counts = nullptr;
  const int32_t* offsets = nullptr;
  float* received_weights = nullptr;
  int64_t* received_ids = nullptr;
};

struct CombineArgs : TransferArgs {
  const char* bias = nullptr;  // [T, H]
  char* out = nullptr;         // [T, H]

  EP_ANYWHERE bool needs_staging() const {
    return status == Verdict::kGo &&
           (layout == Layout::kExpert || rows.address == kNoAddress || weighted);
  }
};

// Host memory that the kernels can reach; [L] counts follow it.
struct Mailbox {
  // To the host. `ticket` publishes the fields before it, and the counts.
  Plan plan;
  Verdict verdict;
  uint64_t ticket;

  // To the host, once. `failure` publishes the fields before it.
  Phase failed_phase;
  Call calls[kMaxRanks];
  uint8_t blamed[kMaxRanks];
  uint64_t failure;  // a Verdict

  // To the kernels.
  uint64_t interrupted;
  uint64_t gone[kMaxRanks];

  EP_ANYWHERE int32_t* counts() { return reinterpret_cast<int32_t*>(this + 1); }
};

// Rows that this rank's kernels have moved over links.
struct Traffic {
  uint64_t dispatched;
  uint64_t combined;
};

}  // namespace ep
