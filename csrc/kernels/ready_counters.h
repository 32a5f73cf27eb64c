// How a transfer and a GEMM of one rank tell each other which rows are ready. Each counter stands
// for a block of rows. All functions are for one warp.
#pragma once

#include "kernels/warp.h"

namespace ep {

// Whole block, in the kernel before the transfers.
EP_DEVICE void reset_transfers(const Team& team, State& state, int set) {
  if (team.block() != 0) return;
  auto* const words = reinterpret_cast<uint32_t*>(state.transfers + set * kMostTransfers);
  each_in_block(team, sizeof(state.transfers) / kCounterSets / 4,
                [&](int word) { words[word] = 0; });
}

class ReadyCounters {
 public:
  EP_DEVICE ReadyCounters(const Team& team, const RowTransfer& transfer)
      : team_(team),
        transfer_(transfer),
        rows_(!transfer.state
                  ? 0
                  : *(transfer.awaited_rows ? transfer.awaited_rows : transfer.row_count)) {
    while ((rows_ - 1) >> shift_ >= kReadyCounters) ++shift_;
  }

  EP_DEVICE int rows() const { return rows_; }

  // After the warp's stores to those rows.
  EP_DEVICE void signal(int first, int end) const {
    team_.sync_warp();
    each((first >> shift_) + team_.lane(), ((end - 1) >> shift_) + 1, kLanes,
         [&](int block) { platform::check_in(counter(block), rows_in(block, first, end)); });
  }

  // It needs no deadline, since only this rank's running warps signal, and they wait for no peer.
  EP_DEVICE void await(int end) {
    while (!are_ready(end)) platform::sleep_briefly();
  }

  // Whether all rows before `end` are. It does not wait.
  EP_DEVICE bool are_ready(int end) {
    const int needed = ((end - 1) >> shift_) + 1;
    for (int ready = kLanes; ready == kLanes && full_ < needed; full_ += ready) {
      const int block = full_ + team_.lane();
      const bool is_full = block <= (rows_ - 1) >> shift_ &&
                           platform::checked_in(counter(block)) ==
                               rows_in(block, 0, rows_) * transfer_.signals_per_row;
      const LaneMask missing = team_.ballot(!is_full);
      if (missing != 0) ready = platform::highest_lane(missing & -missing);
    }
    team_.sync_warp();
    return full_ >= needed;
  }

 private:
  EP_DEVICE uint32_t& counter(int block) const {
    return transfer_.state->transfers[transfer_.number].ready[block];
  }
  EP_DEVICE uint32_t rows_in(int block, int first, int end) const {
    const int start = block << shift_;
    return smaller(end - start, 1 << shift_) - larger(first - start, 0);
  }

  const Team& team_;
  const RowTransfer& transfer_;
  const int rows_;
  int shift_ = 4;  // of a block's size
  int full_ = 0;   // the first counter that has not been seen full
};

}  // namespace ep
