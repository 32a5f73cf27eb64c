// The few calls of the CUDA or HIP runtime that a DeviceGuard makes, on the vendor's own headers.
// For CUDA this file is libcuda.so.1 too. `check_rules` names the first rule that ep breaks.
#include "platform/runtime.h"

#include <algorithm>
#include <set>
#include <utility>

namespace {

int current = -1;  // no context
std::set<int> contexts;
auto last_error = EP_GPU(Success);
int kilohertz = 0;

}  // namespace

EP_GPU(Error_t) EP_GPU(GetLastError)() { return std::exchange(last_error, EP_GPU(Success)); }
const char* EP_GPU(GetErrorString)(EP_GPU(Error_t)) { return "an error"; }

EP_GPU(Error_t) EP_GPU(GetDevice)(int* device) {
  *device = std::max(current, 0);
  return EP_GPU(Success);
}

EP_GPU(Error_t) EP_GPU(SetDevice)(int device) {
  if (device > 7) return last_error = EP_GPU(ErrorInvalidDevice);
  contexts.insert(current = device);
  return EP_GPU(Success);
}

#ifdef EP_PLATFORM_CUDA
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(intptr_t{current + 1});
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = int(reinterpret_cast<intptr_t>(context)) - 1;
  return CUDA_SUCCESS;
}
#else
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t, int) {
  *value = kilohertz;
  return hipSuccess;
}
#endif

extern "C" const char* check_rules() {
  using ep::platform::DeviceGuard;
  if (const DeviceGuard guard(3); current != 3) return "a guard selects its device";
  if (current > 0) return "a thread that had chosen no device is on device 0 again";
#ifdef EP_PLATFORM_CUDA
  if (contexts != std::set{3}) return "no other device gets a context";
#else
  if (ep::platform::ticks_per_second(0) != 1e8) return "an unknown clock rate shortens no wait";
  kilohertz = 25'000;
  if (ep::platform::ticks_per_second(0) != 25e6) return "the clock rate is in kilohertz";
#endif
  current = 5;
  if (const DeviceGuard guard(3); current != 3) return "a guard replaces the thread's device";
  if (current != 5) return "the thread gets its device back";
  if (const DeviceGuard guard(8); last_error != EP_GPU(Success)) return "no error is left to torch";
  return "none";
}
