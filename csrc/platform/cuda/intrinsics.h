// Every CUDA intrinsic and line of PTX that the kernels use.
#pragma once

#include <cooperative_groups.h>
#include <cuda_fp16.h>

#include "types.h"

namespace ep::platform {

using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

EP_DEVICE int count_lanes(LaneMask lanes) { return __popc(lanes); }
EP_DEVICE void warp_barrier() { __syncwarp(); }
EP_DEVICE LaneMask warp_ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
EP_DEVICE LaneMask warp_match(int key) { return __match_any_sync(kAllLanes, key); }
EP_DEVICE int warp_shuffle(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

// Causality order is transitive in PTX's memory model, so this barrier and one system-scope
// release or acquire together cover the whole grid's accesses.
EP_DEVICE void grid_barrier() { cooperative_groups::this_grid().sync(); }

EP_DEVICE uint64_t load_acquire(uint64_t& flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&flag) : "memory");
  return value;
}

EP_DEVICE void store_release(uint64_t& flag, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(&flag), "l"(value) : "memory");
}

EP_DEVICE uint64_t ticks() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

EP_DEVICE void relax(uint32_t polls) {
  if (polls >= 4096) __nanosleep(500);
}

struct Vector {
  uint32_t words[4];
};

// Rows pass once, so `.cg` keeps them out of L1; `L1::no_allocate` measures 5% slower.
// Not `.nc`: peers write them while the kernel runs.
EP_DEVICE Vector load_vector(const char* from) {
  Vector v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(from)
               : "memory");
  return v;
}

EP_DEVICE void store_vector(char* to, const Vector& v) {
  asm volatile("st.global.cg.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

EP_DEVICE void unpack(float, uint32_t word, float (&values)[1]) {
  values[0] = __uint_as_float(word);
}
EP_DEVICE uint32_t pack(float, const float (&values)[1]) { return __float_as_uint(values[0]); }
EP_DEVICE float rounded(float, float value) { return value; }

EP_DEVICE void unpack(BFloat16, uint32_t word, float (&values)[2]) {
  values[0] = __uint_as_float(word << 16);
  values[1] = __uint_as_float(word & 0xffff0000u);
}
EP_DEVICE uint32_t pack(BFloat16, const float (&values)[2]) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
  return word;
}
// With zero in its low half, a packed word is the rounded f32 itself.
EP_DEVICE float rounded(BFloat16, float value) {
  return __uint_as_float(pack(BFloat16{}, {0.0f, value}));
}

EP_DEVICE void unpack(Float16, uint32_t word, float (&values)[2]) {
  values[0] = __half2float(__ushort_as_half(uint16_t(word)));
  values[1] = __half2float(__ushort_as_half(uint16_t(word >> 16)));
}
EP_DEVICE uint32_t pack(Float16, const float (&values)[2]) {
  const __half2_raw pair = __floats2half2_rn(values[0], values[1]);
  return pair.x | uint32_t{pair.y} << 16;
}
EP_DEVICE float rounded(Float16, float value) { return __half2float(__float2half_rn(value)); }

}  // namespace ep::platform
