// The emulated device, and its launches.
#include <algorithm>
#include <string>

#include "fused/dispatch_layout.h"
#include "fused/fp8/casts.h"
#include "fused/router.h"
#include "hip/hip_runtime.h"
#include "kernels/table.h"

bool is_router_kernel(const void* entry);
bool is_cast_kernel(const void* entry);
bool is_layout_kernel(const void* entry);

namespace ep::platform {

// What Team::block_memory declares.
thread_local uint4 memory[emulation::kSharedBytes / sizeof(uint4)];

std::shared_ptr<CodeObject> load_code_object(int, std::string_view) {
  throw std::runtime_error("a code object needs a real GPU");
}

}  // namespace ep::platform

namespace {

// So few that a cooperative launch of more than two blocks has them halved.
constexpr int kMultiprocessors = 8;
constexpr int kMostBlockThreads = 1024;

thread_local std::string last_fault;
thread_local int low_latency_launches = 0;

bool fits(int threads, size_t shared_bytes) {
  return threads <= kMostBlockThreads && threads % emulation::kWavefrontLanes == 0 &&
         shared_bytes <= emulation::kSharedBytes;
}

// A GPU's compiler records the types of a kernel's parameters. Here the table has to tell.
bool is_combine(const void* entry) {
  for (const ep::KernelSet& kernels : ep::kernel_table()) {
    for (const ep::CombineSteps& steps :
         {kernels.combine, kernels.exact_combine, kernels.low_latency.combine,
          kernels.low_latency.exact_combine}) {
      if (entry == steps.stage.entry || entry == steps.sum.entry) return true;
    }
  }
  return false;
}

bool is_low_latency(const void* entry) {
  return std::ranges::any_of(ep::kernel_table(), [&](const ep::KernelSet& set) {
    const ep::LowLatencyKernels& kernels = set.low_latency;
    return entry == kernels.post.entry || entry == kernels.post_scaled.entry ||
           entry == kernels.collect.entry || entry == kernels.combine.stage.entry ||
           entry == kernels.combine.sum.entry || entry == kernels.exact_combine.sum.entry;
  });
}

template <class Params>
std::function<void()> bound(const void* entry, const void* params) {
  const auto kernel = reinterpret_cast<void (*)(Params)>(const_cast<void*>(entry));
  return [=] { kernel(*static_cast<const Params*>(params)); };
}

hipError_t launch(const void* entry, dim3 grid, dim3 block, void** params, size_t shared_bytes,
                  bool cooperative) {
  if (entry == nullptr || grid.x == 0 || !fits(block.x, shared_bytes)) return hipErrorInvalidValue;
  low_latency_launches += is_low_latency(entry);
  // Each lane takes a fiber, and these kernels loop over whatever grid they get.
  const bool loops = is_router_kernel(entry) || is_layout_kernel(entry) || is_cast_kernel(entry);
  if (loops && grid.x > kMultiprocessors) grid.x = kMultiprocessors;
  char* const shared = reinterpret_cast<char*>(ep::platform::memory);
  try {
    emulation::run_grid({int(grid.x), int(block.x), cooperative, shared, shared_bytes},
                        is_router_kernel(entry)   ? bound<ep::router::Args>(entry, *params)
                        : is_layout_kernel(entry) ? bound<ep::DispatchLayoutArgs>(entry, *params)
                        : is_cast_kernel(entry)   ? bound<ep::fp8::Args>(entry, *params)
                        : entry == ep::kernel_table()[0].host_copy.entry
                            ? bound<ep::HostCopy*>(entry, *params)
                        : is_combine(entry) ? bound<ep::Launch<ep::CombineArgs>>(entry, *params)
                                            : bound<ep::Launch<ep::DispatchArgs>>(entry, *params));
  } catch (const std::runtime_error& error) {
    last_fault = error.what();
    return hipErrorLaunchFailure;
  }
  return hipSuccess;
}

}  // namespace

extern "C" EP_EXPORT int count_low_latency_launches() { return low_latency_launches; }

const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorLaunchFailure ? last_fault.c_str() : "invalid argument";
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount:
      *value = kMultiprocessors;
      return hipSuccess;
    case hipDeviceAttributeWallClockRate:
      *value = emulation::kClockKilohertz;
      return hipSuccess;
    case hipDeviceAttributeIsLargeBar:
    case hipDeviceAttributeHdpMemFlushCntl:
      break;  // no NIC uses its memory
  }
  return hipErrorInvalidValue;
}

hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads,
                                                        size_t shared_bytes) {
  *blocks = fits(threads, shared_bytes) ? ep::platform::kBlockThreads / threads : 0;
  return hipSuccess;
}

hipError_t hipLaunchKernel(const void* entry, dim3 grid, dim3 block, void** params,
                           size_t shared_bytes, hipStream_t) {
  return launch(entry, grid, block, params, shared_bytes, false);
}

hipError_t hipLaunchCooperativeKernel(const void* entry, dim3 grid, dim3 block, void** params,
                                      size_t shared_bytes, hipStream_t) {
  return launch(entry, grid, block, params, shared_bytes, true);
}
