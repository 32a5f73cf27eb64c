// Moves the rows of an overlapped call. It runs on the spare warps of a GEMM, or as a kernel.
//
// It waits for no peer: the dispatch's handshake has made the sources' rows readable, and their
// scratch writable, until the combine's. Which warp moves a row has no effect on any result.
#pragma once

#include "kernels/ready_counters.h"
#include "kernels/results.h"

namespace ep {

// One of `warps` warps. Its `memory` has kMoverSlotBytes for each slot.
template <class T>
class RowMover {
 public:
  EP_DEVICE RowMover(const Team& team, const RowTransfer& transfer, char* memory, int warps)
      : team_(team),
        transfer_(transfer),
        counters_(team, transfer),
        terms_(reinterpret_cast<char**>(memory)),
        begin_(int(int64_t{counters_.rows()} * transfer.chunk / transfer.chunks)),
        end_(int(int64_t{counters_.rows()} * (transfer.chunk + 1) / transfer.chunks)),
        batch_(larger(smaller((end_ - begin_) / (4 * warps), kLargestBatch), 1)),
        first_(begin_ < end_ ? kNoBatch : end_) {}

  EP_DEVICE bool is_done() const { return first_ >= end_; }
  EP_DEVICE const ReadyCounters& counters() const { return counters_; }

  // Moves at most one row, and never waits for another warp. False if its rows are not ready.
  EP_DEVICE bool step() {
    if (first_ == kNoBatch) take_batch();
    if (is_done()) return true;
    const int end = first_ + smaller(batch_, end_ - first_);
    const bool has_counters = transfer_.signals_per_row != 0;
    if (pending_ == 0) {
      if (has_counters && !fetches() && !counters_.are_ready(end)) return false;
      look_up(end);
    }
    if (pending_ != 0) {
      const int lane = platform::highest_lane(pending_);
      pending_ ^= LaneMask{1} << lane;
      move(lane);
    }
    if (pending_ != 0) return true;
    if (has_counters && fetches()) counters_.signal(first_, end);
    first_ = kNoBatch;
    return true;
  }

 private:
  static constexpr int kNoBatch = -1;
  // Rows that are looked up at once. With more, the first tiles would wait for longer.
  static constexpr int kLargestBatch = smaller(kLanes, 8);

  EP_DEVICE bool fetches() const { return transfer_.direction == Direction::kDispatch; }
  EP_DEVICE State& state() const { return *transfer_.state; }
  EP_DEVICE const int32_t* fields(int arrival) const {
    return transfer_.arrivals + int64_t{arrival} * arrival_fields(transfer_.top_k);
  }
  EP_DEVICE char* row(char* first, int64_t index) const {
    return first + index * transfer_.row_bytes;
  }

  EP_DEVICE void take_batch() {
    uint32_t& taken = state().transfers[int(transfer_.direction)].taken[transfer_.chunk];
    const int number =
        team_.shuffle(team_.lane() == 0 ? int(platform::atomic_increment(taken)) : 0, 0);
    first_ = int(smaller<int64_t>(begin_ + int64_t{number} * batch_, end_));
  }

  // A lane for each row. After a failure the peers' addresses mean nothing.
  EP_DEVICE void look_up(int end) {
    const int own = first_ + smaller(team_.lane(), end - 1 - first_), top_k = transfer_.top_k;
    const bool has_failed = state().status != Status::kOk;
    arrival_ = transfer_.index[own];
    const int32_t* const slots = fields(arrival_);
    const int token = slots[top_k], source = slots[top_k + 1];
    bool moves = team_.lane() < end - first_ && (fetches() || !has_failed);
    EP_UNROLL_BY_8
    for (int k = 0; k < top_k; ++k) {
      moves &= fetches() ? uint32_t(slots[k]) >= uint32_t(own) : slots[k] <= own;
    }
    const Peer& peer = state().peers[source];
    if (has_failed) {
      far_row_ = nullptr;
    } else if (fetches()) {
      far_row_ = row(peer.staging, token);
    } else {
      int last = top_k - 1;
      while (slots[last] < 0) --last;
      far_row_ =
          row(peer.rows, landing_row(transfer_.ranks, top_k, false, token, last, transfer_.rank));
    }
    pending_ = team_.ballot(moves);
    crossing_ = team_.ballot(moves && !has_failed && source != transfer_.rank);
    if (team_.lane() != 0 || crossing_ == 0) return;
    Traffic& traffic = state().traffic;
    platform::atomic_count(fetches() ? traffic.dispatched : traffic.combined,
                           platform::count_lanes(crossing_));
  }

  EP_DEVICE void move(int lane) const {
    const auto bits = reinterpret_cast<uint64_t>(far_row_);
    const auto half = [&](int shift) {
      return uint64_t{uint32_t(team_.shuffle(int(bits >> shift), lane))} << shift;
    };
    char* const far = reinterpret_cast<char*>(half(0) | half(32));
    const int arrival = team_.shuffle(arrival_, lane);
    const uint64_t due = transfer_.link_ticks != 0 && crossing_ >> lane & 1 ? reserve_link() : 0;
    char* const near = row(transfer_.rows, arrival);
    if (!fetches()) {
      sum_into(far, arrival);
    } else if (far != nullptr) {
      platform::copy_row<0>(team_, far, &near, 1, {0, transfer_.row_bytes});
    } else {
      platform::fill_row(team_, near, transfer_.row_bytes, kNaNByte);
    }
    if (transfer_.link_ticks == 0) return;
    while (due != 0 && platform::ticks() < due) continue;
    team_.sync_warp();
  }

  // In the order of the slots, as `Stage` adds them.
  EP_DEVICE void sum_into(char* to, int arrival) const {
    constexpr int kUsualRows = 4;
    auto* const weights = reinterpret_cast<float*>(terms_ + transfer_.top_k);
    int count = 0;
    team_.sync_warp();  // the last list may still be in use
    each(0, transfer_.top_k, kLanes, [&](int first) {
      const int k = first + team_.lane();
      const int own = k < transfer_.top_k ? fields(arrival)[k] : -1;
      const LaneMask lanes = team_.ballot(own >= 0);
      if (const int place = count + count_before(team_, lanes); own >= 0) {
        terms_[place] = row(transfer_.rows, own);
        weights[place] = transfer_.weights != nullptr ? transfer_.weights[own] : 1.0f;
      }
      count += platform::count_lanes(lanes);
    });
    team_.sync_warp();
    platform::sum_rows<T, kUsualRows, false>(team_, to, terms_, weights, true, count,
                                             {0, transfer_.row_bytes});
  }

  // A modelled link takes one row after another. Gives the first lane the time when it is through.
  EP_DEVICE uint64_t reserve_link() const {
    if (team_.lane() != 0) return 0;
    platform::atomic_max(state().link_is_free_at, platform::ticks());
    return platform::atomic_take(state().link_is_free_at, uint64_t{transfer_.link_ticks}) +
           transfer_.link_ticks;
  }

  const Team& team_;
  const RowTransfer& transfer_;
  ReadyCounters counters_;
  char** const terms_;
  const int begin_;
  const int end_;
  const int batch_;
  int first_;  // of the batch that this warp has taken
  LaneMask pending_ = 0;
  LaneMask crossing_ = 0;
  // Of the lane's row.
  int arrival_ = 0;
  char* far_row_ = nullptr;
};

template <class T>
struct RowTransferKernel {
  using Params = RowTransfer;
  static constexpr bool kSyncsGrid = false;
  static constexpr int kWarpBytes = kMaxTopK * kMoverSlotBytes;
  static_assert(platform::kBlockWarps * kWarpBytes <= kBlockBytes);

  EP_DEVICE static void run(const Team& team, const Params& transfer) {
    char* const memory = team.block_memory() + team.warp_in_block() * kWarpBytes;
    for (RowMover<T> mover(team, transfer, memory, team.warps()); !mover.is_done();) mover.step();
  }
};

}  // namespace ep
