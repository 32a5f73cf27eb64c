// A bounded map from GEMM shapes to plans. It knows nothing of any vendor.
#pragma once

#include <bit>
#include <compare>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "gemm/engine.h"

namespace ep {

// Row counts change with every batch, so a plan serves a range: two ranges per doubling.
constexpr int64_t row_bucket(int64_t rows) {
  constexpr int64_t kSmallest = 16;
  if (rows <= kSmallest) return kSmallest;
  const auto power = int64_t(std::bit_ceil(uint64_t(rows)));
  return rows <= power / 4 * 3 ? power / 4 * 3 : power;
}

struct PlanKey {
  Product product;
  int device;
  DType dtype;
  bool bias;
  uint32_t alignment;  // bytes, common to all pointers
  int64_t inputs;
  int64_t outputs;
  int64_t rows;  // a bucket, or the exact count where the bucket's algorithm does not take it

  auto operator<=>(const PlanKey&) const = default;
};

// Thread-safe. The least recently used plan goes first, and lives on while a caller holds it.
// `Plan::found()` says whether the library had an algorithm; plans without one are kept too.
template <class Plan>
class PlanCache {
 public:
  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  template <class Make>
  std::shared_ptr<const Plan> get(const PlanKey& key, Make make) {
    const std::lock_guard lock(mutex_);
    if (const auto known = index_.find(key); known != index_.end()) {
      ++statistics_.hits;
      recent_.splice(recent_.begin(), recent_, known->second);
      return recent_.front().second;
    }
    recent_.emplace_front(key, make());
    index_[key] = recent_.begin();
    ++statistics_.queries;
    statistics_.misses += !recent_.front().second->found();
    if (recent_.size() > capacity_) {
      index_.erase(recent_.back().first);
      recent_.pop_back();
    }
    statistics_.plans = recent_.size();
    return recent_.front().second;
  }

  GemmStatistics statistics() const {
    const std::lock_guard lock(mutex_);
    return statistics_;
  }

 private:
  using Entries = std::list<std::pair<PlanKey, std::shared_ptr<const Plan>>>;

  const size_t capacity_;
  mutable std::mutex mutex_;
  Entries recent_;
  std::map<PlanKey, typename Entries::iterator> index_;
  GemmStatistics statistics_;
};

}  // namespace ep
