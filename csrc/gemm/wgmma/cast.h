// Casts a gated activation's result to FP8. A tile has only 64 of the 128 columns that share a
// scale, and the cluster's other block has the rest, so the two swap what they find for each row.
#pragma once

#include "gemm/wgmma/block.h"
#include "platform/device.h"

namespace ep::wgmma {

// For one tile. All of the epilogue's threads measure and exchange, in both blocks.
template <class T>
class PairedCast {
 public:
  static constexpr int kThreadsToARow = kHalfColumns / 8;

  EP_DEVICE PairedCast(const Problem& problem, SharedStorage& shared, const Tile& tile,
                       uint32_t turn, int thread)
      : problem_(problem), shared_(shared), tile_(tile), turn_(turn), thread_(thread) {}

  EP_DEVICE void measure(int row, const platform::Vector& piece) const {
    uint32_t largest = 0;
    EP_UNROLL
    for (const uint32_t word : piece.words) {
      float values[2];
      platform::unpack(T{}, word, values);
      for (const float value : values) largest = larger(largest, platform::magnitude_bits(value));
    }
    const float of_row =
        platform::largest_of_lanes(platform::Team{}, platform::float_of(largest), kThreadsToARow);
    if (thread_ % kThreadsToARow != 0 || row >= tile_.rows) return;
    const uint32_t exponent =
        platform::bits_of(platform::PackedRow::scaling().scale<platform::Fp8>(of_row)) >> 23;
    shared_.own_exponents[row] = uint8_t(exponent);
    platform::store_in_block(shared_.other_exponents[turn_ % 2][row], other_block(), exponent);
  }

  EP_DEVICE void exchange() const {
    platform::Barrier& full = shared_.exponents_full[turn_ % 2];
    platform::warp_barrier();
    if (thread_ % 32 == 0) full.release_to_block(other_block());
    full.acquire_from_cluster(turn_ / 2 % 2);
  }

  EP_DEVICE void store(int row, int column, const platform::Vector& piece) const {
    const uint32_t exponent =
        larger(shared_.own_exponents[row], shared_.other_exponents[turn_ % 2][row]);
    const float inverse = platform::float_of((254 - exponent) << 23);
    uint32_t pairs[4];
    EP_UNROLL
    for (int word = 0; word < 4; ++word) {
      float values[2];
      platform::unpack(T{}, piece.words[word], values);
      pairs[word] = platform::pack_fp8(values[0] * inverse, values[1] * inverse);
    }
    const auto row_of = [&](const Operand& operand) {
      return operand.data + (tile_.first_row + row) * operand.row_stride;
    };
    *reinterpret_cast<uint2*>(row_of(problem_.cast) + column) = {pairs[0] | pairs[1] << 16,
                                                                 pairs[2] | pairs[3] << 16};
    if (column % kFp8Block == 0)
      reinterpret_cast<uint32_t*>(row_of(problem_.cast_scales))[column / kFp8Block] = exponent
                                                                                      << 23;
  }

 private:
  EP_DEVICE static int other_block() { return platform::place_in_cluster() ^ 1; }

  const Problem& problem_;
  SharedStorage& shared_;
  const Tile& tile_;
  const uint32_t turn_;
  const int thread_;
};

}  // namespace ep::wgmma
