#include "platform/runtime.h"

namespace ep::platform {

bool overlaps_processes(int) { return true; }

double ticks_per_second(int device) {
  int kilohertz = 0;
  check(hipDeviceGetAttribute(&kilohertz, hipDeviceAttributeWallClockRate, device),
        "reading the clock rate");
  // HIP answers 0 where the driver does not know, and every wait would time out at once.
  constexpr int kFastestKilohertz = 100'000;
  return 1e3 * (kilohertz > 0 ? kilohertz : kFastestKilohertz);
}

}  // namespace ep::platform
