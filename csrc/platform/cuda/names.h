// CUDA's side of platform/gpu/vendor.h.
#pragma once

#include <cuda_runtime_api.h>

#define EP_GPU(name) cuda##name

namespace ep::platform {

inline constexpr int kLanes = 32;
inline constexpr int kBlockThreads = 1024;
inline constexpr auto kMultiprocessorCount = cudaDevAttrMultiProcessorCount;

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
