// The kernels' cast to FP8 alone, which in a dispatch never meets a value beyond the format's
// range.
#include "platform/hip/intrinsics.h"

extern "C" EP_EXPORT void cast_pairs(const float* values, uint16_t* codes, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    codes[i] = uint16_t(ep::platform::pack_fp8(values[2 * i], values[2 * i + 1]));
  }
}
