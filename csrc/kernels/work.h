// Hands out rows to warps as they become free. Rows differ in cost, so fixed shares would leave
// a tail of slow warps. Which warp moves a row has no effect on any result.
#pragma once

#include "kernels/warp.h"

namespace ep {

// A range of bytes in the rows of one token or arrival.
struct Piece {
  int index;
  int offset;
  int bytes;

  EP_DEVICE bool is_first() const { return offset == 0; }
  // The piece's place in row `row` of an array.
  template <class Byte>
  EP_DEVICE Byte* in(const Context& context, Byte* rows, int64_t row) const {
    return context.row(rows, row) + offset;
  }
};

// Rows are cut up only when they are too few to even out by themselves, since each piece has to
// look up its token again.
EP_DEVICE int usual_piece_bytes(const Team& team, const Context& context, int count) {
  constexpr int kEnoughPerWarp = 16;
  if (count >= kEnoughPerWarp * team.warps()) return context.row_bytes;
  return platform::piece_bytes(context.row_bytes);
}

// A sum of several rows takes a pass for each few bytes, so it pays to give every warp a share.
EP_DEVICE int summed_piece_bytes(const Team& team, const Context& context, int count) {
  const int usual = usual_piece_bytes(team, context, count);
  if (count == 0 || count * 2 > team.warps()) return usual;
  const int share = ceil_div(context.row_bytes, team.warps() / count);
  return smaller(usual, round_up(share, platform::finest_piece_bytes(context.row_bytes)));
}

// The warps that take part: of the first `per_block` in each block, all but the first `excused`.
struct Crew {
  int per_block = platform::kBlockWarps;
  int excused = 0;
};

// `taken` must be zero.
template <class Work>
EP_DEVICE void for_each_piece(const Team& team, const Context& context, uint32_t& taken, int count,
                              int bytes, Crew crew, Work work) {
  if (team.warp_in_block() >= crew.per_block || team.warp() < crew.excused) return;
  const uint32_t workers = team.blocks() * crew.per_block - crew.excused;
  const uint32_t pieces = ceil_div(context.row_bytes, bytes);
  const uint32_t items = count * pieces;
  for (uint32_t item = team.warp() - crew.excused; item < items;) {
    // Asked for early, so that the answer comes while the rows move.
    const int next =
        team.lane() == 0 && items > workers ? int(platform::atomic_increment(taken)) : 0;
    const int offset = int(item % pieces) * bytes;
    work(Piece{int(item / pieces), offset, smaller(bytes, context.row_bytes - offset)});
    item = workers + team.shuffle(next, 0);
  }
}

// Counts threads from the last warp, which is the least likely to have rows to move.
EP_DEVICE int thread_from_end(const Team& team) {
  return (team.warps() - 1 - team.warp()) * kLanes + team.lane();
}

}  // namespace ep
