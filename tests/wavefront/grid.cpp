#include "grid.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "fiber.h"

namespace emulation {
namespace {

constexpr char kUnwritten = char(0xa5);
constexpr const char* kStopNames[] = {"a sleep",
                                      "a ballot",
                                      "a shuffle",
                                      "a wave's barrier",
                                      "the block's barrier",
                                      "the grid's barrier",
                                      "the kernel's end"};

struct Lane {
  Fiber* fiber;
  Stop stop = Stop::kSleep;  // the one stop from which a lane may always go on
  int from = 0;
  uint64_t value = 0;
  uint64_t answer = 0;
};

struct Wave {
  std::span<Lane> lanes;
  int first_thread;
  Stop stop = Stop::kSleep;
};

struct Block {
  int number;
  std::vector<Wave> waves;
  std::vector<char> shared;
};

thread_local std::deque<Fiber> fibers;
thread_local std::minstd_rand dice;
constinit thread_local const std::function<void()>* kernel_body;
constinit thread_local Lane* running;
constinit thread_local const char* lane_fault;

void run_lane() {
  (*kernel_body)();
  stop(Stop::kEnd);
}

std::string name_of(Stop stop) { return kStopNames[int(stop)]; }

void release(Wave& wave, uint64_t answer) {
  for (Lane& lane : wave.lanes) lane = {lane.fiber, Stop::kSleep, 0, 0, answer};
  wave.stop = Stop::kSleep;
}

uint64_t ballot(const Wave& wave) {
  uint64_t lanes = 0;
  for (int i = 0; i < kWavefrontLanes; ++i) lanes |= uint64_t{wave.lanes[i].value != 0} << i;
  return lanes;
}

class Grid {
 public:
  explicit Grid(const GridShape& shape) : shape_(shape) {
    const size_t threads = size_t(shape.blocks) * shape.block_threads;
    while (fibers.size() < threads) fibers.emplace_back(int(fibers.size()));
    lanes_.reserve(threads);
    for (size_t thread = 0; thread < threads; ++thread) {
      fibers[thread].restart(run_lane);
      lanes_.push_back({&fibers[thread]});
    }
    for (int number = 0; number < shape.blocks; ++number) {
      Block block{number, {}, std::vector<char>(kSharedBytes, kUnwritten)};
      for (int first = 0; first < shape.block_threads; first += kWavefrontLanes) {
        block.waves.push_back(
            {std::span(lanes_).subspan(number * shape.block_threads + first, kWavefrontLanes),
             first});
      }
      blocks_.push_back(std::move(block));
    }
    std::iota(lane_order_, lane_order_ + kWavefrontLanes, 0);
    std::ranges::shuffle(lane_order_, dice);
    std::ranges::shuffle(blocks_, dice);
    place.blocks.x = shape.blocks;
    place.block_threads.x = shape.block_threads;
  }

  void run() {
    for (int naps = 0; !all_blocks_at(Stop::kEnd);) {
      slept_ = false;
      bool moved = false;
      for (Block& block : blocks_) {
        if (!any_wave_at(block, Stop::kSleep)) continue;
        moved = true;
        take_turn(block);
      }
      if (!moved) pass_grid_barrier();
      naps = slept_ ? naps + 1 : 0;
      // Other ranks need the core, if that is who the kernel waits for.
      if (naps > 1)
        std::this_thread::sleep_for(std::chrono::microseconds(std::min(naps * 20, 400)));
    }
  }

 private:
  [[noreturn]] static void refuse(const std::string& what) {
    throw std::runtime_error("in block " + std::to_string(place.block.x) + ", " + what);
  }

  static bool any_wave_at(const Block& block, Stop stop) {
    return std::ranges::any_of(block.waves, [&](const Wave& wave) { return wave.stop == stop; });
  }

  bool all_blocks_at(Stop stop) const {
    return std::ranges::all_of(blocks_, [&](const Block& block) {
      return std::ranges::all_of(block.waves, [&](const Wave& wave) { return wave.stop == stop; });
    });
  }

  void pass_grid_barrier() {
    if (!shape_.cooperative) refuse("the grid syncs in a launch that is not cooperative");
    if (!all_blocks_at(Stop::kGridBarrier)) refuse("only a part of the grid comes to its barrier");
    for (Block& block : blocks_) {
      for (Wave& wave : block.waves) release(wave, 0);
    }
  }

  // Until the block waits for others, or for a while.
  void take_turn(Block& block) {
    std::memcpy(shape_.shared, block.shared.data(), kSharedBytes);
    place.block.x = block.number;
    bool sleeps = false;
    do {
      std::ranges::shuffle(block.waves, dice);
      for (Wave& wave : block.waves) {
        if (wave.stop == Stop::kSleep) sleeps |= !take_turn(wave);
      }
      pass_block_barrier(block);
    } while (!sleeps && any_wave_at(block, Stop::kSleep) && dice() % 4 != 0);
    slept_ |= sleeps;
    std::memcpy(block.shared.data(), shape_.shared, kSharedBytes);
    const auto beyond = std::span(block.shared).subspan(shape_.shared_bytes);
    if (std::ranges::count(beyond, kUnwritten) != std::ssize(beyond)) {
      refuse("a store lies beyond the shared memory that the launch asked for");
    }
  }

  // As on a GPU, wavefronts that have ended do not hold it up.
  static void pass_block_barrier(Block& block) {
    if (any_wave_at(block, Stop::kSleep) || !any_wave_at(block, Stop::kBlockBarrier)) return;
    if (any_wave_at(block, Stop::kGridBarrier)) refuse("wavefronts wait at different barriers");
    bool any = false;
    for (const Wave& wave : block.waves) any |= ballot(wave) != 0;
    for (Wave& wave : block.waves) {
      if (wave.stop == Stop::kBlockBarrier) release(wave, any);
    }
  }

  // False if a lane has gone to sleep.
  bool take_turn(Wave& wave) {
    do {
      if (!run_lanes(wave)) return false;
      switch (const Stop stop = common_stop(wave)) {
        case Stop::kBallot:
        case Stop::kWaveBarrier:
          release(wave, ballot(wave));
          break;
        case Stop::kShuffle:
          for (Lane& lane : wave.lanes) {
            lane.answer = wave.lanes[lane.from].value;
            lane.stop = Stop::kSleep;
          }
          break;
        default:
          wave.stop = stop;
          return true;
      }
    } while (dice() % 32 != 0);
    return true;
  }

  bool run_lanes(Wave& wave) const {
    bool awake = true;
    for (const int number : lane_order_) {
      Lane& lane = wave.lanes[number];
      if (lane.stop != Stop::kSleep) continue;
      running = &lane;
      place.thread.x = wave.first_thread + number;
      lane.fiber->resume();
      if (const char* const what = std::exchange(lane_fault, nullptr)) {
        refuse("thread " + std::to_string(place.thread.x) + " " + what);
      }
      awake &= lane.stop != Stop::kSleep;
    }
    return awake;
  }

  static Stop common_stop(const Wave& wave) {
    const Stop first = wave.lanes[0].stop;
    for (int number = 1; number < kWavefrontLanes; ++number) {
      if (wave.lanes[number].stop == first) continue;
      refuse("thread " + std::to_string(wave.first_thread) + " waits at " + name_of(first) +
             ", and thread " + std::to_string(wave.first_thread + number) +
             " of the same wavefront at " + name_of(wave.lanes[number].stop));
    }
    return first;
  }

  const GridShape& shape_;
  std::vector<Lane> lanes_;
  std::vector<Block> blocks_;
  int lane_order_[kWavefrontLanes];
  bool slept_ = false;
};

}  // namespace

uint64_t stop(Stop why, uint64_t value, int from) {
  Lane& lane = *running;
  lane.stop = why;
  lane.value = value;
  lane.from = from;
  lane.fiber->pause();
  return lane.answer;
}

void fault(const char* what) {
  lane_fault = what;
  running->fiber->pause();
  __builtin_trap();
}

void run_grid(const GridShape& shape, const std::function<void()>& kernel) {
  kernel_body = &kernel;
  Grid(shape).run();
}

}  // namespace emulation
