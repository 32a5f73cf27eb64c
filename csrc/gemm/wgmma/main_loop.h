// The warps that sum a tile. Each lane holds two of its columns.
#pragma once

#include "gemm/wgmma/block.h"
#include "gemm/wgmma/dequantize.h"

namespace ep::wgmma {

template <Form kForm, class T>
class MainLoop {
 public:
  EP_DEVICE MainLoop(const Params& params, SharedStorage& shared, int warp, int lane)
      : params_(params),
        shared_(shared),
        buffers_(params, shared, lane),
        warp_(warp),
        lane_(lane) {}

  EP_DEVICE void run() {
    for (;;) {
      await_stage();
      Tile tile = shared_.starting[state_.stage];
      // Shows the compiler that the lanes branch alike, so that it makes descriptors once a warp.
      tile.rows = platform::warp_max(tile.rows);
      tile.steps = platform::warp_max(tile.steps);
      if (tile.rows == 0) {
        await_epilogue();
        hand_over(tile);
        return;
      }
      multiply_within<kUnit, most_tile_rows(kForm)>(tile);
    }
  }

 private:
  using Lines = platform::Lines;
  static constexpr int kUnit = kRowUnit<kForm>;
  static constexpr int kSlices = 4;  // instructions to a line
  using Weights =
      platform::SharedMatrix<kForm == Form::kTransposed || kForm == Form::kWeightGradient
                                 ? Lines::kAcross
                                 : Lines::kAlong>;
  using Rows =
      platform::SharedMatrix<kForm == Form::kWeightGradient ? Lines::kAcross : Lines::kAlong>;
  using Fragments = platform::Fragment[kSlices];

  // The height is part of the instruction, so each has its own loop.
  template <int kLowest, int kHighest>
  EP_DEVICE void multiply_within(const Tile& tile) {
    constexpr int kMiddle = (kLowest + kHighest) / 2 / kUnit * kUnit;
    if constexpr (kLowest == kHighest) {
      multiply<kLowest / 2>(tile);
    } else if (tile.rows <= kMiddle) {
      multiply_within<kLowest, kMiddle>(tile);
    } else {
      multiply_within<kMiddle + kUnit, kHighest>(tile);
    }
  }

  template <int kSums>
  EP_DEVICE void multiply(const Tile& tile) {
    const uint32_t biases = load_biases(tile);
    float sums[kSums];
    if constexpr (!is_quantized(kForm)) {
      sum_in_place(sums, tile.steps);
    } else if constexpr (kForm == Form::kMxfp4Weights) {
      sum_mxfp4(sums, tile);
    } else if constexpr (kForm != Form::kInt4Weights) {
      sum_by_step(sums, tile.steps, [&](int) { add_fp8_step(sums); });
    } else if (params_.problem.group == 32) {
      sum_int4<32>(sums, tile.steps);
    } else if (params_.problem.group == 64) {
      sum_int4<64>(sums, tile.steps);
    } else {
      sum_int4<128>(sums, tile.steps);
    }
    if (params_.problem.bias.data != nullptr) {
      float bias[2];
      platform::unpack(T{}, biases, bias);
      EP_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += bias[i / 2 % 2];
      platform::pin(sums);
    }
    await_epilogue();
    store_sums(sums);
    hand_over(tile);
  }

  // The next step is under way before this one is awaited, so the tensor cores never pause.
  template <int kSums>
  EP_DEVICE void sum_in_place(float (&sums)[kSums], int steps) {
    multiply_line<T>(sums, false);
    EP_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int running = state_.stage;
      state_.advance(buffers_.stages);
      await_stage();
      multiply_line<T>(sums, true);
      platform::await_products<1>();
      release(running);
    }
    platform::await_products<0>();
    platform::pin(sums);
    release(state_.stage);
    state_.advance(buffers_.stages);
  }

  template <int kSums, class Add>
  EP_DEVICE void sum_by_step(float (&sums)[kSums], int steps, Add add) {
    EP_UNROLL
    for (float& sum : sums) sum = 0;
    EP_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if (step > 0) await_stage();
      add(step);
      release(state_.stage);
      state_.advance(buffers_.stages);
    }
  }

  template <class Element, int kSums>
  EP_DEVICE void multiply_line(float (&sums)[kSums], bool adds) const {
    const uint32_t weights = buffers_.weights(state_.stage, half());
    const uint32_t rows = buffers_.rows(state_.stage, 0);
    platform::begin_products();
    EP_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      platform::start_product<Element>(sums, Weights(weights, slice), Rows(rows, slice),
                                       adds || slice > 0);
    }
    platform::commit_products();
  }

  template <int kSums>
  EP_DEVICE void multiply_plane(float (&sums)[kSums], Fragments& weights, uint32_t rows,
                                bool adds) const {
    platform::pin(weights);
    platform::begin_products();
    EP_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      platform::start_product<T>(sums, weights[slice], Rows(rows, slice), adds || slice > 0);
    }
    platform::commit_products();
  }

  // A step is one block of scales. Adding its sums apart also keeps them in true f32, which the
  // FP8 instruction does not.
  template <int kSums>
  EP_DEVICE void add_fp8_step(float (&sums)[kSums]) const {
    float parts[kSums];
    if constexpr (has_fp8_rows(kForm)) {
      multiply_line<platform::Fp8>(parts, false);
    } else {
      const uint32_t rows = buffers_.rows(state_.stage, 0);
      Fragments weights[2];
      EP_UNROLL
      for (int plane = 0; plane < 2; ++plane) {
        dequantize_fp8_plane(weights[plane], plane);
        multiply_plane(parts, weights[plane], rows + plane * buffers_.plane_bytes, plane > 0);
      }
    }
    const uint32_t scales = buffers_.scales(state_.stage);
    const float2 of_columns =
        sums_over_rows(kForm) ? float2{platform::shared_at<float>(scales + 4 * own_column()),
                                       platform::shared_at<float>(scales + 4 * (own_column() + 8))}
                              : platform::shared_at<float2>(scales + 8 * warp_);
    const uint32_t of_rows = scales + kRowScalesAt<kForm> + 8 * (lane_ % 4);
    platform::await_products<0>();
    platform::pin(parts);
    EP_UNROLL
    for (int i = 0; i < kSums; ++i) {
      float scale = i / 2 % 2 ? of_columns.y : of_columns.x;
      if constexpr (has_fp8_rows(kForm)) {
        const float2 pair = platform::shared_at<float2>(of_rows + i / 4 * 32);
        scale *= i % 2 ? pair.y : pair.x;
      }
      sums[i] = fmaf(parts[i], scale, sums[i]);
    }
  }

  template <int kGroup, int kSums>
  EP_DEVICE void sum_int4(float (&sums)[kSums], int steps) {
    constexpr int kWords = scale_words_a_step(kGroup);
    uint32_t scales = 0;
    sum_by_step(sums, steps, [&](int step) {
      scales += 4 * kWords;
      if (step * kWords % kScaleWords == 0) {
        scales = buffers_.scales(scales_state_.stage) + own_column() * 4 * kScaleWords;
        scales_state_.advance(buffers_.stages);
      }
      struct alignas(4 * kWords) Words {
        uint32_t of[kWords];
      };
      const Words words[] = {platform::shared_at<Words>(scales),
                             platform::shared_at<Words>(scales + 8 * 4 * kScaleWords)};
      add_nibbles(sums, lane_ % 4 * 0x1111, [&](int column, int piece) {
        const int group = piece * 32 / kGroup;
        return Int4Scale<T>(platform::half_twice(words[column].of[group / 2], group % 2));
      });
    });
    EP_UNROLL
    for (float& sum : sums) sum *= Int4Scale<T>::kFactor;
  }

  template <int kSums>
  EP_DEVICE void sum_mxfp4(float (&sums)[kSums], const Tile& tile) {
    const char* const own =
        mxfp4_scales(params_.problem, tile, params_.column_of(tile, own_column()));
    const uint32_t four_bytes = 0x3210 + 0x1111 * uint32_t(uintptr_t(own) % 4);  // of either column
    sum_by_step(sums, tile.steps, [&](int) {
      uint32_t words[2][2];
      EP_UNROLL
      for (int column = 0; column < 2; ++column) {
        const platform::Vector around = platform::load_shared_vector(
            buffers_.scales(state_.stage) + (own_column() + 8 * column) * 4 * kScaleWords);
        EP_UNROLL
        for (int i = 0; i < 2; ++i)
          words[column][i] = platform::pick_bytes(around.words[i], around.words[i + 1], four_bytes);
      }
      add_nibbles(sums, 0x4440 + lane_ % 4, [&](int column, int piece) {
        return Mxfp4Scale<T>(platform::pick_bytes(words[column][piece / 4], 0, 0x4440 + piece % 4));
      });
    });
    EP_UNROLL
    for (float& sum : sums) sum *= Mxfp4Scale<T>::kFactor;
  }

  // A piece of 16 bytes holds 32 terms, and the lane's pairs are one byte in each of its words.
  template <int kSums, class ScaleOf>
  EP_DEVICE void add_nibbles(float (&sums)[kSums], uint32_t own_byte, ScaleOf scale_of) const {
    const uint32_t rows = buffers_.rows(state_.stage, 0);
    Fragments weights[2];
    EP_UNROLL
    for (int plane = 0; plane < kRowLines<kForm>; ++plane) {
      platform::Vector pieces[4];
      EP_UNROLL
      for (int i = 0; i < 4; ++i) {
        pieces[i] = platform::load_shared_vector(weights_piece(i % 2, 2 * plane + i / 2));
      }
      if (plane >= 2) platform::await_products<1>();
      EP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int column = i % 2;
        const auto scale = scale_of(column, 2 * plane + i / 2);
        EP_UNROLL
        for (int word = 0; word < 4; ++word) {
          weights[plane % 2][i / 2 * 2 + word / 2].pairs[word % 2 * 2 + column] =
              scale.dequantize(platform::pick_bytes(pieces[i].words[word], 0, own_byte));
        }
      }
      multiply_plane(sums, weights[plane % 2], rows + plane * buffers_.plane_bytes, true);
    }
    platform::await_products<0>();
    platform::pin(sums);
  }

  EP_DEVICE void dequantize_fp8_plane(Fragments& weights, int plane) const {
    EP_UNROLL
    for (int i = 0; i < 4 * kSlices; ++i) {
      const uint32_t pair =
          weights_piece(i % 2, kSlices * plane + i / 4) + lane_ % 4 * 2 + i / 2 % 2 * 8;
      weights[i / 4].pairs[i % 4] = dequantize_fp8(T{}, platform::shared_at<uint16_t>(pair));
    }
  }

  // Of the lane's first or second column.
  EP_DEVICE uint32_t weights_piece(int column, int piece) const {
    return buffers_.weights(state_.stage, 0) + (own_column() + 8 * column) * kLineBytes +
           platform::swizzled(lane_ / 4, piece);
  }

  EP_DEVICE uint32_t load_biases(const Tile& tile) const {
    const Problem& problem = params_.problem;
    if (problem.bias.data == nullptr) return 0;
    const auto* const biases = reinterpret_cast<const uint16_t*>(
        problem.bias.data + tile.expert * problem.bias.row_stride);
    const int column = params_.column_of(tile, own_column());
    const int last = problem.outputs - 1;
    return biases[smaller(column, last)] | uint32_t{biases[smaller(column + 8, last)]} << 16;
  }

  // Row by row, as the epilogue needs it.
  template <int kSums>
  EP_DEVICE void store_sums(const float (&sums)[kSums]) const {
    const int row = lane_ / 16 * 8 + lane_ % 8;
    const uint32_t to =
        buffers_.sums + row * kSumsRowBytes + platform::swizzled(row, 2 * warp_ + lane_ / 8 % 2);
    EP_UNROLL
    for (int first = 0; first < kSums; first += 8) {
      platform::Vector matrices;
      EP_UNROLL
      for (int m = 0; m < 4; ++m) {
        const float pair[] = {sums[first + 2 * m], sums[first + 2 * m + 1]};
        matrices.words[m] = platform::pack(T{}, pair);
      }
      platform::store_transposed(to + 2 * first * kSumsRowBytes, matrices);
    }
  }

  EP_DEVICE int half() const { return warp_ / 4; }
  EP_DEVICE int own_column() const { return 16 * warp_ + lane_ / 4; }  // the other is 8 further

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

  const Params& params_;
  SharedStorage& shared_;
  const Buffers<kForm> buffers_;
  const int warp_;
  const int lane_;
  PipelineState state_;
  PipelineState scales_state_;
  uint32_t tiles_parity_ = 0;
};

}  // namespace ep::wgmma
