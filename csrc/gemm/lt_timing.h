// Times a plan's algorithms on a problem's own operands.
#pragma once

#include <algorithm>
#include <array>

#include "gemm/lt_problem.h"

namespace ep::lt {

inline void check_runtime(EP_GPU(Error_t) error, const char* doing, const PlanKey& key) {
  if (error == EP_GPU(Success)) return;
  platform::check(error, (std::string(doing) + " for " + describe(key)).c_str());
}

class Stopwatch {
 public:
  Stopwatch(const Problem& problem, const ExpertGemm& gemm)
      : problem_(problem), gemm_(gemm), start_(event()), end_(event()) {}

  float milliseconds(const Algorithm& algorithm) const {
    const auto stream = problem_.stream();
    // The fill also keeps the GPU busy while the host launches, so that is not measured.
    if (gemm_.flush_bytes > 0) {
      check(EP_GPU(MemsetAsync)(gemm_.flush, 0, gemm_.flush_bytes, stream), "emptying the caches");
    }
    check(EP_GPU(EventRecord)(start_.get(), stream), "recording an event");
    problem_.launch(algorithm);
    check(EP_GPU(EventRecord)(end_.get(), stream), "recording an event");
    check(EP_GPU(EventSynchronize)(end_.get()), "waiting for an event");
    float elapsed = 0;
    check(EP_GPU(EventElapsedTime)(&elapsed, start_.get(), end_.get()), "reading an event");
    return elapsed;
  }

 private:
  using Event = Owned<EP_GPU(Event_t), EP_GPU(EventDestroy)>;

  void check(EP_GPU(Error_t) error, const char* doing) const {
    check_runtime(error, doing, problem_.shape());
  }

  Event event() const {
    EP_GPU(Event_t) raw = nullptr;
    check(EP_GPU(EventCreate)(&raw), "creating an event");
    return Event(raw);
  }

  const Problem& problem_;
  const ExpertGemm& gemm_;
  Event start_, end_;
};

// Those that take the problem, fastest first.
inline std::vector<Algorithm> rank_by_time(const std::vector<Algorithm>& algorithms,
                                           const Problem& problem, const ExpertGemm& gemm) {
  constexpr int kRounds = 5;
  struct Timed {
    Algorithm algorithm;
    std::array<float, kRounds> times;
  };
  std::vector<Timed> timed;
  for (const Algorithm& algorithm : algorithms) {
    // The first launch may load the kernel.
    if (problem.accepts(algorithm) && problem.launch(algorithm)) timed.push_back({algorithm, {}});
  }
  const Stopwatch stopwatch(problem, gemm);
  // In turns, so that a drifting clock favours none.
  for (int round = 0; round < kRounds; ++round) {
    for (Timed& each : timed) each.times[round] = stopwatch.milliseconds(each.algorithm);
  }
  for (Timed& each : timed) std::ranges::sort(each.times);
  std::ranges::stable_sort(timed, {}, [](const Timed& each) { return each.times[kRounds / 2]; });
  std::vector<Algorithm> ranking;
  for (const Timed& each : timed) ranking.push_back(each.algorithm);
  return ranking;
}

}  // namespace ep::lt
