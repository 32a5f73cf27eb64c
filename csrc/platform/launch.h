// Launches a kernel that waits for no peer, and so needs no exchange's queue. On the host it runs
// to its end on the calling thread, as one block.
#pragma once

#include <algorithm>
#include <vector>

#include "platform/device.h"

namespace ep::platform {

struct LaunchConfig {
  int device;
  Stream stream;
  int blocks;
  size_t shared_bytes;
};

#ifdef EP_PLATFORM_HOST

template <class Body>
void launch(const LaunchConfig& config, const typename Body::Params& params) {
  std::barrier<> barrier(1);
  std::vector<char> memory(config.shared_bytes);
  Body::run(Team(0, 1, barrier, memory.data(), nullptr), params);
}

#else

// Code for older GPUs also runs on sm_90, and would not wait for the kernel before it.
#ifdef __CUDA_ARCH_LIST__
inline constexpr bool kStartsEarly = std::min({__CUDA_ARCH_LIST__}) >= 900;
#else
inline constexpr bool kStartsEarly = false;
#endif

template <class Body>
__global__ __launch_bounds__(Body::kWarps* kLanes,
                             Body::kBlocksPerSm) void local_kernel(EP_PARAMETERS
                                                                   typename Body::Params params) {
  if constexpr (kStartsEarly) await_previous_kernel();
  Body::run(Team{threadIdx.x, blockDim.x}, params);
}

template <class Body>
void launch(const LaunchConfig& config, typename Body::Params params) {
  const DeviceGuard guard(config.device);
  void* arguments = &params;
  check(launch_kernel(reinterpret_cast<const void*>(&local_kernel<Body>), config.blocks,
                      Body::kWarps * kLanes, &arguments, config.shared_bytes,
                      reinterpret_cast<EP_GPU(Stream_t)>(config.stream), kStartsEarly),
        "launching a kernel");
}

#endif

}  // namespace ep::platform
