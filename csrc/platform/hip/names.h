// HIP's side of platform/gpu/vendor.h.
#pragma once

#include <hip/hip_runtime_api.h>

#define EP_GPU(name) hip##name

namespace ep::platform {

inline constexpr int kLanes = 64;
// With 1024 a thread has only 128 registers, and the sums spill.
inline constexpr int kBlockThreads = 512;
inline constexpr auto kMultiprocessorCount = hipDeviceAttributeMultiprocessorCount;

// ROCm 6.3 runs such a kernel at once, and leaves it out of the graph.
#if HIP_VERSION_MAJOR >= 7
inline constexpr bool kCapturesCooperativeLaunches = true;
#else
inline constexpr bool kCapturesCooperativeLaunches = false;
#endif

// Gives the thread back its current device.
class KeptDevice {
 public:
  KeptDevice() : known_(hipGetDevice(&device_) == hipSuccess) {}
  ~KeptDevice() {
    if (known_) static_cast<void>(hipSetDevice(device_));
  }

 private:
  int device_ = 0;
  bool known_;
};

// Without the coherent flag the host would see a kernel's writes only when it ends.
inline hipError_t allocate_mapped(void** memory, size_t bytes) {
  return hipHostMalloc(memory, bytes,
                       hipHostMallocMapped | hipHostMallocPortable | hipHostMallocCoherent);
}
inline bool starts_kernels_early(int) { return false; }

inline hipError_t launch_kernel(const void* entry, dim3 grid, dim3 block, void** params,
                                size_t shared_bytes, hipStream_t stream, bool) {
  return hipLaunchKernel(entry, grid, block, params, shared_bytes, stream);
}

inline hipError_t free_mapped(void* memory) { return hipHostFree(memory); }

}  // namespace ep::platform
