// Reductions over a warp. Every lane gets the result, and the order of a sum is fixed.
#pragma once

#include "platform/device.h"

namespace ep::platform {

EP_DEVICE uint32_t warp_max([[maybe_unused]] const Team& team, uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = larger(value, uint32_t(team.shuffle(int(value), team.lane() ^ distance)));
  }
  return value;
#endif
}

EP_DEVICE float warp_sum(const Team& team, float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += float_of(team.shuffle(int(bits_of(value)), team.lane() ^ distance));
  }
  return value;
}

}  // namespace ep::platform
