// Every HIP intrinsic that the kernels use. Wavefronts have 64 lanes.
#pragma once

#include <hip/hip_runtime.h>

// These need the runtime's header first.
#include <hip/hip_cooperative_groups.h>

#include "platform/fp8.h"

namespace ep::platform {

using LaneMask = uint64_t;

EP_DEVICE int count_lanes(LaneMask lanes) { return __popcll(lanes); }
EP_DEVICE int highest_lane(LaneMask lanes) { return 63 - __builtin_clzll(lanes); }
EP_DEVICE LaneMask warp_ballot(bool condition) { return __ballot(condition); }
EP_DEVICE int warp_shuffle(int value, int lane) { return __shfl(value, lane); }

EP_DEVICE unsigned opaque(unsigned value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Lanes run in step; only the compiler and the memory pipeline need holding back.
EP_DEVICE void warp_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Clang 22 drops the fence's own wait where no other access is in flight, and a flag could then
// overtake the write-back.
EP_DEVICE void release_fence() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  __builtin_amdgcn_s_waitcnt(0);
}

// Each chiplet has its own L2, so every block writes back and invalidates at system scope.
EP_DEVICE void grid_barrier() {
  release_fence();
  cooperative_groups::this_grid().sync();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

// Adds to a counter, after the thread's accesses and those that it has synced with.
EP_DEVICE void check_in(uint32_t& counter, uint32_t count = 1) {
  release_fence();
  __hip_atomic_fetch_add(&counter, count, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

EP_DEVICE uint32_t checked_in(uint32_t& counter) {
  return __hip_atomic_load(&counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Parameters are loaded into scalar registers, many at a time.
#define EP_PARAMETERS const
template <class Params>
EP_DEVICE void fetch_parameters(const Params&) {}

// Kernels of a stream never overlap. But the last one met the peers on one chiplet only, and the
// runtime may launch this one at agent scope, which keeps cached lines of the peers' memory.
EP_DEVICE void await_previous_kernel() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
EP_DEVICE void admit_next_kernel() {}

EP_DEVICE uint64_t load_acquire(uint64_t& flag) {
  return __hip_atomic_load(&flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

EP_DEVICE void store_release(uint64_t& flag, uint64_t value) {
  release_fence();
  __hip_atomic_store(&flag, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

EP_DEVICE void store_release_if(bool condition, uint64_t& flag, uint64_t value) {
  if (condition) store_release(flag, value);
}

// No instruction fetches ahead.
EP_DEVICE void touch(const void*) {}

EP_DEVICE uint64_t ticks() { return wall_clock64(); }

// Polling without a sleep can starve the fabric.
EP_DEVICE void relax(uint32_t) { __builtin_amdgcn_s_sleep(2); }

EP_DEVICE void sleep_briefly() { __builtin_amdgcn_s_sleep(8); }

struct Vector {
  uint32_t words[4];
};

using NativeVector = uint32_t __attribute__((vector_size(16)));
using GlobalVector = __attribute__((address_space(1))) NativeVector;

EP_DEVICE Vector load_vector(const char* from) {
  const NativeVector v = __builtin_nontemporal_load((const GlobalVector*)from);
  return {{v[0], v[1], v[2], v[3]}};
}

// For this rank's own input, where a lane's next load needs the rest of the cache line.
EP_DEVICE Vector load_input_vector(const char* from) {
  const NativeVector v = *(const GlobalVector*)from;
  return {{v[0], v[1], v[2], v[3]}};
}

EP_DEVICE void store_vector(char* to, const Vector& v) {
  __builtin_nontemporal_store(NativeVector{v.words[0], v.words[1], v.words[2], v.words[3]},
                              (GlobalVector*)to);
}

// All rows are non-temporal here.
EP_DEVICE Vector load_in_passing(const char* from) { return load_vector(from); }
EP_DEVICE void store_in_passing(char* to, const Vector& v) { store_vector(to, v); }

// Stops the compiler from unpacking a vector ahead of a loop, which would double its registers.
EP_DEVICE void keep_packed(Vector& v) {
  for (uint32_t& word : v.words) asm volatile("" : "+v"(word));
}

EP_DEVICE void unpack(float, uint32_t word, float (&values)[1]) {
  values[0] = __uint_as_float(word);
}
EP_DEVICE uint32_t pack(float, const float (&values)[1]) { return __float_as_uint(values[0]); }

EP_DEVICE void unpack(BFloat16, uint32_t word, float (&values)[2]) {
  values[0] = __uint_as_float(word << 16);
  values[1] = __uint_as_float(word & 0xffff0000u);
}
EP_DEVICE uint32_t pack(BFloat16, const float (&values)[2]) {
  const auto nearest_even = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  };
  return nearest_even(values[0]) | nearest_even(values[1]) << 16;
}

using HalfPair = _Float16 __attribute__((vector_size(4)));

EP_DEVICE void unpack(Float16, uint32_t word, float (&values)[2]) {
  const auto pair = __builtin_bit_cast(HalfPair, word);
  values[0] = pair[0];
  values[1] = pair[1];
}
EP_DEVICE uint32_t pack(Float16, const float (&values)[2]) {
  return __builtin_bit_cast(uint32_t, HalfPair{_Float16(values[0]), _Float16(values[1])});
}

template <class T>
EP_DEVICE float rounded(T, float value) {
  float values[4 / sizeof(T)] = {value};
  unpack(T{}, pack(T{}, values), values);
  return values[0];
}

#if defined(__gfx9_4_generic__)
#error "gfx942 and gfx950 differ in their FP8 format, so build for each by its name"
#elif defined(__gfx942__)
using Fp8 = E4m3Fnuz;
#else
using Fp8 = E4m3;
#endif

EP_DEVICE uint32_t pack_fp8(float low, float high) {
  return encode_fp8<Fp8>(low) | encode_fp8<Fp8>(high) << 8;
}

EP_DEVICE uint32_t pack(Fp8, const float (&values)[4]) {
  return pack_fp8(values[0], values[1]) | pack_fp8(values[2], values[3]) << 16;
}
EP_DEVICE void unpack(Fp8, uint32_t word, float (&values)[4]) {
  decode_fp8_word<Fp8>(word, values);
}

}  // namespace ep::platform
