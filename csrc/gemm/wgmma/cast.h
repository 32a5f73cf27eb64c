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
  static constexpr int kThreadsToARow = kHalfColumns / 16;
  using Pieces = platform::Vector[2];

  EP_DEVICE PairedCast(const Problem& problem, SharedStorage& shared, const Tile& tile,
                       uint32_t turn, int thread)
      : problem_(problem), shared_(shared), tile_(tile), turn_(turn), thread_(thread) {}

  EP_DEVICE void measure(int row, const Pieces& pieces) const {
    uint32_t largest = 0;
    EP_UNROLL
    for (int i = 0; i < 8; ++i)
      largest = platform::larger_halves(largest, pieces[i / 4].words[i % 4] & 0x7fff7fff);
    EP_UNROLL
    for (int distance = 1; distance < kThreadsToARow; distance *= 2) {
      const int other = platform::warp_shuffle(largest, thread_ % 32 ^ distance);
      largest = platform::larger_halves(largest, other);
    }
    float halves[2];
    platform::unpack(T{}, largest, halves);
    largest = larger(platform::bits_of(halves[0]), platform::bits_of(halves[1]));
    const float scale = platform::PackedRow::scale_for<platform::Fp8>(largest);
    const uint32_t exponent = platform::bits_of(scale) >> 23;
    if (thread_ % kThreadsToARow != 0 || row >= tile_.rows) return;
    shared_.own_exponents[row] = uint8_t(exponent);
    platform::store_in_block(shared_.other_exponents[turn_ % 2][row], other_block(), exponent);
  }

  EP_DEVICE void exchange() const {
    platform::Barrier& full = shared_.exponents_full[turn_ % 2];
    platform::warp_barrier();
    if (thread_ % 32 == 0) full.release_to_block(other_block());
    full.acquire_from_cluster(turn_ / 2 % 2);
  }

  EP_DEVICE void store(int row, int column, const Pieces& pieces, bool has_both) const {
    const uint32_t exponent =
        larger(shared_.own_exponents[row], shared_.other_exponents[turn_ % 2][row]);
    const float inverse = platform::PackedRow::inverse(platform::float_of(exponent << 23));
    uint32_t pairs[8];
    EP_UNROLL
    for (int word = 0; word < 8; ++word) {
      float values[2];
      platform::unpack(T{}, pieces[word / 4].words[word % 4], values);
      pairs[word] = platform::pack_fp8(values[0] * inverse, values[1] * inverse);
    }
    const auto row_of = [&](const Operand& operand) {
      return operand.data + (tile_.first_row + row) * operand.row_stride;
    };
    const auto word = [&](int i) { return pairs[2 * i] | pairs[2 * i + 1] << 16; };
    char* const to = row_of(problem_.cast) + column;
    if (has_both) {
      platform::store_vector(to, {word(0), word(1), word(2), word(3)});
    } else {
      *reinterpret_cast<uint2*>(to) = {word(0), word(1)};
    }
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
