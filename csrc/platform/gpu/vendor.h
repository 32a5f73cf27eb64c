// The GPU runtime under one set of names: EP_GPU(Malloc) is cudaMalloc or hipMalloc.
#pragma once

#include <stdexcept>
#include <string>

#ifdef EP_PLATFORM_CUDA
#include "platform/cuda/names.h"
#else
#include "platform/hip/names.h"
#endif

namespace ep::platform {

inline void check(EP_GPU(Error_t) error, const char* doing) {
  if (error == EP_GPU(Success)) return;
  static_cast<void>(EP_GPU(GetLastError)());
  if (error == EP_GPU(ErrorMemoryAllocation)) throw std::bad_alloc();
  throw std::runtime_error(std::string(doing) + " failed: " + EP_GPU(GetErrorString)(error));
}

// For destructors, which may run after the driver has shut down. HIP's runtime is torch's too, and
// torch would blame an error that is left behind on its own next kernel.
inline void ignore(EP_GPU(Error_t) error) {
  if (error != EP_GPU(Success)) static_cast<void>(EP_GPU(GetLastError)());
}

// Makes a device current for a scope. Errors show in the calls that follow.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) { ignore(EP_GPU(SetDevice)(device)); }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  KeptDevice kept_;
};

inline void zero_now(void* memory, size_t bytes) {
  check(EP_GPU(Memset)(memory, 0, bytes), "clearing device memory");
  check(EP_GPU(StreamSynchronize)(nullptr), "clearing device memory");
}

}  // namespace ep::platform
