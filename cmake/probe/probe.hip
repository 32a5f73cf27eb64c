// What the kernels need of ROCm.
#include <hip/hip_runtime.h>

static_assert(HIP_VERSION_MAJOR >= 6, "HIP must be 6.0 or later");

__global__ void probe(long long* ticks) { *ticks = wall_clock64(); }
