// The warp that fills the stages. The blocks of a cluster have the same rows, and each fetches half
// of them for both.
#pragma once

#include "gemm/wgmma/schedule.h"

namespace ep::wgmma {

template <Form kForm>
class Loader {
 public:
  // The bulk copies' announcement, and with scales every lane.
  static constexpr int kArrivals = is_quantized(kForm) ? 1 + 32 : 1;

  EP_DEVICE Loader(const Params& params, Mailboxes& mailboxes, int lane)
      : params_(params),
        mailboxes_(mailboxes),
        lane_(lane),
        scale_words_(kForm == Form::kInt4Weights ? scale_words_a_step(params.product.group) : 0),
        schedule_(params, mailboxes, lane),
        layout_(params, mailboxes, lane) {}

  EP_DEVICE void run() {
    for (;;) {
      const Assignment work = schedule_.next();
      const Tile& tile = work.tile;
      await_room();
      if (lane_ == 0) mailboxes_.starting[at_.stage] = tile;
      platform::warp_barrier();
      if (tile.rows == 0) break;
      for (int step = 0; step < tile.steps; ++step) {
        if (step > 0) await_room();
        if (platform::is_elected()) load_operands(work, step);
        if constexpr (kForm == Form::kInt4Weights) {
          load_int4_scales(tile, step);
        } else if constexpr (is_quantized(kForm)) {
          load_fp8_scales(tile, step);
        }
        if constexpr (is_quantized(kForm)) loaded().arrive_after_word_copies();
        at_.advance(layout_.stages);
        schedule_.prepare_next(step, tile.steps);
      }
    }

    if (lane_ == 0) loaded().arrive();
    if constexpr (is_quantized(kForm)) loaded().arrive();
  }

 private:
  EP_DEVICE platform::Barrier& loaded() const { return mailboxes_.loaded[at_.stage]; }
  EP_DEVICE void await_room() const { mailboxes_.consumed[at_.stage].await(at_.parity ^ 1); }

  // A bulk copy takes about 90 cycles to issue, whatever its size, so there are as few as can be.
  EP_DEVICE void load_operands(const Assignment& work, int step) const {
    const Tile& tile = work.tile;
    const uint32_t height = round_up<uint32_t>(tile.rows, kRowUnit<kForm>);
    loaded().arrive_announcing(2 * kHalfBytes + kRowLines<kForm> * height * kLineBytes);

    const bool read_once = kForm != Form::kWeightGradient && work.count == tile.rows;
    const uint64_t policy = read_once ? platform::evict_first() : platform::evict_normally();
    EP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int column = tile.first_column + half * params_.half_step;
      platform::load_box(params_.weights, weights_corner(work, step, column),
                         layout_.weights(at_.stage, half), loaded(), policy);
    }

    constexpr bool kByPlane = kRowLines<kForm> > 1;
    const int each = box_rows(kForm, height);
    const int boxes = kForm == Form::kWeightGradient ? height / each : larger(kRowLines<kForm>, 2);
    const platform::TensorMap& map =
        params_.x[kForm == Form::kWeightGradient ? 0 : height / 16 - 1];
    EP_NO_UNROLL
    for (int box = platform::place_in_cluster(); box < boxes; box += params_.traits.cluster) {
      const auto corner = kByPlane ? rows_corner(work, step * kRowLines<kForm> + box, 0)
                                   : rows_corner(work, step, box * each);
      const uint32_t to = kByPlane ? layout_.rows(at_.stage, box)
                                   : layout_.rows(at_.stage, 0) + box * each * kLineBytes;
      if (params_.traits.cluster > 1) {
        platform::load_box_for_blocks(map, corner, to, loaded(), 0b11);
      } else {
        platform::load_box(map, corner, to, loaded(), platform::evict_normally());
      }
    }
  }

  // A sum over rows must not see other experts' rows. Its tensor maps have a matrix that starts at
  // every row, and the steps end at the expert's end, so the first one starts in zeros before it.
  EP_DEVICE static platform::Corner among_rows(const Assignment& work, int step, int column) {
    return {column, work.count - (work.tile.steps - step) * step_terms(kForm), work.start};
  }

  EP_DEVICE static platform::Corner weights_corner(const Assignment& work, int step, int column) {
    if (kForm == Form::kWeightGradient) return among_rows(work, step, column);
    if (kForm == Form::kTransposed) return {column, step * step_terms(kForm), work.tile.expert};
    return {step * (is_quantized(kForm) ? kLineBytes : kLineBytes / 2), column, work.tile.expert};
  }

  EP_DEVICE static platform::Corner rows_corner(const Assignment& work, int line, int row) {
    if (kForm == Form::kWeightGradient) return among_rows(work, line, work.tile.first_row + row);
    return {line * (kForm == Form::kFp8 ? kLineBytes : kLineBytes / 2), work.tile.first_row + row,
            0};
  }

  // Scales come word by word, since they have strides that a bulk copy does not take.
  EP_DEVICE void load_fp8_scales(const Tile& tile, int step) const {
    const Product& product = params_.product;
    const uint32_t to = layout_.scales(at_.stage);
    if (lane_ < kTileColumns / 8) {
      const Operand& scales = product.weight_scales;
      const uint32_t column = smaller(params_.column_of(tile, 8 * lane_), product.outputs - 1);
      const char* const line =
          scales.data + tile.expert * scales.other_stride + column / kFp8Block * scales.row_stride;
      platform::copy_word_async(line + 4 * step, true, to + 4 * lane_);
    }
    if constexpr (kForm == Form::kFp8) {
      const Operand& scales = product.x_scales;
      const char* const first =
          scales.data + step * scales.other_stride + (tile.first_row + lane_) * scales.row_stride;
      EP_UNROLL
      for (int row = 0; row < most_tile_rows(kForm); row += 32) {
        if (row + lane_ >= tile.rows) break;
        platform::copy_word_async(first + row * scales.row_stride, true,
                                  to + kRowScalesAt + 4 * (row + lane_));
      }
    }
  }

  EP_DEVICE void load_int4_scales(const Tile& tile, int step) {
    const Product& product = params_.product;
    const int first_word = step * scale_words_;
    if (first_word % kScaleWords != 0) return;
    const Operand& scales = product.weight_scales;
    const int offset = 4 * (first_word + lane_ % kScaleWords);
    const bool real = offset < scales.row_stride;
    const uint32_t to = layout_.scales(scales_at_.stage) + 4 * lane_;
    EP_UNROLL
    for (int half = 0; half < kTileColumns; half += kHalfColumns) {
      const int column = params_.column_of(tile, half) + lane_ / kScaleWords;
      const char* from = scales.data + tile.expert * scales.other_stride +
                         column * scales.row_stride + (real ? offset : 0);
      EP_UNROLL
      for (int more = 0; more < kHalfColumns; more += 8, from += 8 * scales.row_stride) {
        if (column + more < product.outputs) {
          platform::copy_word_async(from, real, to + (half + more) * 4 * kScaleWords);
        }
      }
    }
    scales_at_.advance(layout_.stages);
  }

  const Params& params_;
  Mailboxes& mailboxes_;
  const int lane_;
  const int scale_words_;

  Schedule<kForm> schedule_;
  const Layout<kForm> layout_;
  Cursor at_;
  Cursor scales_at_;
};

}  // namespace ep::wgmma
