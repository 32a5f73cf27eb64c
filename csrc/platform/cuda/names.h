// CUDA's side of platform/gpu/vendor.h.
#pragma once

#include <cuda_runtime_api.h>

#include "platform/cuda/driver.h"

#define EP_GPU(name) cuda##name

namespace ep::platform {

inline constexpr int kLanes = 32;
inline constexpr int kBlockThreads = 1024;
inline constexpr auto kMultiprocessorCount = cudaDevAttrMultiProcessorCount;
inline constexpr bool kCapturesCooperativeLaunches = true;

// Gives the thread back its context, or its lack of one. Such a thread reports device 0, and
// cudaSetDevice(0) would give every rank a context there.
class KeptDevice {
 public:
  KeptDevice() {
    if (has_driver()) EP_DRIVER(cuCtxGetCurrent)(&context_);
  }
  ~KeptDevice() {
    if (has_driver()) EP_DRIVER(cuCtxSetCurrent)(context_);
  }

 private:
  static bool has_driver() {
    static const bool found = find_driver_symbol("cuCtxSetCurrent") != nullptr;
    return found;
  }

  CUcontext context_ = nullptr;
};

inline cudaError_t allocate_mapped(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}
inline bool starts_kernels_early(int device) {
  int major = 0;
  return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess &&
         major >= 9;
}

inline cudaError_t launch_kernel(const void* entry, dim3 grid, dim3 block, void** params,
                                 size_t shared_bytes, cudaStream_t stream, bool early) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, &overlap, early ? 1u : 0u};
  return cudaLaunchKernelExC(&config, entry, params);
}

inline cudaError_t free_mapped(void* memory) { return cudaFreeHost(memory); }

}  // namespace ep::platform
