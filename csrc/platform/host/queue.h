// Runs a kernel to its end on the calling thread and a pool of helpers.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/host/team.h"

namespace ep::platform {

inline constexpr int kVectorBytes = 16;
inline constexpr int kWarpBytes = kLanes * kVectorBytes;
inline constexpr int kMostLoads = 1;
inline constexpr bool kRingsDoorbell = true;
inline constexpr size_t kSegmentGranularity = size_t{1} << 16;

class Queue {
 public:
  Queue(int device, int blocks, int ranks_on_device);

  template <class Params>
  void load(Kernel<Params>) {}

  template <class Params>
  void launch(Kernel<Params> kernel, const Params& params, int blocks) {
    std::barrier<> barrier(blocks);
    run(blocks, [&](int index) {
      kernel(Team(index, blocks, barrier, memory_[index].data(), interrupt_), params);
    });
  }

  struct Call {
    Call(Queue& queue, Stream, InterruptCheck interrupt) { queue.interrupt_ = interrupt; }
  };

  void end_call() {}
  Stream own_stream() { return 0; }
  bool starts_early() const { return false; }
  bool was_captured() const { return false; }
  bool is_capturing(Stream) const { return false; }
  bool idle() const { return true; }

 private:
  using Job = std::function<void(int)>;

  void run(int threads, const Job& job);
  void serve(std::stop_token stop, int index);

  InterruptCheck interrupt_ = nullptr;
  std::vector<std::vector<char>> memory_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  const Job* job_ = nullptr;
  uint64_t job_number_ = 0;
  int job_threads_ = 0;
  int busy_helpers_ = 0;
  std::vector<std::jthread> helpers_;  // last, so that they stop first
};

}  // namespace ep::platform
