// A bounded map from GEMM shapes to plans. It knows nothing of any vendor.
#pragma once

#include <bit>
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

// Thread-safe. The least recently used plan goes first, and lives on while a caller holds it.
template <class Plan>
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

}  // namespace ep
