// The CUDA driver, found at run time so that a library loads on machines that have none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <new>
#include <stdexcept>
#include <string>

namespace ep::platform {

inline void* find_driver_symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

inline void* driver_symbol(const char* name) {
  void* const symbol = find_driver_symbol(name);
  if (symbol == nullptr) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return symbol;
}

// The second macro lets cuda.h add its suffix, such as _v2, to the name.
#define EP_DRIVER(function) EP_DRIVER_EXPANDED(function)
#define EP_DRIVER_EXPANDED(function)                                      \
  ([] {                                                                   \
    static void* const symbol = ::ep::platform::driver_symbol(#function); \
    return reinterpret_cast<decltype(&function)>(symbol);                 \
  }())

inline void check_driver(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  const char* text = nullptr;
  EP_DRIVER(cuGetErrorString)(result, &text);
  throw std::runtime_error(std::string(doing) + " failed: " + (text ? text : "unknown error"));
}

inline int device_attribute(int device, CUdevice_attribute which) {
  CUdevice handle = 0;
  check_driver(EP_DRIVER(cuDeviceGet)(&handle, device), "cuDeviceGet");
  int value = 0;
  check_driver(EP_DRIVER(cuDeviceGetAttribute)(&value, which, handle), "cuDeviceGetAttribute");
  return value;
}

}  // namespace ep::platform
