// Moves the rows of a `RowTransfer`, within a GEMM or as a kernel of its own.
//
// It waits for no peer: the dispatch's handshake has made the sources' rows readable, and their
// scratch writable, until the combine's. Which warp moves a row has no effect on any result.
#pragma once

#include "kernels/link_model.h"
#include "kernels/ready_counters.h"
#include "kernels/results.h"

namespace ep {

EP_ANYWHERE constexpr int mover_list_bytes(int top_k) { return round_up(12 * top_k + 20, 8); }

// What is known of one arrival, in `mover_list_bytes` of a warp's own memory.
struct MoverList {
  char* memory;
  int top_k;

  // Where it comes from or goes to.
  EP_DEVICE char*& far() const { return *reinterpret_cast<char**>(memory); }
  // Its rows here, in the order of its slots. A dispatch may add the one in rank layout.
  EP_DEVICE char** rows() const { return &far() + 1; }
  EP_DEVICE int& count() const { return *reinterpret_cast<int*>(rows() + top_k + 1); }
  EP_DEVICE float* weights() const { return reinterpret_cast<float*>(&count() + 1); }
};

struct RowCopy {
  const char* source = nullptr;
  char* const* destinations = nullptr;
  int count = 0;
  float weight = 1;
};

// How a warp moves rows when it has few registers. Sums have the bits that `Stage` gives them.
template <class T>
struct OneAtATime {
  static constexpr int kRows = 1;

  template <bool kWeighted>
  EP_DEVICE static void copy(const Team& team, const RowCopy (&copies)[kRows], int bytes) {
    static_assert(!kWeighted);
    const RowCopy& only = copies[0];
    platform::copy_row<0>(team, only.source, only.destinations, only.count, {0, bytes});
  }

  EP_DEVICE static void sum(const Team& team, const MoverList& list, int bytes) {
    constexpr int kUsualRows = 4;
    platform::sum_rows<T, kUsualRows, false>(team, list.far(), list.rows(), list.weights(), true,
                                             list.count(), {0, bytes});
  }
};

// One of `warps` warps.
template <class T, class Moves = OneAtATime<T>>
class RowMover {
 public:
  EP_DEVICE RowMover(const Team& team, const RowTransfer& transfer, char* memory, int bytes)
      : team_(team), transfer_(transfer), memory_(memory), bytes_(bytes) {}

  EP_DEVICE void run(int warps) const {
    run(warps, [](auto) { return true; });
  }

  // Before each batch it asks `goes_on(has_ready_rows)`, with a function that does not wait.
  template <class GoesOn>
  EP_DEVICE void run(int warps, GoesOn goes_on) const {
    ReadyCounters counters(team_, transfer_);
    const auto [begin, rows, size] = batches(warps);
    const bool has_counters = transfer_.signals_per_row != 0;
    while (rows > 0 && goes_on([&] { return has_ready_rows(counters, rows, size); })) {
      const int64_t taken = int64_t{take_batch()} * size;
      if (taken >= rows) return;
      const int first = begin + int(taken), end = first + smaller(size, rows - int(taken));
      if (has_counters && sums()) counters.await(smaller(end, counters.rows()));
      move(first, end);
      if (has_counters && !sums()) counters.signal(first, end);
    }
  }

  // Whether a combine's next batch could go at once.
  EP_DEVICE bool has_ready_rows(int warps) const {
    ReadyCounters counters(team_, transfer_);
    const Batches all = batches(warps);
    return has_ready_rows(counters, all.rows, all.size);
  }

 private:
  struct Batches {
    int begin;
    int rows;
    int size;
  };

  // What a lane has found for its row.
  struct Found {
    int rows = 0;  // in its list, or 0 if another row moves the arrival
    bool crosses = false;
  };

  EP_DEVICE bool sums() const { return transfer_.direction == Direction::kCombine; }
  EP_DEVICE State& state() const { return *transfer_.state; }
  EP_DEVICE char* row(char* first, int64_t index) const {
    return first + index * transfer_.row_bytes;
  }
  EP_DEVICE MoverList list_of(int lane) const {
    return {memory_ + lane * mover_list_bytes(transfer_.top_k), transfer_.top_k};
  }
  EP_DEVICE static int take_lowest(LaneMask& lanes) {
    const LaneMask lowest = lanes & -lanes;
    lanes ^= lowest;
    return platform::highest_lane(lowest);
  }

  // Rows are looked up in batches. Large ones would hold up the first tiles, and end unevenly.
  EP_DEVICE Batches batches(int warps) const {
    const auto bound = [&](int chunk) {
      return int(int64_t{*transfer_.row_count} * chunk / transfer_.chunks);
    };
    const int begin = bound(transfer_.chunk), rows = bound(transfer_.chunk + 1) - begin;
    const int wanted = sums() && transfer_.row_bytes <= 4096 ? 32 : 16;
    const int most = smaller(bytes_ / mover_list_bytes(transfer_.top_k), smaller(kLanes, wanted));
    return {begin, rows, smaller(larger(rows / (16 * warps), smaller(rows / warps + 1, 4)), most)};
  }

  EP_DEVICE uint32_t& taken() const {
    return state().transfers[transfer_.number].taken[transfer_.chunk];
  }
  EP_DEVICE int take_batch() const {
    return team_.shuffle(team_.lane() == 0 ? int(platform::atomic_increment(taken())) : 0, 0);
  }

  EP_DEVICE bool has_ready_rows(ReadyCounters& counters, int rows, int size) const {
    const int64_t first = int64_t{team_.shuffle(int(platform::checked_in(taken())), 0)} * size;
    return first < rows && counters.are_ready(smaller(int(first) + size, counters.rows()));
  }

  EP_DEVICE void move(int first, int end) const {
    // After a failure the peers' addresses mean nothing.
    const bool has_failed =
        transfer_.direction != Direction::kExpand && state().status != Status::kOk;
    team_.sync_warp();  // the last lists may still be in use
    const Found found =
        team_.lane() < end - first ? look_up(first + team_.lane(), has_failed) : Found{};
    team_.sync_warp();
    const LaneMask crossing = team_.ballot(found.crosses);
    if (team_.lane() == 0 && crossing != 0) {
      Traffic& traffic = state().traffic;
      platform::atomic_count(sums() ? traffic.combined : traffic.dispatched,
                             platform::count_lanes(crossing));
    }
    const uint64_t due = transfer_.link_ticks != 0 && team_.lane() == 0 && crossing != 0
                             ? reserve_link(state(), uint64_t{transfer_.link_ticks} *
                                                         platform::count_lanes(crossing))
                             : 0;
    const LaneMask all = team_.ballot(found.rows != 0);
    if (has_failed) {
      if (!sums()) fill_with_nan(all);
    } else if (!sums()) {
      copy<false>(all);
    } else if (transfer_.packs_sums) {
      pack_sums(all);
    } else {
      LaneMask others = all;
      if constexpr (Moves::kRows > 1) {
        others = team_.ballot(found.rows > 1);
        copy<true>(all ^ others);
      }
      while (others != 0) Moves::sum(team_, list_of(take_lowest(others)), transfer_.row_bytes);
    }
    await_link(due);
  }

  // With weights, each is the sum of a lone row.
  template <bool kWeighted>
  EP_DEVICE void copy(LaneMask lanes) const {
    while (lanes != 0) {
      RowCopy copies[Moves::kRows];
      EP_UNROLL
      for (RowCopy& copy : copies) {
        if (lanes == 0) break;
        const MoverList list = list_of(take_lowest(lanes));
        copy = kWeighted ? RowCopy{list.rows()[0], &list.far(), 1, list.weights()[0]}
                         : RowCopy{list.far(), list.rows(), list.count()};
      }
      Moves::template copy<kWeighted>(team_, copies, transfer_.row_bytes);
    }
  }

  EP_DEVICE void pack_sums(LaneMask lanes) const {
    const platform::PackedRow form{transfer_.row_bytes / int(sizeof(T))};
    while (lanes != 0) {
      const MoverList list = list_of(take_lowest(lanes));
      platform::sum_packed_rows<T, false, true>(team_, list.far(), nullptr, list.rows(),
                                                list.weights(), list.count(), form,
                                                {0, transfer_.row_bytes});
    }
  }

  EP_DEVICE void fill_with_nan(LaneMask lanes) const {
    while (lanes != 0) {
      const MoverList list = list_of(take_lowest(lanes));
      each(0, list.count(), 1, [&](int i) {
        platform::fill_row(team_, list.rows()[i], transfer_.row_bytes, kNaNByte);
      });
    }
  }

  EP_DEVICE Found look_up(int own, bool has_failed) const {
    constexpr int kAtOnce = 8;  // loads in flight
    const int top_k = transfer_.top_k, arrival = transfer_.index[own];
    const int32_t* const fields = transfer_.arrivals + int64_t{arrival} * arrival_fields(top_k);
    const int token = fields[top_k], source = fields[top_k + 1];
    const MoverList list = list_of(team_.lane());
    int count = 0, last_slot = 0;
    bool moves = true;
    each(0, top_k, kAtOnce, [&](int first) {
      int rows[kAtOnce];
      float weights[kAtOnce];
      EP_UNROLL
      for (int i = 0; i < kAtOnce; ++i) rows[i] = first + i < top_k ? fields[first + i] : -1;
      EP_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        weights[i] = rows[i] >= 0 && transfer_.weights != nullptr ? transfer_.weights[rows[i]] : 1;
      EP_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (rows[i] < 0) continue;
        moves &= sums() ? rows[i] <= own : rows[i] >= own;
        list.weights()[count] = weights[i];
        list.rows()[count++] = row(transfer_.rows, rows[i]);
        last_slot = first + i;
      }
    });
    if (!moves) return {};
    const bool is_local = transfer_.direction == Direction::kExpand;
    if (transfer_.received != nullptr)
      (is_local ? list.far() : list.rows()[count++]) = row(transfer_.received, arrival);
    list.count() = count;
    if (is_local || has_failed) return {count};
    const Peer& peer = state().peers[source];
    const int64_t landing = transfer_.landing.row(token, last_slot, transfer_.rank);
    list.far() = sums() ? row(peer.rows, landing) : row(peer.staging, token);
    return {count, source != transfer_.rank};
  }

  const Team& team_;
  const RowTransfer& transfer_;
  char* const memory_;
  const int bytes_;
};

template <class T>
struct RowTransferKernel {
  using Params = RowTransfer;
  static constexpr bool kSyncsGrid = false;
  static constexpr int kWarpBytes = kBlockBytes / platform::kBlockWarps;
  static_assert(kWarpBytes >= mover_list_bytes(kMaxTopK) && kWarpBytes % 8 == 0);

  EP_DEVICE static void run(const Team& team, const Params& transfer) {
    char* const memory = team.block_memory() + team.warp_in_block() * kWarpBytes;
    RowMover<T>(team, transfer, memory, kWarpBytes).run(team.warps());
  }
};

}  // namespace ep
