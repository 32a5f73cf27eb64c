#include "platform/runtime.h"

namespace ep::platform {

// Without MPS, processes take turns on the device.
bool overlaps_processes(int device) {
  int under_mps = 0;
  check(cudaDeviceGetAttribute(&under_mps, cudaDevAttrMpsEnabled, device), "asking about MPS");
  return under_mps != 0;
}

double ticks_per_second(int) { return 1e9; }

}  // namespace ep::platform
