// Every CUDA intrinsic and line of PTX that the kernels use.
#pragma once

#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "platform/fp8.h"

namespace ep::platform {

using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

EP_DEVICE int count_lanes(LaneMask lanes) { return __popc(lanes); }
EP_DEVICE int highest_lane(LaneMask lanes) { return 31 - __clz(lanes); }
EP_DEVICE void warp_barrier() { __syncwarp(); }
EP_DEVICE LaneMask warp_ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
EP_DEVICE int warp_shuffle(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

EP_DEVICE unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Causality order is transitive in PTX's memory model, so this barrier and one system-scope
// release or acquire together cover the whole grid's accesses.
EP_DEVICE void grid_barrier() { cooperative_groups::this_grid().sync(); }

// Adds to a counter, after the thread's accesses and those that it has synced with.
EP_DEVICE void check_in(uint32_t& counter, uint32_t count = 1) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" : : "l"(&counter), "r"(count) : "memory");
}

EP_DEVICE uint32_t checked_in(uint32_t& counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&counter) : "memory");
  return value;
}

// A kernel's parameters come through a cache that is cold at its start, at 300 cycles a line.
// With a warp for each line the misses overlap.
#define EP_PARAMETERS __grid_constant__ const
template <class Params>
EP_DEVICE void fetch_parameters(const Params& params) {
  constexpr uint32_t kLineWords = 16;
  const uint32_t word = smaller<uint32_t>(threadIdx.x / 32 * kLineWords, sizeof(Params) / 4 - 1);
  __shared__ uint32_t sink;
  *static_cast<volatile uint32_t*>(&sink) = reinterpret_cast<const uint32_t*>(&params)[word];
}

// From sm_90 on a kernel may start before the one ahead of it has ended, and must wait for that.
EP_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

EP_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

EP_DEVICE uint64_t load_acquire(uint64_t& flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&flag) : "memory");
  return value;
}

EP_DEVICE void store_release(uint64_t& flag, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(&flag), "l"(value) : "memory");
}

// A load that the condition needs can be under way during the fence.
EP_DEVICE void store_release_if(bool condition, uint64_t& flag, uint64_t value) {
  asm volatile("fence.acq_rel.sys;" : : : "memory");
  if (condition)
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(&flag), "l"(value) : "memory");
}

// Brings a sector into L1 without waiting for it. A load whose value is unused would be dropped.
EP_DEVICE void touch(const void* memory) {
  __shared__ uint32_t sink;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :
               : "r"(uint32_t(__cvta_generic_to_shared(&sink))), "l"(memory));
}

EP_DEVICE uint64_t ticks() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

EP_DEVICE void relax(uint32_t polls) {
  if (polls >= 4096) __nanosleep(500);
}

EP_DEVICE void sleep_briefly() { __nanosleep(250); }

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

EP_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// These two are for short calls. Their rows leave L2 first, so that the code and the tables stay.
// Long calls measure 5% slower with them.
EP_DEVICE Vector load_in_passing(const char* from) {
  Vector v;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(from), "l"(evict_first())
               : "memory");
  return v;
}

EP_DEVICE void store_in_passing(char* to, const Vector& v) {
  asm volatile("st.global.cg.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;"
               :
               : "l"(to), "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3]),
                 "l"(evict_first())
               : "memory");
}

// For this rank's own input, where a lane's next load needs the rest of the sector.
EP_DEVICE Vector load_input_vector(const char* from) {
  const uint4 v = __ldg(reinterpret_cast<const uint4*>(from));
  return {{v.x, v.y, v.z, v.w}};
}

EP_DEVICE void store_vector(char* to, const Vector& v) {
  asm volatile("st.global.cg.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(v.words[0]), "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

// Stops the compiler from unpacking a vector ahead of a loop, which would double its registers.
EP_DEVICE void keep_packed(Vector& v) {
  for (uint32_t& word : v.words) asm volatile("" : "+r"(word));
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

// sums [16, 8] += a [16, 16] * b [8, 16]^T, in the fragments of `mma`. From sm_80 on.
#define EP_MULTIPLY_16X8X16(T, name)                                           \
  EP_DEVICE void multiply_16x8x16(T, float (&sums)[4], const uint32_t (&a)[4], \
                                  const uint32_t (&b)[2]) {                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));   \
  }
EP_MULTIPLY_16X8X16(BFloat16, "bf16")
EP_MULTIPLY_16X8X16(Float16, "f16")
#undef EP_MULTIPLY_16X8X16

using Fp8 = E4m3;

EP_DEVICE uint32_t pack_fp8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

EP_DEVICE uint32_t pack(Fp8, const float (&values)[4]) {
  return pack_fp8(values[0], values[1]) | pack_fp8(values[2], values[3]) << 16;
}
EP_DEVICE void unpack(Fp8, uint32_t word, float (&values)[4]) {
  for (int half = 0; half < 2; ++half) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(word >> 16 * half, __NV_E4M3));
    values[2 * half] = pair.x;
    values[2 * half + 1] = pair.y;
  }
}

}  // namespace ep::platform
