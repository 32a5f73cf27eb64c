// How the low-latency kernels share out rows: each warp looks up and moves one piece of a row at a
// time, and waits for no other.
#pragma once

#include "kernels/warp.h"
#include "kernels/work.h"

namespace ep::low_latency {

// As a copy in which these are constants, so that the compiler drops the code for other calls.
template <class Args>
EP_DEVICE Args of_static_call(Args args) {
  args.status = Status::kOk;
  args.is_static = true;
  return args;
}

// The warps of a block that small calls give no piece, and that do the other work meanwhile.
inline constexpr int kSpareWarps = platform::kBlockWarps / 2;

EP_DEVICE Piece piece_at(const Context& context, const Shares& shares, int number) {
  const int index = shares.pieces.divide(number);
  const int begin = (number - index * shares.pieces.value) * shares.piece_bytes;
  return {index, {begin, smaller(begin + shares.piece_bytes, context.row_bytes)}};
}

// The rows that a warp adds, in lane order.
struct Terms {
  char* rows[kLanes];
  float weights[kLanes];
};

class Pieces {
 public:
  // Whole block.
  EP_DEVICE Pieces(const Team& team, const Context& context, const Shares& shares)
      : team_(team),
        context_(context),
        shares_(shares),
        memory_(*reinterpret_cast<Memory*>(team.block_memory())) {
    if (!are_many()) return;
    if (team.thread_in_block() == 0) memory_.taken = 0;
    team.sync_block();
  }

  template <class Step>
  EP_DEVICE void each(int rows, Step step) const {
    EP_NO_UNROLL
    for (int number = team_.warp();
         number < smaller(rows * shares_.pieces.value, shares_.most_pieces);) {
      step(piece_at(context_, shares_, number));
      if (!are_many()) return;
      const int taken = team_.lane() == 0 ? int(platform::atomic_increment(memory_.taken)) : 0;
      number = team_.warps() + team_.shuffle(taken, 0) * team_.blocks() + team_.block();
    }
  }

  // One warp. Adds the rows of the lanes that have one. A partial sum has few terms, and is read
  // again soon.
  template <class T, bool kIsFinal, bool kRoundTerms>
  EP_DEVICE void sum(char* out, const char* row, float weight, Range range) const {
    Terms& terms = memory_.terms[team_.warp_in_block()];
    const LaneMask lanes = team_.ballot(row != nullptr);
    if (row != nullptr) {
      terms.rows[count_before(team_, lanes)] = const_cast<char*>(row);
      terms.weights[count_before(team_, lanes)] = weight;
    }
    const bool weighted = any_lane(team_, weight != 1.0f);
    team_.sync_warp();
    platform::RowSum<T, kRoundTerms>{team_,         out,      terms.rows,
                                     terms.weights, weighted, platform::count_lanes(lanes),
                                     range.begin,   range.end}
        .template in_batches<kIsFinal ? 1 : 2, kIsFinal>();
    team_.sync_warp();
  }

 private:
  // Whether a warp may get more than one.
  EP_DEVICE bool are_many() const { return shares_.most_pieces > team_.warps(); }

  struct Memory {
    Terms terms[platform::kBlockWarps];
    uint32_t taken;
  };
  static_assert(sizeof(Memory) <= kBlockBytes);

  const Team& team_;
  const Context& context_;
  const Shares& shares_;
  Memory& memory_;
};

}  // namespace ep::low_latency
