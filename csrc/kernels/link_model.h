// Paces what crosses between ranks, for the benchmarks' model of a slow link.
#pragma once

#include "kernels/warp.h"

namespace ep {

// The link takes one transfer after another. Gives the time when this one is through.
EP_DEVICE uint64_t reserve_link(State& state, uint64_t ticks) {
  platform::atomic_max(state.link_is_free_at, platform::ticks());
  return platform::atomic_take(state.link_is_free_at, ticks) + ticks;
}

// `due` is 0 if nothing has been reserved.
EP_DEVICE void await_link(uint64_t due) {
  while (due != 0 && platform::ticks() < due) platform::sleep_briefly();
}

}  // namespace ep
