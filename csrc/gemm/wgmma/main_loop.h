// The warps that sum a tile of 16-bit rows. Each lane holds two of its columns.
//
// The weights are wgmma's A and the rows its B, since B may have any height: an expert's rows are
// padded to 16, not to 64. And only A may come from registers, as dequantised weights do.
#pragma once

#include "gemm/wgmma/consumer.h"
#include "gemm/wgmma/dequantize.h"

namespace ep::wgmma {

template <Form kForm, class T>
class MainLoop : Consumer<kForm> {
 public:
  using Consumer<kForm>::Consumer;

  EP_DEVICE void run() {
    for (Tile tile; this->next_tile(tile);) {
      const bool by_plane = kRowLines<kForm> > 1 && buffers_.by_plane;
      multiply_within<kUnit, kMostTileRows>(
          tile, by_plane ? larger(tile.rows, kMostWholeStepRows + 1) : tile.rows);
    }
  }

 private:
  using Base = Consumer<kForm>;
  using Base::await_stage, Base::buffers_, Base::kSlices, Base::lane_, Base::params_, Base::release,
      Base::scales_state_, Base::state_, Base::warp_;
  using Lines = platform::Lines;
  static constexpr int kUnit = kRowUnit<kForm>;
  using Weights =
      platform::SharedMatrix<kForm == Form::kTransposed || kForm == Form::kWeightGradient
                                 ? Lines::kAcross
                                 : Lines::kAlong>;
  using Rows =
      platform::SharedMatrix<kForm == Form::kWeightGradient ? Lines::kAcross : Lines::kAlong>;
  using Fragments = platform::Fragment[kSlices];

  // Of a step's weights, by the lane's column.
  using Pieces = platform::Vector[kLineBytes / 16][2];

  // The height is part of the instruction, so each has its own loop. It also says whether a stage
  // is a plane or a step.
  template <int kLowest, int kHighest>
  EP_DEVICE void multiply_within(const Tile& tile, int height) {
    constexpr int kMiddle = (kLowest + kHighest) / 2 / kUnit * kUnit;
    if constexpr (kLowest == kHighest) {
      multiply<kLowest / 2>(tile);
    } else if (height <= kMiddle) {
      multiply_within<kLowest, kMiddle>(tile, height);
    } else {
      multiply_within<kMiddle + kUnit, kHighest>(tile, height);
    }
  }

  template <int kSums>
  EP_DEVICE void multiply(const Tile& tile) {
    const bool has_bias = params_.problem.bias.data != nullptr;
    const uint32_t biases = has_bias ? this->load_biases(tile, own_column(), 8) : 0;
    float sums[kSums];
    if constexpr (!is_quantized(kForm)) {
      sum_in_place(sums, tile.steps);
    } else if constexpr (kForm == Form::kFp8Weights) {
      sum_fp8(sums, tile.steps);
    } else if constexpr (kForm == Form::kMxfp4Weights) {
      sum_mxfp4(sums, tile);
    } else if (params_.problem.group == 32) {
      sum_int4<32>(sums, tile.steps);
    } else if (params_.problem.group == 64) {
      sum_int4<64>(sums, tile.steps);
    } else {
      sum_int4<128>(sums, tile.steps);
    }
    if (has_bias) {
      float bias[2];
      platform::unpack(T{}, biases, bias);
      EP_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += bias[i / 2 % 2];
      platform::pin(sums);
    }
    this->await_epilogue();
    store_sums(sums);
    this->hand_over(tile);
  }

  // The next step is under way before this one is awaited, so the tensor cores never pause.
  template <int kSums>
  EP_DEVICE void sum_in_place(float (&sums)[kSums], int steps) {
    multiply_line(sums, false);
    EP_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int running = state_.stage;
      state_.advance(buffers_.stages);
      await_stage();
      multiply_line(sums, true);
      platform::await_products<1>();
      release(running);
    }
    platform::await_products<0>();
    platform::pin(sums);
    release(state_.stage);
    state_.advance(buffers_.stages);
  }

  template <int kSums>
  EP_DEVICE void multiply_line(float (&sums)[kSums], bool adds) const {
    const uint32_t weights = buffers_.weights(state_.stage, this->warpgroup());
    const uint32_t rows = buffers_.rows(state_.stage, 0);
    platform::begin_products();
    EP_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      platform::start_product<T>(sums, Weights(weights).slice(slice), Rows(rows).slice(slice),
                                 adds || slice > 0);
    }
    platform::commit_products();
  }

  // A plane's weights are dequantised while the last one's are multiplied. `read_scales(step)`
  // gives the function that makes a pair of a column's weights, by its number in the step.
  template <int kSums, class ReadScales>
  EP_DEVICE void sum_dequantized(float (&sums)[kSums], int steps, ReadScales read_scales) {
    constexpr bool kByPlane = 2 * kSums > kMostWholeStepRows;
    constexpr int kPlanes = kRowLines<kForm>, kPlanePieces = kLineBytes / 16 / kPlanes;
    constexpr int kAtOnce = kByPlane ? 1 : kPlanes;  // low tiles have registers to spare
    EP_UNROLL
    for (float& sum : sums) sum = 0;
    EP_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if (step > 0) await_stage();
      const auto pair_of = read_scales(step);
      Pieces pieces;
      Fragments weights[kPlanes];
      EP_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane % kAtOnce == 0) load_pieces(pieces, plane * kPlanePieces, kAtOnce * kPlanePieces);
        EP_UNROLL
        for (int i = 0; i < 4 * kSlices; ++i)
          weights[plane][i / 4].pairs[i % 4] = pair_of(pieces, i % 2, 2 * kSlices * plane + i / 2);
        const int running = state_.stage;
        if (kByPlane && plane > 0) {
          state_.advance(buffers_.stages);
          await_stage();
        }
        multiply_plane(sums, weights[plane], buffers_.rows(state_.stage, kByPlane ? 0 : plane));
        if (kByPlane && plane > 0) {
          platform::await_products<1>();
          release(running);
        }
      }
      const int running = state_.stage;
      state_.advance(buffers_.stages);
      weights_state_.advance(buffers_.weight_stages);
      // Were products from registers left running here, the compiler would run them all singly.
      platform::await_products<0>();
      platform::pin(sums);
      release(running);
    }
  }

  EP_DEVICE void load_pieces(Pieces& pieces, int first, int count) const {
    const uint32_t own = buffers_.weights(weights_state_.stage, 0) + own_column() * kLineBytes;
    EP_UNROLL
    for (int i = 2 * first; i < 2 * (first + count); ++i) {
      pieces[i / 2][i % 2] = platform::load_shared_vector(own + i % 2 * 8 * kLineBytes +
                                                          platform::swizzled(lane_ / 4, i / 2));
    }
  }

  template <int kSums>
  EP_DEVICE static void scale(float (&sums)[kSums], float2 by_column) {
    EP_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] *= i / 2 % 2 ? by_column.y : by_column.x;
  }

  template <int kSums>
  EP_DEVICE void multiply_plane(float (&sums)[kSums], Fragments& weights, uint32_t rows) const {
    platform::pin(weights);
    platform::begin_products();
    EP_UNROLL
    for (int slice = 0; slice < kSlices; ++slice)
      platform::start_product<T>(sums, weights[slice], Rows(rows).slice(slice), true);
    platform::commit_products();
  }

  // The sums are kept in units of the step's mantissas, so no weight is rounded.
  template <int kSums>
  EP_DEVICE void sum_fp8(float (&sums)[kSums], int steps) {
    using Scale = Fp8Scale<T>;
    const uint32_t own_bytes = 0x9180 + 0x2222 * (lane_ % 4);
    float2 units{1, 1};
    sum_dequantized(sums, steps, [&](int) {
      const float2 own =
          platform::shared_at<float2>(buffers_.scales(weights_state_.stage) + 8 * warp_);
      const float2 last = units;
      units = {Scale::mantissa_of(own.x), Scale::mantissa_of(own.y)};
      scale(sums, {last.x * platform::fast_reciprocal(units.x),
                   last.y * platform::fast_reciprocal(units.y)});
      const Scale scales[] = {Scale(own.x), Scale(own.y)};
      return [=](const Pieces& pieces, int column, int number) {
        const uint32_t* const words = pieces[number / 2][column].words + number % 2 * 2;
        return scales[column].dequantize(platform::pick_bytes(words[0], words[1], own_bytes));
      };
    });
    scale(sums, {units.x * Scale::kFactor, units.y * Scale::kFactor});
  }

  template <int kGroup, int kSums>
  EP_DEVICE void sum_int4(float (&sums)[kSums], int steps) {
    constexpr int kWords = scale_words_a_step(kGroup);
    uint32_t scales = 0;
    sum_dequantized(sums, steps, [&](int step) {
      scales += 4 * kWords;
      if (step * kWords % kScaleWords == 0) {
        scales = buffers_.scales(scales_state_.stage) + own_column() * 4 * kScaleWords;
        scales_state_.advance(buffers_.weight_stages);
      }
      struct alignas(4 * kWords) Words {
        uint32_t of[kWords];
      };
      const Words words[] = {platform::shared_at<Words>(scales),
                             platform::shared_at<Words>(scales + 8 * 4 * kScaleWords)};
      return for_nibbles(lane_ % 4 * 0x1111, [=](int column, int piece) {
        const int group = piece * 32 / kGroup;
        return Int4Scale<T>(platform::half_twice(words[column].of[group / 2], group % 2));
      });
    });
    scale(sums, {Int4Scale<T>::kFactor, Int4Scale<T>::kFactor});
  }

  template <int kSums>
  EP_DEVICE void sum_mxfp4(float (&sums)[kSums], const Tile& tile) {
    const char* const own =
        mxfp4_scales(params_.problem, tile, params_.column_of(tile, own_column()));
    const uint32_t four_bytes = 0x3210 + 0x1111 * uint32_t(uintptr_t(own) % 4);  // of either column
    sum_dequantized(sums, tile.steps, [&](int) {
      uint32_t words[2][2];
      EP_UNROLL
      for (int column = 0; column < 2; ++column) {
        const platform::Vector around = platform::load_shared_vector(
            buffers_.scales(weights_state_.stage) + (own_column() + 8 * column) * 4 * kScaleWords);
        EP_UNROLL
        for (int i = 0; i < 2; ++i)
          words[column][i] = platform::pick_bytes(around.words[i], around.words[i + 1], four_bytes);
      }
      return for_nibbles(0x4440 + lane_ % 4, [=](int column, int piece) {
        return Mxfp4Scale<T>(platform::pick_bytes(words[column][piece / 4], 0, 0x4440 + piece % 4));
      });
    });
    scale(sums, {Mxfp4Scale<T>::kFactor, Mxfp4Scale<T>::kFactor});
  }

  // A piece of 16 bytes holds 32 terms, and the lane's pairs are one byte in each of its words.
  template <class ScaleOf>
  EP_DEVICE static auto for_nibbles(uint32_t own_byte, ScaleOf scale_of) {
    return [=](const Pieces& pieces, int column, int number) {
      const uint32_t word = pieces[number / 4][column].words[number % 4];
      return scale_of(column, number / 4).dequantize(platform::pick_bytes(word, 0, own_byte));
    };
  }

  // Row by row, as the epilogue needs it.
  template <int kSums>
  EP_DEVICE void store_sums(const float (&sums)[kSums]) const {
    const int row = lane_ / 16 * 8 + lane_ % 8;
    const uint32_t to =
        buffers_.sums + row * kSumsRowBytes + platform::swizzled(row, 2 * warp_ + lane_ / 8 % 2);
    EP_UNROLL
    for (int first = 0; first < kSums; first += 8) {
      platform::store_transposed(to + 2 * first * kSumsRowBytes,
                                 Base::template rounded<T>(sums + first));
    }
  }

  EP_DEVICE int own_column() const { return 16 * warp_ + lane_ / 4; }  // the other is 8 further

  PipelineState weights_state_;
};

}  // namespace ep::wgmma
