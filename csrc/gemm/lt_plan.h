// The algorithms for one key, best first, and which of them takes each row count.
#pragma once

#include <mutex>
#include <unordered_map>

#include "gemm/lt_problem.h"

namespace ep::lt {

// Plain data: launched kernels and captured graphs need nothing of it.
class Plan {
 public:
  // The library has offered or accepted the algorithms for `rows`.
  Plan(std::vector<Algorithm> algorithms, int64_t rows)
      : algorithms_(std::move(algorithms)), rows_(rows) {}

  const std::vector<Algorithm>& algorithms() const { return algorithms_; }

  // Runs the first that takes the problem's rows, as some do not with one row. False if none does.
  bool run(const Problem& problem, bool launch) const {
    const int64_t rows = problem.shape().rows;
    const size_t known = first_for(rows);
    for (size_t index = known == kUnknown ? 0 : known; index < algorithms_.size(); ++index) {
      if (index != known && rows != rows_ && !problem.accepts(algorithms_[index])) continue;
      if (launch && !problem.launch(algorithms_[index])) continue;
      if (index != known) remember(rows, index);
      return true;
    }
    if (rows != rows_) remember(rows, algorithms_.size());
    return false;
  }

 private:
  static constexpr size_t kUnknown = SIZE_MAX;
  static constexpr size_t kMostRowCounts = 1024;

  size_t first_for(int64_t rows) const {
    const std::lock_guard lock(mutex_);
    const auto found = first_.find(rows);
    return found == first_.end() ? kUnknown : found->second;
  }

  void remember(int64_t rows, size_t index) const {
    const std::lock_guard lock(mutex_);
    if (first_.size() == kMostRowCounts) first_.clear();
    first_[rows] = index;
  }

  const std::vector<Algorithm> algorithms_;
  const int64_t rows_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<int64_t, size_t> first_;  // saves asking the library again
};

}  // namespace ep::lt
