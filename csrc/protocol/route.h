// What a dispatch leaves for later calls along its route: a plan, and a table of arrivals.
// Both protocols leave the same.
#pragma once

#include "types.h"

namespace ep {

// kIndexed is for `Experts`. Rows arrive in rank layout, but all tables are those of the expert
// layout, and an index gives each of its rows' arrival.
enum class Layout : int32_t { kExpert, kRank, kPadded, kIndexed };

// Ordered by precedence: the status of a call is the highest that any rank gives.
enum class Status : int32_t {
  kOk,
  kOverflow,  // a rank's scratch cannot hold the call, whose tokens must go in chunks
  kShare,     // a rank has segments that its peers must map first; nothing was moved
  kRefused,   // a rank has bad input or no memory; nothing was moved
  kDeferred,  // the same in a static call, whose hosts hear of it later
  // From here on the exchange is unusable.
  kMismatch,
  kCorrupt,  // what came from another node names something that does not exist
  kTimeout,
  kLost,
  kInterrupted,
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

// The head of a plan. [T, K] slots follow it, then a span for each local expert and one for the
// end.
struct alignas(16) Plan {
  uint64_t id;
  Status status;
  int32_t rows;
  int32_t matrix_rows;  // of the result, surplus included; in padded layout, of one expert
  int32_t widest_padding;
  int32_t arrivals;
  int32_t first_own_arrival;
  int32_t own_arrivals;
  int32_t bad_slot;  // the first with no valid expert
  uint64_t unused;

  // An expert's rows. Padding lies between them and the next span.
  struct Span {
    int32_t first;
    int32_t count;
  };

  EP_ANYWHERE Slot* slots() { return reinterpret_cast<Slot*>(this + 1); }
  EP_ANYWHERE Span* spans(int slot_count) { return reinterpret_cast<Span*>(slots() + slot_count); }
};

// An arrival's first K fields give each slot's row (in rank layout its local expert), or -1.
// The token's number and its rank follow.
EP_ANYWHERE constexpr int arrival_fields(int top_k) { return top_k + 2; }

// In the planned protocol a sender sends these fields as metadata, each with a weight.
struct alignas(8) MetadataField {
  int32_t value;
  float weight;
};

// Padded to whole 32-byte sectors, which memory can take without reading them first.
EP_ANYWHERE constexpr int metadata_fields(int top_k) { return round_up(arrival_fields(top_k), 4); }
// The arrival's scales come after its metadata.
EP_ANYWHERE constexpr int metadata_bytes(int top_k, int scale_words) {
  return metadata_fields(top_k) * int(sizeof(MetadataField)) + round_up(scale_words * 4, 32);
}

// In the one-pass protocol it posts its slots, before their rows are known.
struct alignas(16) PostedSlot {
  int32_t rank;
  int32_t expert;
  int32_t number;  // among the sender's slots for that expert
  float weight;
};

// The metadata of the one-pass protocol: a rank's own posted slots, then for each source a list of
// the tokens to fetch from it.
//
// With masks, each source stores its slots on their receivers, since a masked rank must follow no
// number that a peer may have overwritten. A combine's values then get room before them.
struct PostedLayout {
  int64_t slots_at = 0;
  int64_t source_bytes = 0;  // from one source's slots to the next's
  int64_t tokens_at = 0;
  int64_t bytes = 0;

  static constexpr PostedLayout of(int64_t max_tokens, int top_k, int ranks, bool masks) {
    const int64_t slots = max_tokens * top_k * sizeof(PostedSlot);
    const int64_t values = round_up<int64_t>(ranks * max_tokens * top_k * sizeof(float), 16);
    const int64_t tokens_at = masks ? values + ranks * slots : slots;
    return {masks ? values : 0, masks ? slots : 0, tokens_at,
            tokens_at + int64_t(max_tokens * ranks * sizeof(int32_t))};
  }
};

// Where the sums of a static or overlapped combine land in their source's scratch.
struct Landing {
  int32_t token_rows = 0;
  int32_t slot_step = 0;
  int32_t rank_step = 0;

  // By slot or by rank, whichever is less. With masks no row is ever written by two ranks.
  static constexpr Landing of(int ranks, int top_k, bool exact, bool masks) {
    if (masks && exact) return {ranks * top_k, 1, top_k};
    return !masks && (exact || top_k < ranks) ? Landing{top_k, 1, 0} : Landing{ranks, 0, 1};
  }

  // The row that takes what `rank` has for slot k of a token.
  EP_ANYWHERE int64_t row(int64_t token, int k, int rank) const {
    return token * token_rows + (k * slot_step + rank * rank_step);
  }
};

}  // namespace ep
