// Finds the algorithm for one call: a tuned one, the heuristic's for its bucket, or for its rows.
#pragma once

#include <atomic>

#include "gemm/lt_plan.h"
#include "gemm/lt_timing.h"

namespace ep::lt {

inline bool is_capturing(EP_GPU(Stream_t) stream, const PlanKey& key) {
  auto status = EP_GPU(StreamCaptureStatusNone);
  check_runtime(EP_GPU(StreamIsCapturing)(stream, &status), "asking about a capture", key);
  return status != EP_GPU(StreamCaptureStatusNone);
}

inline void refuse_capture(EP_GPU(Stream_t) stream, const PlanKey& key) {
  if (!is_capturing(stream, key)) return;
  throw std::runtime_error(EP_LT_LIBRARY " has no plan for " + describe(key) +
                           ", and is not asked for one while a graph is being captured."
                           " Run the same GEMM once before the capture, on its stream");
}

class Planner {
 public:
  // One expert's GEMM, or a batch of them. False if the library has no algorithm for it.
  bool run(const Problem& problem, GemmOutcome& outcome) {
    const PlanKey& shape = problem.shape();
    const ExpertGemm& gemm = problem.gemm();
    PlanKey key = shape;
    for (const int64_t rows : {row_bucket(shape.rows), shape.rows}) {
      key.rows = rows;
      Held tuned = tuned_.find(key);
      if (tuned && tuned->run(problem)) {
        ++hits_;
        return true;
      }
      if (tuned && tuned->is_adopted() && !serves_key(*tuned, problem.typical(key))) {
        ++outcome.rejected;
        tuned_.put(key, tuned = nullptr);
      }
      Held plan = offered_plan(problem, key);
      // Asking again for each row count would cost too much where the answer is nothing.
      if (plan->algorithms().empty()) return false;
      if (gemm.flush != nullptr && !tuned && !is_capturing(stream_of(gemm), key)) {
        plan = tune(problem, key, plan, outcome);
      }
      if (plan->run(problem)) return true;
    }
    if (shape.batch > 1) return false;
    throw std::runtime_error(
        EP_LT_LIBRARY "Matmul failed with every algorithm that is offered for " + describe(shape));
  }

  void adopt(const PlanKey& key, std::string_view bytes) {
    std::vector<Algorithm> algorithms(bytes.size() == sizeof(Algorithm) ? 1 : 0);
    for (Algorithm& algorithm : algorithms)
      bytes.copy(reinterpret_cast<char*>(&algorithm), bytes.size());
    tuned_.put(key, std::make_shared<const Plan>(std::move(algorithms), 0));
  }

  void clear() {
    offered_.clear();
    tuned_.clear();
    hits_ = queries_ = misses_ = timings_ = 0;
  }

  GemmStatistics statistics() const {
    return {offered_.size() + tuned_.size(), hits_, queries_, misses_, timings_};
  }

 private:
  using Held = PlanCache::Held;

  // A sound algorithm may refuse a few row counts, but not that of its key.
  static bool serves_key(const Plan& plan, const Problem& typical) {
    return !plan.algorithms().empty() && typical.accepts(plan.algorithms().front());
  }

  // A key without any algorithm is kept too.
  Held offered_plan(const Problem& problem, const PlanKey& key) {
    std::unique_lock querying(slow_, std::defer_lock);
    Held plan = offered_.find(key);
    if (!plan) {
      refuse_capture(stream_of(problem.gemm()), problem.shape());
      querying.lock();
      plan = offered_.find(key);
    }
    if (plan) {
      ++hits_;
      return plan;
    }
    plan = std::make_shared<const Plan>(problem.typical(key).query(), key.rows);
    ++queries_;
    misses_ += plan->algorithms().empty();
    offered_.put(key, plan);
    return plan;
  }

  // Only the fastest is kept, so that this process goes on as one that loads it would.
  Held tune(const Problem& problem, const PlanKey& key, const Held& offered, GemmOutcome& outcome) {
    const std::lock_guard timing(slow_);
    if (Held plan = tuned_.find(key)) return plan;
    const std::vector<Timed> ranking = rank_by_time(offered->algorithms(), problem);
    timings_ += ranking.size();
    if (ranking.empty()) return offered;
    const Algorithm& fastest = ranking.front().algorithm;
    outcome.tuned.push_back({key, {reinterpret_cast<const char*>(&fastest), sizeof(fastest)}});
    Held plan = std::make_shared<const Plan>(std::vector{fastest}, key.rows);
    tuned_.put(key, plan);
    return plan;
  }

  PlanCache offered_{1024};
  PlanCache tuned_{65536};  // they are small, and dear to make again
  std::mutex slow_;  // a key is queried once, and no two timings overlap; hits never wait for it
  std::atomic<uint64_t> hits_{0}, queries_{0}, misses_{0}, timings_{0};
};

}  // namespace ep::lt
