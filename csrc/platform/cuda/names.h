// CUDA's side of platform/gpu/vendor.h.
#pragma once

#include <cuda_runtime_api.h>

#define EP_GPU(name) cuda##name

namespace ep::platform {

inline constexpr int kLanes = 32;
inline constexpr auto kMultiprocessorCount = cudaDevAttrMultiProcessorCount;

inline cudaError_t allocate_mapped(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}
inline cudaError_t free_mapped(void* memory) { return cudaFreeHost(memory); }

}  // namespace ep::platform
