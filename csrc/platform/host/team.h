// On the host a block is one thread with one lane.
#pragma once

#include <sys/eventfd.h>

#include <atomic>
#include <barrier>
#include <chrono>
#include <thread>

#include "types.h"

namespace ep::platform {

inline constexpr int kLanes = 1;
inline constexpr int kBlockWarps = 1;
using LaneMask = uint32_t;

inline int count_lanes(LaneMask lanes) { return std::popcount(lanes); }
inline int highest_lane(LaneMask) { return 0; }

class Team {
 public:
  Team(int index, int size, std::barrier<>& barrier, char* memory, InterruptCheck interrupt)
      : index_(index), size_(size), barrier_(barrier), memory_(memory), interrupt_(interrupt) {}

  Team anew() const { return *this; }

  int lane() const { return 0; }
  int thread_in_block() const { return 0; }
  int warp_in_block() const { return 0; }
  int block_threads() const { return 1; }
  int block_warps() const { return 1; }
  int thread() const { return index_; }
  int warp() const { return index_; }
  int block() const { return index_; }
  int threads() const { return size_; }
  int warps() const { return size_; }
  int blocks() const { return size_; }

  void sync_warp() const {}
  void sync_block() const {}
  void sync_grid() const {
    if (size_ > 1) barrier_.arrive_and_wait();
  }

  // The calling thread stays, since only it can notice Ctrl-C.
  bool outlasts_others(uint32_t&) const {
    sync_grid();
    return index_ == 0;
  }

  bool any_in_block(bool condition) const { return condition; }

  LaneMask ballot(bool condition) const { return condition; }
  int shuffle(int value, int) const { return value; }
  char* block_memory() const { return memory_; }

  // Backs off between polls. True when the wait is long enough to look for reasons to give up.
  bool pause(uint32_t polls) const;
  bool interrupted() const { return interrupt_(); }

 private:
  int index_;
  int size_;
  std::barrier<>& barrier_;
  char* memory_;
  InterruptCheck interrupt_;
};

inline uint64_t load_acquire(uint64_t& flag) {
  return std::atomic_ref(flag).load(std::memory_order_acquire);
}

inline uint64_t load_relaxed(uint64_t& word) {
  return std::atomic_ref(word).load(std::memory_order_relaxed);
}

inline void store_release(uint64_t& flag, uint64_t value) {
  std::atomic_ref(flag).store(value, std::memory_order_release);
}

inline void check_in(uint32_t& counter, uint32_t count) {
  std::atomic_ref(counter).fetch_add(count, std::memory_order_release);
}

inline uint32_t checked_in(uint32_t& counter) {
  return std::atomic_ref(counter).load(std::memory_order_acquire);
}

inline void atomic_count(uint64_t& counter, uint64_t value) {
  std::atomic_ref(counter).fetch_add(value, std::memory_order_relaxed);
}

inline void atomic_add(float& sum, float value) {
  std::atomic_ref(sum).fetch_add(value, std::memory_order_relaxed);
}

inline void atomic_or(LaneMask& bits, LaneMask more) {
  std::atomic_ref(bits).fetch_or(more, std::memory_order_relaxed);
}

inline uint32_t atomic_increment(uint32_t& counter) {
  return std::atomic_ref(counter).fetch_add(1, std::memory_order_relaxed);
}

// Gives the counter's old value.
template <class T>
T atomic_take(T& counter, std::type_identity_t<T> count) {
  T old = std::atomic_ref(counter).fetch_add(count, std::memory_order_relaxed);
  asm("" : "+r"(old));  // or GCC 12.2 may compile a caller's `old + count` as `old + old`
  return old;
}

// Adds one if the counter has that value.
inline bool advance_from(uint64_t& counter, uint64_t value) {
  return std::atomic_ref(counter).compare_exchange_strong(value, value + 1);
}

inline void ring(int doorbell) { eventfd_write(doorbell, 1); }

template <class T>
void atomic_max(T& word, std::type_identity_t<T> value) {
  const std::atomic_ref shared(word);
  T seen = shared.load(std::memory_order_relaxed);
  while (seen < value && !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

inline void touch(const void*) {}
inline void admit_next_kernel() {}
inline void sleep_briefly() { std::this_thread::yield(); }

inline uint64_t ticks() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class Params>
using Kernel = void (*)(const Team&, const Params&);

template <class Body>
Kernel<typename Body::Params> kernel_of() {
  return &Body::run;
}

}  // namespace ep::platform
