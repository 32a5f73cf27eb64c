// Plans, and a bounded map from keys to them.
#pragma once

#include <bit>
#include <list>
#include <map>
#include <mutex>
#include <unordered_map>

#include "gemm/lt_problem.h"

namespace ep::lt {

// The algorithms for one key, best first, and which of them takes each row count. It is plain data:
// launched kernels and captured graphs need nothing of it.
class Plan {
 public:
  // The library has offered or accepted the algorithms for `rows`, which is 0 if they are from a
  // file.
  Plan(std::vector<Algorithm> algorithms, int64_t rows)
      : algorithms_(std::move(algorithms)), rows_(rows) {}

  const std::vector<Algorithm>& algorithms() const { return algorithms_; }
  bool is_adopted() const { return rows_ == 0; }

  // Runs the first that takes the problem's rows, as some do not with one row. False if none does.
  bool run(const Problem& problem) const {
    const int64_t rows = problem.shape().rows;
    const size_t known = first_for(rows);
    for (size_t index = known == kUnknown ? 0 : known; index < algorithms_.size(); ++index) {
      if (index != known && rows != rows_ && !problem.accepts(algorithms_[index])) continue;
      if (problem.gemm().launch && !problem.launch(algorithms_[index])) continue;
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

// Row counts change with every batch, so a plan serves a range: two ranges per doubling.
constexpr int64_t row_bucket(int64_t rows) {
  constexpr int64_t kSmallest = 16;
  if (rows <= kSmallest) return kSmallest;
  const auto power = int64_t(std::bit_ceil(uint64_t(rows)));
  return rows <= power / 4 * 3 ? power / 4 * 3 : power;
}

// Thread-safe. The least recently used plan goes first, and lives on while a caller holds it.
class PlanCache {
 public:
  using Held = std::shared_ptr<const Plan>;

  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  Held find(const PlanKey& key) {
    const std::lock_guard lock(mutex_);
    const auto known = index_.find(key);
    if (known == index_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, known->second);
    return recent_.front().second;
  }

  // A null plan removes the key.
  void put(const PlanKey& key, Held plan) {
    const std::lock_guard lock(mutex_);
    if (const auto known = index_.extract(key)) recent_.erase(known.mapped());
    if (!plan) return;
    recent_.emplace_front(key, std::move(plan));
    index_[key] = recent_.begin();
    if (recent_.size() > capacity_) {
      index_.erase(recent_.back().first);
      recent_.pop_back();
    }
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    index_.clear();
    recent_.clear();
  }

  size_t size() const {
    const std::lock_guard lock(mutex_);
    return recent_.size();
  }

 private:
  using Entries = std::list<std::pair<PlanKey, Held>>;

  const size_t capacity_;
  mutable std::mutex mutex_;
  Entries recent_;
  std::map<PlanKey, typename Entries::iterator> index_;
};

}  // namespace ep::lt
