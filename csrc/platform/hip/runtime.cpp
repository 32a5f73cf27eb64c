#include "platform/runtime.h"

namespace ep::platform {

bool overlaps_processes(int) { return true; }

double ticks_per_second(int device) {
  int kilohertz = 0;
  check(hipDeviceGetAttribute(&kilohertz, hipDeviceAttributeWallClockRate, device),
        "reading the clock rate");
  return 1e3 * kilohertz;
}

}  // namespace ep::platform
