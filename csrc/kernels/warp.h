// Warp-wide building blocks. Every lane of the warp must call them together.
#pragma once

#include "kernels/context.h"
#include "platform/device.h"

namespace ep {

using platform::kLanes;
using platform::LaneMask;
using platform::Team;

EP_DEVICE bool any_lane(const Team& team, bool condition) { return team.ballot(condition) != 0; }

EP_DEVICE int count_before(const Team& team, LaneMask lanes) {
  return platform::count_lanes(lanes & ((LaneMask{1} << team.lane()) - 1));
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

EP_DEVICE Verdict highest(const Team& team, Verdict verdict) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const auto other = Verdict(team.shuffle(int(verdict), team.lane() ^ distance));
    if (other > verdict) verdict = other;
  }
  return verdict;
}

EP_DEVICE RowList start_list(const Team& team, const Context& context) {
  team.sync_warp();  // the last list may still be in use
  auto** const rows = reinterpret_cast<char**>(team.warp_memory(RowList::bytes(context.top_k)));
  return {rows, reinterpret_cast<float*>(rows + context.top_k + 1), 0};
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

EP_DEVICE void add_traffic(const Team& team, uint64_t& counter, int rows_of_lane) {
  const int rows = warp_sum(team, rows_of_lane);
  if (team.lane() == 0 && rows != 0) platform::atomic_add(counter, uint64_t(rows));
}

}  // namespace ep
