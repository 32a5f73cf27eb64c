// A thread's view of its grid, for CUDA and HIP.
#pragma once

#include <type_traits>

#ifdef EP_PLATFORM_CUDA
#include "platform/cuda/intrinsics.h"
#else
#include "platform/hip/intrinsics.h"
#endif
#include "platform/gpu/queue.h"

namespace ep::platform {

struct Team {
  unsigned number = threadIdx.x;
  unsigned block_size = kBlockThreads;  // a cooperative launch may have half as many

  // The same thread, as far as the compiler cannot tell. In a loop of long steps it would otherwise
  // work out each step's indices ahead of the loop, and run out of registers.
  EP_DEVICE Team anew() const { return {opaque(number) % kBlockThreads, block_size}; }

  // A block's last warps as a team of their own, which cannot sync. The others are not in it.
  EP_DEVICE bool is_among_last(int warps) const { return number >= block_size - warps * kLanes; }
  EP_DEVICE Team last(int warps) const {
    return {number - (block_size - warps * kLanes), unsigned(warps * kLanes)};
  }

  EP_DEVICE int lane() const { return number % kLanes; }
  EP_DEVICE int thread_in_block() const { return number; }
  EP_DEVICE int warp_in_block() const { return number / kLanes; }
  EP_DEVICE int block_threads() const { return block_size; }
  EP_DEVICE int block_warps() const { return block_size / kLanes; }
  EP_DEVICE int block() const { return blockIdx.x; }
  EP_DEVICE int blocks() const { return gridDim.x; }
  EP_DEVICE int thread() const { return block() * block_threads() + thread_in_block(); }
  EP_DEVICE int threads() const { return blocks() * block_threads(); }
  // Numbered across blocks first, so that a few rows still spread over all SMs.
  EP_DEVICE int warp() const { return warp_in_block() * blocks() + block(); }
  EP_DEVICE int warps() const { return blocks() * block_warps(); }

  EP_DEVICE void sync_warp() const { warp_barrier(); }
  EP_DEVICE void sync_block() const { __syncthreads(); }
  // Needs a cooperative launch.
  EP_DEVICE void sync_grid() const { grid_barrier(); }
  // True in the first block, once all have come here. The others do not wait.
  EP_DEVICE bool outlasts_others(uint32_t& counter) const {
    sync_block();
    if (block() != 0) {
      if (thread_in_block() == 0) check_in(counter);
      return false;
    }
    if (thread_in_block() == 0) await_other_blocks(counter);
    sync_block();
    return true;
  }
  // The first block's part in that, for one of its threads. The block must sync afterwards.
  EP_DEVICE void await_other_blocks(uint32_t& counter) const {
    for (uint32_t polls = 0; checked_in(counter) != uint32_t(blocks() - 1); ++polls) relax(polls);
    counter = 0;
  }
  // Also syncs the block.
  EP_DEVICE bool any_in_block(bool condition) const { return __syncthreads_or(condition); }

  EP_DEVICE LaneMask ballot(bool condition) const { return warp_ballot(condition); }
  EP_DEVICE int shuffle(int value, int from_lane) const { return warp_shuffle(value, from_lane); }

  EP_DEVICE float swap(float value, int distance) const {
    return __int_as_float(shuffle(__float_as_int(value), lane() ^ distance));
  }

  EP_DEVICE char* block_memory() const {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<char*>(memory);
  }

  // Backs off between polls. True now and then: the reasons to give up lie in host memory.
  EP_DEVICE bool pause(uint32_t polls) const {
    relax(polls);
    return polls % 1024 == 1023;
  }
  EP_DEVICE bool interrupted() const { return false; }
};

EP_DEVICE uint64_t load_relaxed(uint64_t& word) { return word; }

EP_DEVICE void atomic_count(uint64_t& counter, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&counter), value);
}

EP_DEVICE void atomic_add(float& sum, float value) { atomicAdd(&sum, value); }

EP_DEVICE void atomic_or(LaneMask& lanes, LaneMask more) {
  using Word = std::conditional_t<sizeof(LaneMask) == 4, unsigned, unsigned long long>;
  atomicOr(reinterpret_cast<Word*>(&lanes), Word(more));
}

EP_DEVICE uint32_t atomic_increment(uint32_t& counter) { return atomicAdd(&counter, 1u); }

// Gives the counter's old value.
EP_DEVICE int32_t atomic_take(int32_t& counter, int32_t count) {
  return atomicAdd(&counter, count);
}

EP_DEVICE uint64_t atomic_take(uint64_t& counter, uint64_t count) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&counter), count);
}

// Adds one if the counter has that value.
EP_DEVICE bool advance_from(uint64_t& counter, uint64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(&counter), value, value + 1) == value;
}

// A kernel cannot wake a thread, so the proxy polls.
EP_DEVICE void ring(int) {}

EP_DEVICE void atomic_max(int32_t& word, int32_t value) { atomicMax(&word, value); }
EP_DEVICE void atomic_max(uint64_t& word, uint64_t value) {
  atomicMax(reinterpret_cast<unsigned long long*>(&word), static_cast<unsigned long long>(value));
}

template <class Body>
__global__ __launch_bounds__(kBlockThreads,
                             1) void kernel(EP_PARAMETERS typename Body::Params params) {
  fetch_parameters(params);
  await_previous_kernel();
  Body::run(Team{threadIdx.x, Body::kSyncsGrid ? blockDim.x : unsigned{kBlockThreads}}, params);
}

template <class Body>
Kernel<typename Body::Params> kernel_of() {
  return {reinterpret_cast<const void*>(&kernel<Body>), Body::kSyncsGrid};
}

}  // namespace ep::platform
