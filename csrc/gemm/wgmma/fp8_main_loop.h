// The warps that sum a tile of FP8 rows. A step is one block of scales, and its products are added
// up apart. That also keeps the sums in true f32, which the FP8 instruction does not.
//
// Here the rows are wgmma's A, so a lane holds only two of them and needs few scales. The two
// warpgroups take 64 rows by turns, and one scales its products while the other multiplies.
#pragma once

#include "gemm/wgmma/consumer.h"

namespace ep::wgmma {

template <Form kForm, class T>
class Fp8MainLoop : Consumer<kForm> {
 public:
  using Consumer<kForm>::Consumer;

  EP_DEVICE void run() {
    constexpr bool kMayGoByHalf = !sums_over_rows(kForm);
    const bool by_half = kMayGoByHalf && params_.half_step % kHalfColumns == 0;
    for (Tile tile; this->next_tile(tile);) {
      const int passes = (ceil_div(tile.rows, kPassRows) + 1 - warpgroup()) / 2;
      if (passes == 0) {
        multiply<0, false>(tile);
      } else if (by_half) {
        passes == 1 ? multiply<1, kMayGoByHalf>(tile) : multiply<2, kMayGoByHalf>(tile);
      } else {
        passes == 1 ? multiply<1, false>(tile) : multiply<2, false>(tile);
      }
    }
  }

 private:
  using Base = Consumer<kForm>;
  using Base::buffers_, Base::lane_, Base::params_, Base::scales_state_, Base::state_, Base::warp_,
      Base::warpgroup;
  using Matrix = platform::SharedMatrix<platform::Lines::kAlong>;
  static constexpr int kPassRows = row_unit(kForm);
  static constexpr int kSums = kTileColumns / 2;
  using Sums = float[kSums];

  // Of a step.
  struct Operands {
    Matrix rows;
    Matrix weights;
    uint32_t scales;
  };
  struct Factors {
    float of_rows[2];
    float of_halves[2];
  };

  // With `kByHalf`, each half of the tile's columns has one scale.
  template <int kPasses, bool kByHalf>
  EP_DEVICE void multiply(const Tile& tile) {
    Sums sums[larger(kPasses, 1)] = {};
    Operands operands = operands_of(0);
    bool is_full = true;
    EP_NO_UNROLL
    for (int step = 0; step < tile.steps; ++step) {
      if (!is_full) this->await_stage();
      const Operands own = operands;
      const int stage = state_.stage;
      // A warp has few instructions to spare between its products, so the rest runs beside them.
      const auto look_ahead = [&] {
        state_.advance(buffers_.stages);
        if (sums_over_rows(kForm) || (step + 1) % kScaleWords == 0 || step + 1 == tile.steps)
          scales_state_.advance(buffers_.stages);
        operands = operands_of(step + 1);
        for (Matrix* each : {&operands.rows, &operands.weights})
          each->start = platform::opaque(each->start);  // or it would be made later
        is_full = !platform::warp_any(!this->shared_.full[state_.stage].has_ended(state_.parity));
      };
      EP_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        Sums parts;
        start_pass(parts, own, pass);
        Factors factors = load_factors<kByHalf>(own.scales, pass);
        if (pass == kPasses - 1) look_ahead();
        platform::await_products<0>();
        platform::pin(parts);
        if (kByHalf && pass == kPasses - 1) this->release(stage);
        add_scaled<kByHalf>(sums[pass], parts, factors, own.scales);
      }
      if (kPasses == 0) look_ahead();
      if (!kByHalf) this->release(stage);
    }
    if (!sums_over_rows(kForm) && params_.problem.bias.data != nullptr)
      add_biases<kPasses>(sums, tile);
    this->await_epilogue();
    EP_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) store_sums(sums[pass], first_row(pass));
    this->hand_over(tile);
  }

  EP_DEVICE Operands operands_of(int step) const {
    return {Matrix(buffers_.rows(state_.stage, 0) + first_row(0) * kLineBytes),
            Matrix(buffers_.weights(state_.stage, 0)),
            buffers_.scales(scales_state_.stage) +
                (sums_over_rows(kForm) ? 0 : step % kScaleWords * 4)};
  }

  EP_DEVICE static void start_pass(Sums& parts, const Operands& operands, int pass) {
    const Matrix rows = operands.rows + 2 * pass * kPassRows * kLineBytes;
    platform::begin_products();
    EP_UNROLL
    for (int i = 0; i < Base::kSlices; ++i)
      platform::start_product<platform::Fp8>(parts, rows.slice(i), operands.weights.slice(i),
                                             i > 0);
    platform::commit_products();
  }

  template <bool kByHalf>
  EP_DEVICE Factors load_factors(uint32_t scales, int pass) const {
    const auto scale = [&](int number) {
      return platform::shared_at<float>(scales + number * kScaleStride<kForm>);
    };
    const int row = kColumnScales<kForm> + first_row(pass) + 16 * (warp_ % 4) + lane_ / 4;
    return {{scale(row), scale(row + 8)}, {kByHalf ? scale(0) : 1, kByHalf ? scale(8) : 1}};
  }

  template <bool kByHalf>
  EP_DEVICE void add_scaled(Sums& sums, const Sums& parts, Factors factors, uint32_t scales) const {
    EP_UNROLL
    for (int i = 0; i < kSums; ++i) {
      float factor = factors.of_rows[i / 2 % 2] * factors.of_halves[i / (kSums / 2)];
      if constexpr (sums_over_rows(kForm)) {
        const float2 pair = platform::shared_at<float2>(scales + i / 4 * 32 + 8 * (lane_ % 4));
        factor *= i % 2 ? pair.y : pair.x;
      } else if constexpr (!kByHalf) {
        factor *= platform::shared_at<float>(scales + i / 4 * kScaleStride<kForm>);
      }
      sums[i] = fmaf(parts[i], factor, sums[i]);
    }
    platform::pin(sums);
  }

  template <int kPasses>
  EP_DEVICE void add_biases(Sums* sums, const Tile& tile) const {
    EP_UNROLL
    for (int first = 0; first < kSums; first += 4) {
      float bias[2];
      platform::unpack(T{}, this->load_biases(tile, 2 * first + 2 * (lane_ % 4), 1), bias);
      EP_UNROLL
      for (int i = 0; i < 4 * kPasses; ++i) sums[i / 4][first + i % 4] += bias[i % 2];
    }
  }

  EP_DEVICE void store_sums(const Sums& sums, int first_row) const {
    const int row = first_row + 16 * (warp_ % 4) + platform::opaque(lane_) % 16;
    EP_UNROLL
    for (int first = 0; first < kSums; first += 8) {
      platform::store_matrices(
          buffers_.sums + row * kSumsRowBytes + platform::swizzled(row, first / 4 + lane_ / 16),
          Base::template rounded<T>(sums + first));
    }
  }

  EP_DEVICE int first_row(int pass) const { return (2 * pass + warpgroup()) * kPassRows; }
};

}  // namespace ep::wgmma
