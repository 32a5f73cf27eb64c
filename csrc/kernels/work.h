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

// Where each row has that many `pieces`, of that many `bytes`.
template <class Index>
EP_DEVICE Piece piece_at(const Context& context, Index item, Index pieces, int bytes) {
  const int begin = int(item % pieces) * bytes;
  return {int(item / pieces), {begin, smaller(begin + bytes, context.row_bytes)}};
}

// In fixed shares, of which this is number `warp`. Rows are cut up when the warps outnumber them.
template <class Step>
EP_DEVICE void each_piece(const Context& context, int warp, int warps, int rows, bool whole,
                          Step step) {
  const int bytes =
      whole || rows >= 2 * warps ? context.row_bytes : platform::piece_bytes(context.row_bytes);
  const int pieces = ceil_div(context.row_bytes, bytes);
  each(warp, rows * pieces, warps, [&](int item) { step(piece_at(context, item, pieces, bytes)); });
}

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
  for_each_item(team, taken, count * pieces, crew,
                [&](uint32_t item) { work(piece_at(context, item, pieces, bytes)); });
}

// A pointer for some of a token's slots, in memory private to one warp.
struct RowList {
  // Of the block's memory, for all its warps.
  static constexpr int kBytes = platform::kBlockWarps * kMaxTopK * sizeof(char*);
  static_assert(kBytes <= kBlockBytes);

  char** rows;
  int size = 0;

  // Keeps the results of `row_of(k)` that are not null, in slot order.
  template <class RowOf>
  EP_DEVICE RowList(const Team& team, const Context& context, RowOf row_of)
      : RowList(team, context, context.top_k, row_of) {}

  // The same for `count` numbers, of which at most top_k give a row.
  template <class RowOf>
  EP_DEVICE RowList(const Team& team, const Context& context, int count, RowOf row_of)
      : rows(reinterpret_cast<char**>(team.block_memory()) + team.warp_in_block() * context.top_k) {
    team.sync_warp();  // the last list may still be in use
    each(0, count, kLanes, [&](int first) {
      char* const row = first + team.lane() < count ? row_of(first + team.lane()) : nullptr;
      const LaneMask lanes = team.ballot(row != nullptr);
      if (row != nullptr) rows[size + count_before(team, lanes)] = row;
      size += platform::count_lanes(lanes);
    });
    team.sync_warp();
  }
};

}  // namespace ep
