// CUDA's side of platform/gpu/code_object.cpp.
#pragma once

#include "gemm/code_object.h"
#include "platform/cuda/driver.h"
#include "platform/gpu/vendor.h"

namespace ep::platform {

using Module = CUmodule;

inline Module load_module(const void* image) {
  Module module = nullptr;
  check_driver(EP_DRIVER(cuModuleLoadData)(&module, image), "cuModuleLoadData");
  return module;
}

inline void unload_module(Module module) { EP_DRIVER(cuModuleUnload)(module); }

inline int kernel_attribute(CUfunction function, CUfunction_attribute attribute) {
  int value = 0;
  check_driver(EP_DRIVER(cuFuncGetAttribute)(&value, attribute, function), "cuFuncGetAttribute");
  return value;
}

// Up to the end of the last parameter. Drivers before 12.4 do not know.
inline std::optional<size_t> argument_bytes(CUfunction function) {
  if (find_driver_symbol("cuFuncGetParamInfo") == nullptr) return std::nullopt;
  size_t end = 0;
  for (size_t index = 0;; ++index) {
    size_t offset = 0;
    size_t bytes = 0;
    const CUresult result = EP_DRIVER(cuFuncGetParamInfo)(function, index, &offset, &bytes);
    if (result == CUDA_ERROR_INVALID_VALUE) return end;
    check_driver(result, "cuFuncGetParamInfo");
    end = offset + bytes;
  }
}

inline LoadedKernel find_kernel(int device, Module module, const char* name) {
  CUfunction function = nullptr;
  check_driver(EP_DRIVER(cuModuleGetFunction)(&function, module, name), "cuModuleGetFunction");
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "asking about shared memory");
  shared_bytes -= kernel_attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  // Without this, a launch may ask for 48 KiB at most.
  check_driver(EP_DRIVER(cuFuncSetAttribute)(
                   function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
               "cuFuncSetAttribute");
  return {function, kernel_attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
          shared_bytes, argument_bytes(function)};
}

inline void launch_packed(void* kernel, const LaunchShape& shape, void* arguments, size_t bytes,
                          cudaStream_t stream) {
  void* packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                    CU_LAUNCH_PARAM_END};
  const auto& [grid, block, shared_bytes] = shape;
  check_driver(EP_DRIVER(cuLaunchKernel)(static_cast<CUfunction>(kernel), grid[0], grid[1], grid[2],
                                         block[0], block[1], block[2], shared_bytes, stream,
                                         nullptr, bytes > 0 ? packed : nullptr),
               "cuLaunchKernel");
}

}  // namespace ep::platform
