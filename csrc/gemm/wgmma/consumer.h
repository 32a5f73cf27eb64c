// What the two main loops share: taking stages from the producer, and leaving sums for the
// epilogue.
#pragma once

#include "gemm/wgmma/block.h"

namespace ep::wgmma {

template <Form kForm>
class Consumer {
 public:
  EP_DEVICE Consumer(const Params& params, SharedStorage& shared, int warp, int lane)
      : params_(params),
        shared_(shared),
        buffers_(params, shared, lane),
        warp_(warp),
        lane_(lane) {}

 protected:
  static constexpr int kSlices = 4;  // instructions to a line

  // Its first stage is then full. Gives false when the work is done.
  EP_DEVICE bool next_tile(Tile& tile) {
    await_stage();
    tile = shared_.starting[state_.stage];
    // Shows the compiler that the lanes branch alike, so that it makes descriptors once a warp.
    tile.rows = platform::warp_max(tile.rows);
    tile.steps = platform::warp_max(tile.steps);
    if (tile.rows != 0) return true;
    await_epilogue();
    hand_over(tile);
    return false;
  }

  EP_DEVICE int warpgroup() const { return warp_ / 4; }

  EP_DEVICE void await_stage() const { shared_.full[state_.stage].await(state_.parity); }
  EP_DEVICE void release(int stage) const {
    platform::warp_barrier();
    shared_.empty[stage].arrive_in_block(lane_, lane_ < params_.traits.cluster);
  }

  EP_DEVICE void await_epilogue() { shared_.epilogue_empty.await(tiles_parity_ ^= 1); }
  EP_DEVICE void hand_over(const Tile& tile) const {
    platform::warp_barrier();
    if (platform::is_elected()) {
      if (warp_ == 0) shared_.finished = tile;
      shared_.epilogue_full.arrive();
    }
    platform::warp_barrier();
  }

  // Of two of the tile's columns.
  EP_DEVICE uint32_t load_biases(const Tile& tile, int own, int apart) const {
    const Problem& problem = params_.problem;
    const auto* const biases = reinterpret_cast<const uint16_t*>(
        problem.bias.data + tile.expert * problem.bias.row_stride);
    const int column = params_.column_of(tile, own), last = problem.outputs - 1;
    return biases[smaller(column, last)] | uint32_t{biases[smaller(column + apart, last)]} << 16;
  }

  // Eight sums, as the four matrices of a store.
  template <class T>
  EP_DEVICE static platform::Vector rounded(const float* sums) {
    platform::Vector matrices;
    EP_UNROLL
    for (int m = 0; m < 4; ++m) {
      const float pair[] = {sums[2 * m], sums[2 * m + 1]};
      matrices.words[m] = platform::pack(T{}, pair);
    }
    return matrices;
  }

  const Params& params_;
  SharedStorage& shared_;
  const Buffers<kForm> buffers_;
  const int warp_;
  const int lane_;
  PipelineState state_;
  PipelineState scales_state_;

 private:
  uint32_t tiles_parity_ = 0;
};

}  // namespace ep::wgmma
