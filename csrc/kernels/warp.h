// Loops, and warp-wide building blocks, which every lane of the warp must call together.
#pragma once

#include "kernels/context.h"
#include "platform/device.h"

namespace ep {

using platform::kLanes;
using platform::LaneMask;
using platform::Team;

// Most of these loops run once. Unrolled, they would fill the instruction cache for nothing.
template <class Index, class Step>
EP_DEVICE void each(Index first, Index end, int stride, Step step) {
  EP_NO_UNROLL
  for (Index index = first; index < end; index += stride) step(index);
}

template <class Step>
EP_DEVICE void each_lane(const Team& team, int count, Step step) {
  each(team.lane(), count, kLanes, step);
}

template <class Step>
EP_DEVICE void each_in_block(const Team& team, int count, Step step) {
  each(team.thread_in_block(), count, team.block_threads(), step);
}

// These two start from the block's last thread or warp, which is the least likely to be busy.
template <class Step>
EP_DEVICE void each_from_last_thread(const Team& team, int count, Step step) {
  each(team.block_threads() - 1 - team.thread_in_block(), count, team.block_threads(), step);
}

template <class Step>
EP_DEVICE void each_from_last_warp(const Team& team, int count, Step step) {
  each(team.block_warps() - 1 - team.warp_in_block(), count, team.block_warps(), step);
}

// Over the grid's threads, starting from the last warp, which is the least likely to be busy.
template <class Index, class Step>
EP_DEVICE void each_in_grid(const Team& team, Index count, Step step) {
  const int from_end = (team.warps() - 1 - team.warp()) * kLanes + team.lane();
  each(Index(from_end), count, team.threads(), step);
}

// Brings the start of a table into L1, so that the loads which depend on each other find it there.
// Whole block.
EP_DEVICE void prefetch(const Team& team, const void* table, int64_t bytes) {
  constexpr int kSectorBytes = 32;
  const int at = team.thread_in_block() * kSectorBytes;
  if (at < bytes) platform::touch(static_cast<const char*>(table) + at);
}

// Whole block. Each rank's first segments are its flags and its static scratch.
EP_DEVICE void prefetch_segments(const Team& team, const Context& context) {
  const int peer = team.thread_in_block();
  if (peer < context.ranks) platform::touch(context.segments + peer * kMaxSegments);
}

EP_DEVICE bool any_lane(const Team& team, bool condition) { return team.ballot(condition) != 0; }

EP_DEVICE LaneMask lanes_before(const Team& team, LaneMask lanes) {
  return lanes & ((LaneMask{1} << team.lane()) - 1);
}

EP_DEVICE int count_before(const Team& team, LaneMask lanes) {
  return platform::count_lanes(lanes_before(team, lanes));
}

inline constexpr int kMaskBits = 8 * sizeof(LaneMask);

// The lanes whose numbers are below `end`, which may be any number.
EP_DEVICE LaneMask lanes_below(int end) {
  return end >= kMaskBits ? ~LaneMask{0} : (LaneMask{1} << larger(end, 0)) - 1;
}

EP_DEVICE int lowest_lane(LaneMask lanes) { return platform::highest_lane(lanes & -lanes); }

// The whole warp takes each step.
template <class Step>
EP_DEVICE void each_set_lane(LaneMask lanes, Step step) {
  EP_NO_UNROLL
  for (; lanes != 0; lanes &= lanes - 1) step(lowest_lane(lanes));
}

EP_DEVICE uint64_t shuffle_wide(const Team& team, uint64_t value, int from_lane) {
  return uint64_t(uint32_t(team.shuffle(int(value >> 32), from_lane))) << 32 |
         uint32_t(team.shuffle(int(value), from_lane));
}

EP_DEVICE int inclusive_sum(const Team& team, int value) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int lower = team.shuffle(value, (team.lane() + kLanes - distance) % kLanes);
    if (team.lane() >= distance) value += lower;
  }
  return value;
}

EP_DEVICE int warp_sum(const Team& team, int value) {
  return team.shuffle(inclusive_sum(team, value), kLanes - 1);
}

EP_DEVICE int warp_max(const Team& team, int value) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = larger(value, team.shuffle(value, team.lane() ^ distance));
  }
  return value;
}

// The lowest number below `count` that meets the condition, or `count`.
template <class Condition>
EP_DEVICE int find_first(const Team& team, int count, Condition condition) {
  EP_NO_UNROLL
  for (int first = 0; first < count; first += kLanes) {
    const int index = first + team.lane();
    const LaneMask lanes = team.ballot(index < count && condition(index));
    if (lanes != 0) return first + lowest_lane(lanes);
  }
  return count;
}

// Those of `lanes` that have the same key, below `limit`. CUDA's own match takes 400 cycles, during
// which no other warp can use it.
EP_DEVICE LaneMask match(const Team& team, LaneMask lanes, int key, int limit) {
  EP_NO_UNROLL
  for (int bit = 1; bit < limit && kLanes > 1; bit *= 2) {
    const LaneMask set = team.ballot((key & bit) != 0);
    lanes &= (key & bit) != 0 ? set : ~set;
  }
  return lanes;
}

// The next number in `tally[column]`, handed out in lane order among the lanes `same`, which have
// that column. Lanes with column -1 get -1.
EP_DEVICE int take_number(const Team& team, int32_t* tally, int column, LaneMask same) {
  const int place = count_before(team, same);
  const int taken = column >= 0 ? tally[column] : 0;
  team.sync_warp();
  if (column >= 0 && place == 0) tally[column] = taken + platform::count_lanes(same);
  team.sync_warp();
  return column >= 0 ? taken + place : -1;
}

EP_DEVICE Status highest(const Team& team, Status status) {
  return Status(warp_max(team, int(status)));
}

EP_DEVICE void add_traffic(const Team& team, uint64_t& counter, int rows_of_lane) {
  if (!any_lane(team, rows_of_lane != 0)) return;
  const int rows = warp_sum(team, rows_of_lane);
  if (team.lane() == 0) platform::atomic_count(counter, uint64_t(rows));
}

}  // namespace ep
