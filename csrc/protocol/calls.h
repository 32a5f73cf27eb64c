// The arguments of the kernels, and what they report to the host.
//
// T tokens, K top-k, L local experts, R ranks. An "arrival" is a token that reaches a rank:
// one row in rank layout, one or more in the others.
#pragma once

#include "platform/fp8.h"
#include "protocol/replicas.h"
#include "protocol/route.h"
#include "runtime/segment.h"

namespace ep {

enum class Phase : int32_t {
  kPlan,
  kDispatchStart,
  kRedispatch,
  kDispatchEnd,
  kCombineStart,
  kCombineEnd,
  kReplicas,  // a wait for their weights, which has no header
};

// How far a rank has come. Calls count from 1.
struct Progress {
  uint64_t call;
  Phase phase;
};

// What a wait that failed says of a peer. One that is only missing may be held up by another.
enum class Presence : uint8_t { kArrived, kBlamed, kMissing };

// What all ranks must agree on in a call.
struct Call {
  Phase phase;
  Layout layout;
  bool weighted;
  bool is_static;
  uint16_t layer;
  uint32_t payload;  // the host's code for what travels
  uint64_t route;    // with the signature in its highest 16 bits

  // No branches: each would be a jump to cold code.
  EP_ANYWHERE bool differs_from(const Call& other) const {
    return (phase != other.phase) | (layout != other.layout) | (weighted != other.weighted) |
           (is_static != other.is_static) | (layer != other.layer) | (payload != other.payload) |
           (route != other.route);
  }
};

// kMemory is a failure between calls. It stops whichever call the peers make next.
enum class Cause : int32_t { kArgument, kMemory, kTokens, kExpert, kRows, kArrivals };

// Why a rank turned a static call down. No host hears of it at the time, so it travels in headers.
struct Refusal {
  int32_t rank = 0;
  Cause cause = Cause::kArgument;
  int64_t value = 0;
  int64_t limit = 0;  // for kExpert, the slot
};

// As the host hears of it.
struct DeferredRefusal : Refusal {
  int32_t layer;
};

// What a receiver's buffers hold.
struct Capacity {
  int32_t align = 1;
  int32_t expert_rows = 0;  // the least rows for each expert in padded layout
  int32_t rows = 0;
  int32_t arrivals = 0;
};

// One of this rank's buffers, as this rank and as its peers name it.
struct Buffer {
  char* pointer = nullptr;
  Address address = kNoAddress;

  EP_ANYWHERE bool visible() const { return address != kNoAddress; }
  EP_ANYWHERE Buffer advanced(int64_t bytes) const { return {pointer + bytes, address + bytes}; }
};

struct Scratch {
  Buffer metadata;
  Buffer staging;
  int64_t copy_bytes = 0;  // from one of two copies to the other, or 0 if there is one
  int64_t bytes = 0;       // of one copy
  // It may be too small for the call. The endpoint then decides where the staging begins.
  bool is_rationed = false;
  int64_t posted_bytes = 0;  // at the start of the staging, in which no sums may land

  EP_ANYWHERE Scratch of_epoch(uint64_t epoch) const {
    const int64_t offset = epoch % 2 == 0 ? 0 : copy_bytes;
    return {metadata.advanced(offset), staging.advanced(offset)};
  }
  // Where the sums of a combine in that epoch land.
  EP_ANYWHERE Address landing(uint64_t epoch) const {
    return staging.visible() ? of_epoch(epoch).staging.address + posted_bytes : kNoAddress;
  }
};

// What a rank's scratch holds in a call. The endpoint works it out.
struct Space {
  int32_t arrivals = INT32_MAX;  // at once
  int32_t rows = 0;              // that an exact combine can stage at once
  int32_t chunk = 0;             // tokens of each source, should the call overflow
  int32_t tokens = 0;            // this rank's own, from which all ranks count the chunks
};

struct TransferArgs {
  Status status = Status::kOk;  // this rank's own
  Refusal refusal;
  Layout layout = Layout::kExpert;
  bool weighted = false;
  bool is_static = false;
  // A `RowTransfer` moves the rows, after a dispatch has posted them and before a combine adds
  // them.
  bool overlaps = false;
  bool follows_balancing = false;  // and so ends at once if that has been refused
  uint16_t layer = 0;
  uint16_t signature = 0;  // of all else that must be alike on the ranks of a call with replicas
  uint32_t payload = 0;
  // The masked ranks that have never heard of the scratch. If there are more, it must be replaced.
  int32_t fenced_ranks = kMaxRanks;
  int32_t tokens = 0;
  Plan* plan = nullptr;
  int32_t* arrivals = nullptr;     // [arrivals, arrival_fields(K)]
  const float* weights = nullptr;  // [T, K] in a first dispatch; otherwise one a row
  Buffer rows;                     // dispatch's result or combine's y; maybe not peer-visible
  // Where senders may store the scales of a rank-layout result, by row, and so save a copy.
  Address result_scales = kNoAddress;
  Capacity capacity;
  Scratch scratch;
  // A call that is not static is launched again with this, once it has overflowed.
  bool in_chunks = false;
  bool only_launches = false;  // the host will call `wait` itself
  Space space;

  EP_ANYWHERE bool by_rank() const { return layout == Layout::kRank; }
  // Whether a dispatch's result has one row for each arrival.
  EP_ANYWHERE bool delivers_once() const { return by_rank() || layout == Layout::kIndexed; }
  // All ranks know that of a route, so a call along it needs no peer.
  EP_ANYWHERE bool has_void_route() const { return plan != nullptr && plan->status != Status::kOk; }
};

// Rows of one byte an element, with `words` 32-bit words of scales each.
struct Scales {
  int32_t words = 0;  // none: the rows are in the exchange's type
  bool cast = false;  // otherwise `x` is quantised already
  bool by_column = false;
  bool pack_exponents = false;  // four to a word, at the receiver
  bool posts_packed = false;    // as `PackedRow`s, for a transfer
  platform::Scaling scaling;
  float* sent = nullptr;  // [T, words]; the cast fills it
  uint32_t* received = nullptr;

  EP_ANYWHERE float* of_token(int64_t token) const { return sent + token * words; }
};

struct DispatchArgs : TransferArgs {
  bool along_route = false;  // a redispatch
  bool fresh_plan = false;   // the first launch after the plan kernel, whose last step it runs
  uint8_t counter_set = 0;   // for the transfers that follow
  const char* x = nullptr;
  int64_t x_stride = 0;       // bytes
  const void* ids = nullptr;  // [T, K]
  bool wide_ids = false;      // int64 rather than int32
  // Of the plan's `matrix_rows`. A transfer that is launched before the host has the counts does
  // nothing at all outside these bounds, so its peers just wait for the host to launch another.
  int32_t least_rows = 0;
  int32_t most_rows = -1;  // if negative, there are no bounds
  Scales scales;
  int32_t* counts = nullptr;       // [L]
  int32_t* offsets = nullptr;      // [L + 1]
  int32_t* rank_counts = nullptr;  // [R]
  int32_t* rank_load = nullptr;    // [R], the rows of each rank; or null
  // A layer whose experts can move sends each id on as the expert or slot that now serves it.
  const int32_t* physical_ids = nullptr;  // [E]; or null
  const int32_t* next_holders = nullptr;  // of each of those, the next for its expert; or null
  uint64_t* expert_load = nullptr;        // [L], to which the counts are added; or null
  Balancing balancing;
  float* received_weights = nullptr;
  int64_t* received_ids = nullptr;
  int32_t* index = nullptr;
  // A weighted redispatch puts each row's product with this one's in `received_weights`.
  const char* partners = nullptr;

  EP_ANYWHERE int64_t id_at(int slot) const {
    return wide_ids ? static_cast<const int64_t*>(ids)[slot]
                    : static_cast<const int32_t*>(ids)[slot];
  }
  EP_ANYWHERE bool suits(int matrix_rows, int tokens_received) const {
    return least_rows <= matrix_rows && matrix_rows <= most_rows &&
           tokens_received <= capacity.arrivals;
  }
  EP_ANYWHERE bool is_called_off() const {
    return most_rows >= 0 && (has_void_route() || !suits(plan->matrix_rows, plan->arrivals));
  }
  EP_ANYWHERE const float* sent_weights() const {
    return weighted && !along_route ? weights : nullptr;
  }
  EP_ANYWHERE bool weighs_rows() const { return along_route && weighted; }
  // Whether receivers fetch the rows from the sender's scratch.
  EP_ANYWHERE bool is_posted() const { return is_static || overlaps || weighs_rows(); }
};

// Weights that an exact combine's sources give their own slots, each [T, K]. Each goes with its id
// to the slots that were sent to that expert.
struct SourceWeights {
  const float* weights = nullptr;
  const int64_t* ids = nullptr;
  const int64_t* sent_ids = nullptr;
};

struct CombineArgs : TransferArgs {
  bool sums_rows = true;
  bool packs_sums = false;  // they travel as `PackedRow`s, each at the start of a plain row's place
  bool returns_values = false;  // `weights` is shaped like a batch's, and goes to `values`
  int32_t value_parts = 1;      // how many such tensors there are to add up
  const char* bias = nullptr;   // [T, H]
  char* out = nullptr;          // [T, H]
  float* values = nullptr;      // [T, K]
  SourceWeights by_source{};

  EP_ANYWHERE bool stages_rows(bool exact) const {
    return sums_rows && !overlaps &&
           (packs_sums || !rows.visible() || (!exact && (!by_rank() || weighted)));
  }
  // With a header that crosses nodes.
  EP_ANYWHERE bool may_send_sums(bool exact) const {
    return sums_rows && !exact && !returns_values;
  }
  EP_ANYWHERE bool stages_values(bool exact) const { return returns_values || (exact && weighted); }
};

// What a rank holds of a peer. Any other value is the first epoch in which that peer has no part.
inline constexpr uint64_t kActive = 0;
inline constexpr uint64_t kSuspected = UINT64_MAX - 1;  // the ranks are agreeing on that epoch
inline constexpr uint64_t kGone = UINT64_MAX;           // it has left, but no call has missed it

inline constexpr int kKeptRefusals = 64;

// Words that a kernel copies between this rank's flags and its host, in host memory.
struct HostCopy {
  uint64_t* to;
  uint64_t* from;
  int32_t words;
  uint64_t* claimed;  // on the device: the number of the last copy that a warp has taken
  uint64_t asked;     // its number, which publishes the fields before it
  uint64_t done;
};

// Host memory that the kernels can reach.
struct Mailbox {
  // To the host. `sequence` publishes the fields before it, and the [L] counts after the mailbox.
  Plan plan;
  Status status;
  int32_t most_tokens;  // of any rank, if calls can overflow
  uint64_t sequence;

  // To the host: how many chunks the last call that overflowed took.
  uint64_t chunks;

  // To the host. A ring, which `refused_calls` publishes.
  DeferredRefusal refusals[kKeptRefusals];
  uint64_t refused_calls;

  // To the host, once. `failure` publishes the fields before it.
  Progress failed_at;
  Progress last_handshake;
  Call calls[kMaxRanks];
  Presence presence[kMaxRanks];
  uint64_t failure;  // a Status

  // To the host, with masks: when the present long wait began, or 0, and whom it is for.
  uint64_t awaited[kMaxRanks];
  uint64_t waiting_since;
  HostCopy copy;

  // To the kernels.
  uint64_t interrupted;
  uint64_t gone[kMaxRanks];

  EP_ANYWHERE int32_t* counts() { return reinterpret_cast<int32_t*>(this + 1); }
};

// Rows that this rank's kernels have moved over links.
struct Traffic {
  uint64_t dispatched;  // these two between the ranks of a node
  uint64_t combined;
  uint64_t dispatched_between_nodes;
  uint64_t combined_between_nodes;
};

}  // namespace ep
