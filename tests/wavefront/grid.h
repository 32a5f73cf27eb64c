// Runs a kernel's grid on the calling thread, with a fiber for each lane.
//
// A lane runs alone until it stops, and goes on once the other 63 have stopped for the same reason.
// Lanes, wavefronts and blocks take their turns in an order that changes with every launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulation {

inline constexpr int kWavefrontLanes = 64;
inline constexpr size_t kSharedBytes = 64 << 10;

struct Index {
  unsigned x;
};

// Of the lane that is running.
struct Place {
  Index thread;
  Index block;
  Index blocks;
  Index block_threads;
};
inline constinit thread_local Place place{};

enum class Stop { kSleep, kBallot, kShuffle, kWaveBarrier, kBlockBarrier, kGridBarrier, kEnd };

// Gives the lanes whose `value` is not zero in a ballot, the value of lane `from` in a shuffle, and
// at a block's barrier whether any value is not zero. A sleep waits for nobody.
uint64_t stop(Stop why, uint64_t value = 0, int from = 0);

// Ends the launch with an error.
[[noreturn]] void fault(const char* what);

struct GridShape {
  int blocks;
  int block_threads;
  bool cooperative;
  char* shared;  // kSharedBytes, which hold the memory of the block that is running
  size_t shared_bytes;
};

// Throws std::runtime_error if the kernel does what a GPU would not allow.
void run_grid(const GridShape&, const std::function<void()>& kernel);

}  // namespace emulation
