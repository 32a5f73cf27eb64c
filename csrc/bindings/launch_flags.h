// Lets the hosts of a node end an overlapped call before its GEMMs have run.
//
// A host waits for a combine's handshake only to hear of a peer's error. Every such error is known
// once that peer has launched its combine, so each raises a flag in shared host memory instead. If
// one does not, the others go on waiting for the handshake, and hear the cause there.
#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "runtime/segment.h"

namespace ep::bindings {

class LaunchFlags {
 public:
  static constexpr size_t kFlagBytes = 64;

  LaunchFlags() = default;
  LaunchFlags(std::shared_ptr<Segment> memory, int rank, int ranks)
      : memory_(std::move(memory)), rank_(rank), ranks_(ranks) {}

  // After an overlapped dispatch that all ranks have agreed on, so that they count alike.
  void begin_call() { ++calls_, is_open_ = memory_ != nullptr; }
  // Whether the last launch was such a dispatch.
  bool end_call() { return std::exchange(is_open_, false); }

  // `payload` is all in which the ranks' combines can still differ.
  void raise(uint32_t payload) const {
    flag(rank_).store(calls_ << 8 | payload, std::memory_order_release);
  }
  // No peer can begin the next call without this rank, so none is ahead.
  bool are_all_raised() const {
    const uint64_t own = flag(rank_).load(std::memory_order_relaxed);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (flag(rank).load(std::memory_order_acquire) != own) return false;
    }
    return true;
  }

 private:
  std::atomic_ref<uint64_t> flag(int rank) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(memory_->data() + rank * kFlagBytes));
  }

  std::shared_ptr<Segment> memory_;
  int rank_ = 0, ranks_ = 0;
  uint64_t calls_ = 0;
  bool is_open_ = false;
};

}  // namespace ep::bindings
