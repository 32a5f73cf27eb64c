// Stands in for HIP's header of this name: the builtins under csrc/platform/hip/intrinsics.h.
#pragma once

#include <math.h>

#include <bit>
#include <chrono>
#include <type_traits>

#include "grid.h"
#include "hip/hip_runtime_api.h"

#define __global__
#define __launch_bounds__(...)
#define __shared__ thread_local
#define threadIdx ::emulation::place.thread
#define blockIdx ::emulation::place.block
#define blockDim ::emulation::place.block_threads
#define gridDim ::emulation::place.blocks

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline unsigned long long __ballot(int condition) {
  return emulation::stop(emulation::Stop::kBallot, condition != 0);
}
inline int __shfl(int value, int lane) {
  return int(emulation::stop(emulation::Stop::kShuffle, unsigned(value),
                             lane & (emulation::kWavefrontLanes - 1)));
}
inline void __syncthreads() { emulation::stop(emulation::Stop::kBlockBarrier); }
inline int __syncthreads_or(int condition) {
  return int(emulation::stop(emulation::Stop::kBlockBarrier, condition != 0));
}

#define __builtin_amdgcn_wave_barrier() ::emulation::stop(::emulation::Stop::kWaveBarrier)
#define __builtin_amdgcn_s_sleep(cycles) ::emulation::stop(::emulation::Stop::kSleep)
#define __builtin_amdgcn_s_waitcnt(counters) __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)

#define __hip_atomic_load(word, order, scope) __atomic_load_n(word, order)
#define __hip_atomic_store(word, value, order, scope) __atomic_store_n(word, value, order)
#define __hip_atomic_fetch_add(word, value, order, scope) __atomic_fetch_add(word, value, order)

// These reach no further than the device, whose lanes never run at once.
template <class T>
T atomicAdd(T* word, std::type_identity_t<T> value) {
  const T old = *word;
  *word = old + value;
  return old;
}
template <class T>
T atomicMax(T* word, std::type_identity_t<T> value) {
  const T old = *word;
  if (value > old) *word = value;
  return old;
}
template <class T>
T atomicOr(T* word, std::type_identity_t<T> value) {
  const T old = *word;
  *word = old | value;
  return old;
}
// Kernels of two threads may race for this one.
template <class T>
T atomicCAS(T* word, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return __sync_val_compare_and_swap(word, expected, value);
}

namespace emulation {

template <class T>
T* aligned(T* vector) {
  if (reinterpret_cast<uintptr_t>(vector) % sizeof(T) != 0) fault("uses a misaligned vector");
  return vector;
}

template <class T>
void store(T value, T* to) {
  *aligned(to) = value;
}

}  // namespace emulation

#define __builtin_nontemporal_load(from) (*::emulation::aligned(from))
#define __builtin_nontemporal_store ::emulation::store

inline unsigned __popc(unsigned bits) { return std::popcount(bits); }
inline unsigned __popcll(unsigned long long bits) { return std::popcount(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }

inline long long wall_clock64() {
  using Ticks = std::chrono::duration<long long, std::ratio<1, 1000 * emulation::kClockKilohertz>>;
  return duration_cast<Ticks>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
