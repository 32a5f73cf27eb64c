// HIP's side of platform/gpu/code_object.cpp.
#pragma once

#include "gemm/code_object.h"
#include "platform/gpu/vendor.h"

namespace ep::platform {

using Module = hipModule_t;

inline Module load_module(const void* image) {
  Module module = nullptr;
  check(hipModuleLoadData(&module, image), "hipModuleLoadData");
  return module;
}

inline void unload_module(Module module) { ignore(hipModuleUnload(module)); }

inline int kernel_attribute(hipFunction_t function, hipFunction_attribute attribute) {
  int value = 0;
  check(hipFuncGetAttribute(&value, attribute, function), "hipFuncGetAttribute");
  return value;
}

inline LoadedKernel find_kernel(int device, Module module, const char* name) {
  hipFunction_t function = nullptr;
  check(hipModuleGetFunction(&function, module, name), "hipModuleGetFunction");
  int shared_bytes = 0;
  check(hipDeviceGetAttribute(&shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, device),
        "asking about shared memory");
  shared_bytes -= kernel_attribute(function, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  return {function, kernel_attribute(function, HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
          shared_bytes, std::nullopt};
}

inline void launch_packed(void* kernel, const LaunchShape& shape, void* arguments, size_t bytes,
                          hipStream_t stream) {
  void* packed[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, arguments, HIP_LAUNCH_PARAM_BUFFER_SIZE,
                    &bytes, HIP_LAUNCH_PARAM_END};
  const auto& [grid, block, shared_bytes] = shape;
  check(hipModuleLaunchKernel(static_cast<hipFunction_t>(kernel), grid[0], grid[1], grid[2],
                              block[0], block[1], block[2], shared_bytes, stream, nullptr,
                              bytes > 0 ? packed : nullptr),
        "hipModuleLaunchKernel");
}

}  // namespace ep::platform
