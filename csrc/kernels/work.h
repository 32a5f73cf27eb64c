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

// `taken` must be zero. Rows are cut up only when they are too few to even out by themselves,
// since each piece has to look up its token again.
template <int kWarpsPerBlock = platform::kBlockWarps, class Work>
EP_DEVICE void for_each_piece(const Team& team, const Context& context, uint32_t& taken, int count,
                              Work work) {
  constexpr int kEnoughPerWarp = 16;
  if (team.warp_in_block() >= kWarpsPerBlock) return;
  const bool whole = count >= kEnoughPerWarp * team.warps();
  const int bytes = whole ? context.row_bytes : platform::piece_bytes(context.row_bytes);
  const uint32_t pieces = ceil_div(context.row_bytes, bytes);
  for (uint32_t item = team.warp(); item < count * pieces;) {
    // Asked for early, so that the answer comes while the rows move.
    const int next = team.lane() == 0 ? int(platform::atomic_increment(taken)) : 0;
    const int offset = int(item % pieces) * bytes;
    work(Piece{int(item / pieces), offset, smaller(bytes, context.row_bytes - offset)});
    item = team.blocks() * kWarpsPerBlock + team.shuffle(next, 0);
  }
}

}  // namespace ep
