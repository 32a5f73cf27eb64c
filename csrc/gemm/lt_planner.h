// Finds the algorithm for one call: a tuned one, the heuristic's for its bucket, or for its rows.
#pragma once

#include <atomic>
#include <cstring>

#include "gemm/lt_plan.h"
#include "gemm/lt_timing.h"
#include "gemm/plan_cache.h"

namespace ep::lt {

inline bool is_capturing(EP_GPU(Stream_t) stream, const PlanKey& key) {
  auto status = EP_GPU(StreamCaptureStatusNone);
  check_runtime(EP_GPU(StreamIsCapturing)(stream, &status), "asking about a capture", key);
  return status != EP_GPU(StreamCaptureStatusNone);
}

[[noreturn]] inline void refuse_capture(const PlanKey& key) {
  throw std::runtime_error(EP_LT_LIBRARY " has no plan for " + describe(key) +
                           ", and is not asked for one while a graph is being captured."
                           " Run the same product once before the capture, on its stream");
}

// One expert's product, or a batch of them.
struct Call {
  const ExpertGemm& gemm;
  Handle library;
  PlanKey shape;
  Operands operands;
  GemmOutcome& outcome;
};

class Planner {
 public:
  // False if the library has no algorithm for it.
  bool run(const Call& call) {
    const Problem problem(call.library, call.shape, call.operands);
    PlanKey key = call.shape;
    for (const int64_t rows : {row_bucket(call.shape.rows), call.shape.rows}) {
      key.rows = rows;
      const auto tuned = tuned_plan(call, key);
      if (tuned && tuned->run(problem, call.gemm.launch)) {
        ++hits_;
        return true;
      }
      auto plan = offered_plan(call, key);
      // Asking again for each row count would cost too much where the answer is nothing.
      if (plan->algorithms().empty()) return false;
      if (call.gemm.tune && call.gemm.launch && !tuned && !is_capturing(problem.stream(), key)) {
        plan = tune(call, key, problem, plan);
      }
      if (plan->run(problem, call.gemm.launch)) return true;
    }
    if (call.shape.batch > 1) return false;
    throw std::runtime_error(EP_LT_LIBRARY
                             "Matmul failed with every algorithm that is offered for " +
                             describe(call.shape));
  }

  void adopt(const TunedAlgorithm& algorithm) {
    tuned_.put(algorithm.key, nullptr);
    adopted_.put(algorithm.key, std::make_shared<const std::vector<uint8_t>>(algorithm.bytes));
  }

  void clear() {
    offered_.clear();
    tuned_.clear();
    adopted_.clear();
    hits_ = queries_ = misses_ = timings_ = 0;
  }

  GemmStatistics statistics() const {
    return {offered_.size() + tuned_.size(), hits_, queries_, misses_, timings_};
  }

 private:
  using Held = PlanCache<Plan>::Held;

  static constexpr size_t kMostOffered = 1024;
  static constexpr size_t kMostTuned = 65536;  // they are small, and dear to make again

  // The problem that stands for a whole key. It is never launched.
  static Problem typical(const Call& call, const PlanKey& key) {
    Operands operands = call.operands;
    if (operands.bias != nullptr) {
      // The heuristic may look at this pointer, so it gets the worst that the key allows.
      constexpr uintptr_t kBlock = 256;
      const uintptr_t block = reinterpret_cast<uintptr_t>(operands.bias) / kBlock * kBlock;
      operands.bias = reinterpret_cast<const char*>(block + key.alignment);
    }
    return Problem(call.library, key, operands);
  }

  Held tuned_plan(const Call& call, const PlanKey& key) {
    if (Held plan = tuned_.find(key)) return plan;
    const auto bytes = adopted_.find(key);
    if (!bytes) return tuned_.find(key);  // another thread may just have moved it
    Algorithm algorithm{};
    Held plan;
    if (bytes->size() == sizeof(algorithm)) {
      std::memcpy(static_cast<void*>(&algorithm), bytes->data(), sizeof(algorithm));
      if (typical(call, key).accepts(algorithm)) {
        plan = std::make_shared<const Plan>(std::vector{algorithm}, key.rows);
      }
    }
    call.outcome.rejected += !plan;
    tuned_.put(key, plan);
    adopted_.put(key, nullptr);
    return plan;
  }

  // A key without any algorithm is kept too.
  Held offered_plan(const Call& call, const PlanKey& key) {
    std::unique_lock querying(slow_, std::defer_lock);
    Held plan = offered_.find(key);
    if (!plan) {
      if (is_capturing(call.operands.stream, key)) refuse_capture(call.shape);
      querying.lock();
      plan = offered_.find(key);
    }
    if (plan) {
      ++hits_;
      return plan;
    }
    plan = std::make_shared<const Plan>(typical(call, key).query(), key.rows);
    ++queries_;
    misses_ += plan->algorithms().empty();
    offered_.put(key, plan);
    return plan;
  }

  // Only the fastest is kept, so that this process goes on as one that loads it would.
  Held tune(const Call& call, const PlanKey& key, const Problem& problem, const Held& offered) {
    const std::lock_guard timing(slow_);
    if (Held plan = tuned_.find(key)) return plan;
    std::vector<Algorithm> ranking = rank_by_time(offered->algorithms(), problem, call.gemm);
    timings_ += ranking.size();
    if (ranking.empty()) return offered;
    const auto* bytes = reinterpret_cast<const uint8_t*>(ranking.data());
    call.outcome.tuned.push_back({key, {bytes, bytes + sizeof(Algorithm)}});
    Held plan = std::make_shared<const Plan>(std::vector{ranking.front()}, key.rows);
    tuned_.put(key, plan);
    return plan;
  }

  PlanCache<Plan> offered_{kMostOffered};
  PlanCache<Plan> tuned_{kMostTuned};
  PlanCache<std::vector<uint8_t>> adopted_{kMostTuned};  // not yet checked
  std::mutex slow_;  // a key is queried once, and no two timings overlap; hits never wait for it
  std::atomic<uint64_t> hits_{0}, queries_{0}, misses_{0}, timings_{0};
};

}  // namespace ep::lt
