// Warp-wide building blocks. Every lane of the warp must call them together.
#pragma once

#include "kernels/context.h"
#include "platform/device.h"

namespace ep {

using platform::kLanes;
using platform::LaneMask;
using platform::Team;

EP_DEVICE bool any_lane(const Team& team, bool condition) { return team.ballot(condition) != 0; }

EP_DEVICE LaneMask lanes_before(const Team& team, LaneMask lanes) {
  return lanes & ((LaneMask{1} << team.lane()) - 1);
}

EP_DEVICE int count_before(const Team& team, LaneMask lanes) {
  return platform::count_lanes(lanes_before(team, lanes));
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
  for (int first = 0; first < count; first += kLanes) {
    const int index = first + team.lane();
    const LaneMask lanes = team.ballot(index < count && condition(index));
    if (lanes != 0) return first + platform::highest_lane(lanes & -lanes);
  }
  return count;
}

// The next number in `tally[column]`, handed out in lane order. Lanes with column -1 get -1.
EP_DEVICE int take_number(const Team& team, int32_t* tally, int column) {
  const LaneMask same = team.match(column);
  const int place = count_before(team, same);
  const int taken = column >= 0 ? tally[column] : 0;
  team.sync_warp();
  if (column >= 0 && place == 0) tally[column] = taken + platform::count_lanes(same);
  team.sync_warp();
  return column >= 0 ? taken + place : -1;
}

EP_DEVICE Verdict highest(const Team& team, Verdict verdict) {
  return Verdict(warp_max(team, int(verdict)));
}

EP_DEVICE RowList start_list(const Team& team, const Context& context) {
  team.sync_warp();  // the last list may still be in use
  auto** const rows = reinterpret_cast<char**>(team.warp_memory(warp_bytes(context.top_k)));
  auto* const weights = reinterpret_cast<float*>(rows + context.top_k + 1);
  return {rows, weights, weights + context.top_k + 1, 0};
}

// Adds the non-null rows, in lane order.
EP_DEVICE void append(const Team& team, RowList& list, const char* row, float weight = 1.0f) {
  const LaneMask lanes = team.ballot(row != nullptr);
  if (row != nullptr) {
    const int index = list.size + count_before(team, lanes);
    list.rows[index] = const_cast<char*>(row);
    list.weights[index] = weight;
  }
  list.size += platform::count_lanes(lanes);
  team.sync_warp();
}

// Calls `step(k)` with a slot for each lane, in order. Lanes past the last slot get -1.
template <class Step>
EP_DEVICE void over_slots(const Team& team, const Context& context, Step step) {
  for (int first = 0; first < context.top_k; first += kLanes) {
    step(first + team.lane() < context.top_k ? first + team.lane() : -1);
  }
}

EP_DEVICE void add_traffic(const Team& team, uint64_t& counter, int rows_of_lane) {
  const int rows = warp_sum(team, rows_of_lane);
  if (team.lane() == 0 && rows != 0) platform::atomic_add(counter, uint64_t(rows));
}

}  // namespace ep
