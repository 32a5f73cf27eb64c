// Times a plan's algorithms on a problem's own operands.
#pragma once

#include <algorithm>
#include <array>

#include "gemm/lt_problem.h"

namespace ep::lt {

inline float milliseconds(const Problem& problem, const Algorithm& algorithm) {
  const auto check = [&](EP_GPU(Error_t) error, const char* doing) {
    check_runtime(error, doing, problem.shape());
  };
  const auto event = [&] {
    EP_GPU(Event_t) raw = nullptr;
    check(EP_GPU(EventCreate)(&raw), "creating an event");
    return Owned<EP_GPU(Event_t), EP_GPU(EventDestroy)>(raw);
  };
  const auto start = event(), end = event();
  const ExpertGemm& gemm = problem.gemm();
  const auto stream = stream_of(gemm);
  // The fill also keeps the GPU busy while the host launches, so that is not measured.
  check(EP_GPU(MemsetAsync)(gemm.flush, 0, gemm.flush_bytes, stream), "emptying the caches");
  check(EP_GPU(EventRecord)(start.get(), stream), "recording an event");
  problem.launch(algorithm);
  check(EP_GPU(EventRecord)(end.get(), stream), "recording an event");
  check(EP_GPU(EventSynchronize)(end.get()), "waiting for an event");
  float elapsed = 0;
  check(EP_GPU(EventElapsedTime)(&elapsed, start.get(), end.get()), "reading an event");
  return elapsed;
}

struct Timed {
  static constexpr int kRounds = 5;
  Algorithm algorithm;
  std::array<float, kRounds> times;  // sorted
};

// Those that take the problem, fastest first.
inline std::vector<Timed> rank_by_time(const std::vector<Algorithm>& algorithms,
                                       const Problem& problem) {
  std::vector<Timed> timed;
  for (const Algorithm& algorithm : algorithms) {
    // The first launch may load the kernel.
    if (problem.accepts(algorithm) && problem.launch(algorithm)) timed.push_back({algorithm, {}});
  }
  // In turns, so that a drifting clock favours none.
  for (int round = 0; round < Timed::kRounds; ++round) {
    for (Timed& each : timed) each.times[round] = milliseconds(problem, each.algorithm);
  }
  for (Timed& each : timed) std::ranges::sort(each.times);
  std::ranges::stable_sort(timed, {},
                           [](const Timed& each) { return each.times[Timed::kRounds / 2]; });
  return timed;
}

}  // namespace ep::lt
