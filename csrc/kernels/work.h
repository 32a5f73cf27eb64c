// Hands out rows to the grid's warps as they become free, for the planned protocol's transfer.
// Rows differ in cost, so fixed shares would leave a tail of slow warps. Which warp moves a row
// has no effect on any result.
#pragma once

#include "kernels/warp.h"

namespace ep {

// A range of bytes in the rows of one token or arrival.
struct Piece {
  int index;
  Range range;

  EP_DEVICE bool is_first() const { return range.begin == 0; }
};

// Rows are cut up only when they are too few to even out by themselves, since each piece has to
// look up its token again.
EP_DEVICE int usual_piece_bytes(const Team& team, const Context& context, int count) {
  constexpr int kEnoughPerWarp = 16;
  if (count >= kEnoughPerWarp * team.warps()) return context.row_bytes;
  return platform::piece_bytes(context.row_bytes);
}

// `taken` must be zero. Only the first `crew` warps of each block take part.
template <class Work>
EP_DEVICE void for_each_item(const Team& team, uint32_t& taken, uint32_t count, int crew,
                             Work work) {
  if (team.warp_in_block() >= crew) return;
  EP_NO_UNROLL
  for (uint32_t item = team.warp(); item < count;) {
    // Asked for early, so that the answer comes while the rows move.
    const int next = team.lane() == 0 ? int(platform::atomic_increment(taken)) : 0;
    work(item);
    item = team.blocks() * smaller(crew, team.block_warps()) + team.shuffle(next, 0);
  }
}

// The same for the pieces of `count` rows.
template <class Work>
EP_DEVICE void for_each_piece(const Team& team, const Context& context, uint32_t& taken, int count,
                              int bytes, int crew, Work work) {
  const uint32_t pieces = ceil_div(context.row_bytes, bytes);
  for_each_item(team, taken, count * pieces, crew, [&](uint32_t item) {
    const int begin = int(item % pieces) * bytes;
    work(Piece{int(item / pieces), {begin, smaller(begin + bytes, context.row_bytes)}});
  });
}

// A pointer for some of a token's slots, in memory private to one warp.
struct RowList {
  char** rows;
  int size = 0;

  // Keeps the results of `row_of(k)` that are not null, in slot order.
  template <class RowOf>
  EP_DEVICE RowList(const Team& team, const Context& context, RowOf row_of)
      : rows(reinterpret_cast<char**>(team.block_memory()) + team.warp_in_block() * context.top_k) {
    static_assert(platform::kBlockWarps * kMaxTopK * sizeof(char*) <= kBlockBytes);
    team.sync_warp();  // the last list may still be in use
    each(0, context.top_k, kLanes, [&](int first) {
      char* const row = first + team.lane() < context.top_k ? row_of(first + team.lane()) : nullptr;
      const LaneMask lanes = team.ballot(row != nullptr);
      if (row != nullptr) rows[size + count_before(team, lanes)] = row;
      size += platform::count_lanes(lanes);
    });
    team.sync_warp();
  }
};

}  // namespace ep
