// Copies words for a host that masks a rank; runtime/host_copies.h says why.
#pragma once

#include "kernels/warp.h"

namespace ep {

// One warp. Makes the copy that the host has asked for, unless another warp has taken it.
EP_DEVICE void serve_host(const Team& team, HostCopy& copy) {
  uint64_t number = 0;
  bool is_taken = false;
  if (team.lane() == 0) {
    number = platform::load_acquire(copy.asked);
    is_taken = number != 0 && platform::advance_from(*copy.claimed, number - 1);
  }
  if (!any_lane(team, is_taken)) return;
  team.sync_warp();
  each_lane(team, copy.words, [&](int word) {
    platform::store_release(copy.to[word], platform::load_acquire(copy.from[word]));
  });
  team.sync_warp();
  if (team.lane() == 0) platform::store_release(copy.done, number);
}

// For when no kernel is waiting.
struct HostCopyKernel {
  using Params = HostCopy*;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& copy) {
    if (team.warp() == 0) serve_host(team, *copy);
  }
};

}  // namespace ep
