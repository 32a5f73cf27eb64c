// The memory that an exchange's kernels keep between calls, and how it is laid out.
#pragma once

#include "protocol/calls.h"
#include "protocol/row_transfer.h"

namespace ep {

// What a rank tells every peer at the start of a kernel. `epoch` publishes the rest.
struct alignas(128) Header {
  Call call;
  Status status;
  Capacity capacity;
  Space space;
  Refusal refusal;
  Address rows;
  Address staging;
  Address metadata;
  Address scales;
  uint64_t epoch;
};

static_assert(sizeof(Header) == 128);

struct alignas(128) DoneFlag {
  uint64_t epoch;
  uint64_t weights_sent;  // the epoch in which replicas last got theirs
};

// A view of segment 0 of some rank; each entry is written by one source rank, or by its own host.
// Headers and counts are double-buffered by epoch, since a peer can be one kernel ahead and no
// more. A column of counts is an expert (in order of rank, then local number) or, after those, a
// rank.
struct Flags {
  char* base;
  int ranks;
  int most_columns;  // of any layer, so that a source has the same places in all

  EP_ANYWHERE Header& header(uint64_t epoch, int source) const {
    return reinterpret_cast<Header*>(base)[int(epoch % 2) * ranks + source];
  }
  EP_ANYWHERE DoneFlag& done_flag(int source) const {
    return reinterpret_cast<DoneFlag*>(base + 2 * ranks * sizeof(Header))[source];
  }
  EP_ANYWHERE uint64_t& done(int source) const { return done_flag(source).epoch; }
  EP_ANYWHERE uint64_t& weights_sent(int source) const { return done_flag(source).weights_sent; }
  EP_ANYWHERE uint64_t& mask(int peer) const {
    return reinterpret_cast<uint64_t*>(&done_flag(ranks))[peer];
  }
  EP_ANYWHERE uint64_t& masked_ranks() const { return mask(ranks); }
  EP_ANYWHERE int32_t* counts(uint64_t epoch, int source) const {
    return column_sets(int(epoch % 2)) + source * most_columns;
  }
  // Of the sources before that one, in the last plan.
  EP_ANYWHERE int32_t* sums(int source) const { return column_sets(2) + source * most_columns; }
  EP_ANYWHERE static size_t bytes(int ranks, int columns) {
    return ranks * (2 * sizeof(Header) + sizeof(DoneFlag) + 3 * columns * sizeof(int32_t)) +
           round_up((ranks + 1) * sizeof(uint64_t), size_t{128});
  }

 private:
  EP_ANYWHERE int32_t* column_sets(int set) const {
    return reinterpret_cast<int32_t*>(base + bytes(ranks, 0)) + set * ranks * most_columns;
  }
};

// A peer's header for the running kernel, with its addresses resolved.
struct Peer {
  char* rows;  // null when they are not visible from here; in an overlapped call, where sums land
  char* staging;
  char* metadata;
  Address scales;
  int32_t first_arrival;  // of its tokens here
  bool is_masked;
};

// Pieces of work handed out so far, by step. Cleared at the start of each transfer, which is
// after its staging step and before the other two.
struct Taken {
  uint32_t staging;
  uint32_t crossing;
  uint32_t spreading;
  int32_t staged_rows;  // that an exact combine has asked for
};

inline constexpr int kReadyCounters = 256;

struct alignas(128) TransferCounters {
  uint32_t ready[kReadyCounters];
  uint32_t taken[kMostChunks];  // batches of rows
  uint32_t clusters;            // of a GEMM, that have started
};

// Private to a rank, and zero at first.
struct State {
  uint64_t epoch;
  Status status;
  int32_t bad_slot_key;  // kNoBadSlot minus the first bad slot, so that zero means none
  uint64_t refused_calls;
  Traffic traffic;
  Taken taken;
  uint32_t finished_blocks;
  bool any_rows_visible;
  bool lacks_rows;  // the call's route may have rows from masked ranks
  Progress last_handshake;
  char* landed;  // the sums of the last static combine or overlapped call
  Peer peers[kMaxRanks];
  TransferCounters transfers[kCounterSets * kMostTransfers];
  uint64_t link_is_free_at;
};

struct ExpertLocation {
  int32_t rank;
  int32_t expert;
};

inline constexpr int kMaxPlanBlocks = 16;
inline constexpr int kSlotsPerPlanBlock = 1024;
// With many experts fewer warps count, so that the tallies stay within this many entries.
inline constexpr int kTallyBudget = 1 << 18;

// The plan kernel's work space: rows of one entry a column.
struct Tallies {
  int32_t* base;
  int blocks;
  int warps;  // per block
  int columns;

  // Counted by lower ranks; after the layout step, plus the expert's offset.
  EP_ANYWHERE int32_t* before_rank() const { return base; }
  EP_ANYWHERE int32_t* total() const { return base + columns; }
  EP_ANYWHERE int32_t* of_block(int block) const { return base + (2 + block) * columns; }
  EP_ANYWHERE int32_t* of_warp(int block, int warp) const {
    return of_block(blocks + block * warps + warp);
  }
  EP_ANYWHERE static int rows(int blocks, int warps) { return 2 + blocks * (1 + warps); }
};

struct Network;

struct Context {
  int layer;
  int rank;
  int ranks;
  Divisor by_ranks;
  int experts;
  int local_experts;
  int most_local_experts;  // of any rank
  int top_k;
  Divisor by_top_k;
  int hidden;
  int row_bytes;
  int max_tokens;
  int token_limit;  // of any call
  int most_columns;
  bool exact;
  bool masks;
  Landing landing;
  PostedLayout posted;
  uint32_t tick_nanoseconds;
  uint64_t timeout_ticks;
  uint64_t sequence;
  uint64_t reported_refusals;
  State* state;
  Mailbox* mailbox;
  char* flags;            // this rank's
  char* const* segments;  // [R, kMaxSegments]
  const ExpertLocation* locations;
  const int32_t* first_expert;  // [R + 1]
  int32_t* tallies;
  uint64_t* waited;  // [R] nanoseconds; or null
  bool* active;      // [R], with masks; or null
  // With masks: a row of zeros, and room for one token's sums.
  char* zeros;
  char* discarded_sums;
  Network* network;  // null within one node
  int nodes;
  int round_tokens;  // of this call, between nodes
  bool spans_nodes;
  // A call that overflows moves one chunk of each rank's tokens at a time.
  bool in_chunk = false;
  int first_token = 0;
  int chunk_tokens = 0;

  EP_ANYWHERE int columns() const { return experts + ranks; }
  EP_ANYWHERE int experts_on(int owner) const {
    return first_expert[owner + 1] - first_expert[owner];
  }
  EP_ANYWHERE int expert_column(const Slot& slot) const {
    return first_expert[slot.rank] + slot.expert;
  }
  EP_ANYWHERE int rank_column(int peer) const { return experts + peer; }
  EP_ANYWHERE char* resolve(int owner, Address address) const {
    return address == kNoAddress ? nullptr : resolve_visible(owner, address);
  }
  EP_ANYWHERE char* resolve_visible(int owner, Address address) const {
    const Address offset = address & ((Address{1} << kOffsetBits) - 1);
    return segments[owner * kMaxSegments + int(address >> kOffsetBits)] + offset;
  }
  // A graph keeps a call's pointers, but the memory behind an address can change while it sleeps.
  EP_ANYWHERE Scratch resolve(Scratch own) const {
    own.metadata.pointer = resolve(rank, own.metadata.address);
    own.staging.pointer = resolve(rank, own.staging.address);
    return own;
  }
  EP_ANYWHERE Flags flags_of(int owner) const { return {resolve(owner, 0), ranks, most_columns}; }
  EP_ANYWHERE Flags own_flags() const { return {flags, ranks, most_columns}; }
  template <class Byte>
  EP_ANYWHERE Byte* row(Byte* first, int64_t index) const {
    return first + index * row_bytes;
  }

  EP_ANYWHERE const Peer& self() const { return state->peers[rank]; }
  EP_ANYWHERE int32_t* fields(const TransferArgs& args, int64_t arrival) const {
    return args.arrivals + arrival * arrival_fields(top_k);
  }

  // Whether a combine's rows are stored on their sources, rather than fetched.
  EP_ANYWHERE bool lands(const CombineArgs& args) const {
    return (args.is_static || args.overlaps) && !spans_nodes && !in_chunk;
  }

  // Other exchanges' scratch holds any routing within its budget.
  EP_ANYWHERE bool can_overflow() const { return spans_nodes || exact; }
  // Whether a rank's token moves now, and how many of `tokens` do.
  EP_ANYWHERE bool is_due(int token) const {
    return !in_chunk || (token >= first_token && token - first_token < chunk_tokens);
  }
  EP_ANYWHERE int count_due(int tokens) const {
    return in_chunk ? larger(smaller(tokens - first_token, chunk_tokens), 0) : tokens;
  }
  // Where an arrival's metadata and row lie in its receiver's scratch.
  EP_ANYWHERE int place(int arrival, int source, int token) const {
    return in_chunk ? source * chunk_tokens + (token - first_token) : arrival;
  }

  // A copy whose rows are those that travel. This and `specialized` make it one of a single node,
  // so that the compiler drops all that is for several.
  EP_ANYWHERE Context carrying(const Scales& scales) const {
    Context copy = across<1>();
    if (scales.words != 0) copy.row_bytes = hidden;
    return copy;
  }

  // A copy in which the non-zero template values are constants that the compiler can fold.
  template <int kRanks, int kRowBytes = 0>
  EP_ANYWHERE Context specialized() const {
    Context copy = across<1>();
    if (kRanks != 0) copy.ranks = kRanks;
    if (kRowBytes != 0) copy.row_bytes = kRowBytes;
    return copy;
  }

  // Zero stands for any number of nodes but one.
  template <int kNodes>
  EP_ANYWHERE Context across() const {
    Context copy = *this;
    copy.spans_nodes = kNodes != 1;
    if (kNodes > 1) copy.nodes = kNodes;
    copy.in_chunk = false;
    copy.first_token = 0;
    return copy;
  }

  EP_ANYWHERE Context chunk(int first, int tokens) const {
    Context copy = *this;
    copy.in_chunk = true;
    copy.first_token = first;
    copy.chunk_tokens = tokens;
    return copy;
  }
};

// The most that a block has room for in one round.
inline constexpr int kRoundJobs = 256;
inline constexpr int kRoundEntries = 2304;

// How a kernel's work is shared out. The host works it out.
struct Shares {
  int round_size = 0;
  // For numbering a dispatch's slots:
  int warps = 1;  // of each block
  Divisor tokens_per_warp;
  // Where these lie in a block's own memory, or 0 if they do not fit.
  int slots_at = 0;
  int tallies_at = 0;
  // For the low-latency kernels, whose warps each move a piece of a row:
  Divisor pieces{};  // of a row
  int piece_bytes = 0;
  int most_pieces = 0;  // of all rows
};

// What the warps of the planning block tell each other. It lies at the start of its memory.
struct alignas(16) RowCounts {
  int32_t rows[kMaxRanks];  // that each rank receives
};

template <class Args>
struct Launch {
  Context context;
  Args args;
  Shares shares = {};
};

}  // namespace ep
