// The warp that fills the stages. The blocks of a cluster have the same rows, and each fetches half
// of them for both.
#pragma once

#include "gemm/wgmma/tile_scheduler.h"
#include "kernels/ready_counters.h"

namespace ep::wgmma {

template <Form kForm>
class Producer {
 public:
  // The bulk copies' announcement, and with scales every lane.
  static constexpr int kArrivals = is_quantized(kForm) ? 1 + 32 : 1;

  EP_DEVICE Producer(const Params& params, SharedStorage& shared, int lane)
      : params_(params),
        shared_(shared),
        lane_(lane),
        scale_words_(kForm == Form::kInt4Weights ? scale_words_a_step(params.problem.group) : 0),
        scheduler_(params, shared, lane),
        buffers_(params, shared, lane) {}

  EP_DEVICE void run() {
    const Team team;
    ReadyCounters counters(team, params_.problem.transfer);
    for (;;) {
      const WorkTile work = scheduler_.next();
      const Tile& tile = work.tile;
      if (params_.problem.awaits_rows() && tile.rows != 0) await_rows(counters, work);
      acquire_stage();
      if (lane_ == 0) shared_.starting[state_.stage] = tile;
      platform::warp_barrier();
      if (tile.rows == 0) break;
      for (int step = 0; step < tile.steps; ++step) {
        if (step > 0) acquire_stage();
        if (platform::is_elected()) load_operands(work, step);
        if constexpr (kForm == Form::kInt4Weights) {
          load_int4_scales(tile, step);
        } else if constexpr (kForm == Form::kMxfp4Weights) {
          load_mxfp4_scales(tile, step);
        } else if constexpr (kForm == Form::kFp8WeightGradient) {
          load_block_scales(work, step);
        } else if constexpr (is_quantized(kForm)) {
          load_fp8_scales(tile, step);
        }
        if constexpr (is_quantized(kForm)) full().arrive_after_word_copies();
        state_.advance(buffers_.stages);
        scheduler_.prepare_next(step, tile.steps);
      }
    }

    if (lane_ == 0) full().arrive();
    if constexpr (is_quantized(kForm)) full().arrive();
  }

 private:
  EP_DEVICE platform::Barrier& full() const { return shared_.full[state_.stage]; }
  EP_DEVICE void acquire_stage() const { shared_.empty[state_.stage].await(state_.parity ^ 1); }

  // The tile's weights come into L2 while its rows travel.
  EP_DEVICE void await_rows(ReadyCounters& counters, const WorkTile& work) const {
    constexpr int kMostSteps = 16;
    const Tile& tile = work.tile;
    if (!counters.are_ready(tile.first_row + tile.rows)) {
      const int column = tile.first_column + lane_ % 2 * params_.half_step;
      if (lane_ / 2 < smaller(tile.steps, kMostSteps))
        platform::prefetch_box(params_.weights, weights_corner(work, lane_ / 2, column));
      counters.await(tile.first_row + tile.rows);
    }
    platform::fence_global_for_copies();
  }

  // A bulk copy takes about 90 cycles to issue, whatever its size, so there are as few as can be.
  EP_DEVICE void load_operands(const WorkTile& work, int step) const {
    const Tile& tile = work.tile;
    const uint32_t height = round_up<uint32_t>(tile.rows, kRowUnit<kForm>);
    full().arrive_announcing(2 * kHalfBytes + kRowLines<kForm> * height * kLineBytes);

    const bool read_once = !sums_over_rows(kForm) && work.count == tile.rows;
    const uint64_t policy = read_once ? platform::evict_first() : platform::evict_normally();
    EP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int column = tile.first_column + half * params_.half_step;
      platform::load_box(params_.weights, weights_corner(work, step, column),
                         buffers_.weights(state_.stage, half), full(), policy);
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
      const uint32_t to = kByPlane ? buffers_.rows(state_.stage, box)
                                   : buffers_.rows(state_.stage, 0) + box * each * kLineBytes;
      if (params_.traits.cluster > 1) {
        platform::load_box_for_blocks(map, corner, to, full(), 0b11);
      } else {
        platform::load_box(map, corner, to, full(), platform::evict_normally());
      }
    }
  }

  // A sum over rows must not see other experts' rows. Its tensor maps have a matrix that starts at
  // every row, and the steps end at the expert's end, so the first one starts in zeros before it.
  EP_DEVICE static platform::Corner among_rows(const WorkTile& work, int step, int column) {
    return {column, work.count - (work.tile.steps - step) * step_terms(kForm), work.start};
  }

  // As `Fp8Columns` of ep/gemm/quantized.py numbers them.
  EP_DEVICE static int block_of(const WorkTile& work, int step) {
    return work.start / kFp8Block + work.tile.expert + step;
  }

  EP_DEVICE static platform::Corner weights_corner(const WorkTile& work, int step, int column) {
    if (kForm == Form::kFp8WeightGradient) return {0, column, block_of(work, step)};
    if (kForm == Form::kWeightGradient) return among_rows(work, step, column);
    if (kForm == Form::kTransposed) return {column, step * step_terms(kForm), work.tile.expert};
    return {step * (is_quantized(kForm) ? kLineBytes : kLineBytes / 2), column, work.tile.expert};
  }

  EP_DEVICE static platform::Corner rows_corner(const WorkTile& work, int line, int row) {
    if (kForm == Form::kFp8WeightGradient)
      return {0, work.tile.first_row + row, block_of(work, line)};
    if (kForm == Form::kWeightGradient) return among_rows(work, line, work.tile.first_row + row);
    return {line * (kForm == Form::kFp8 ? kLineBytes : kLineBytes / 2), work.tile.first_row + row,
            0};
  }

  // Scales come word by word, since they have strides that a bulk copy does not take.
  EP_DEVICE void load_fp8_scales(const Tile& tile, int step) const {
    const Problem& problem = params_.problem;
    const uint32_t to = buffers_.scales(state_.stage);
    if (lane_ < kTileColumns / 8) {
      const Operand& scales = problem.weight_scales;
      const uint32_t column = smaller(params_.column_of(tile, 8 * lane_), problem.outputs - 1);
      const char* const line =
          scales.data + tile.expert * scales.other_stride + column / kFp8Block * scales.row_stride;
      platform::copy_word_async(line + 4 * step, true, to + 4 * lane_);
    }
    if constexpr (kForm == Form::kFp8) {
      const Operand& scales = problem.x_scales;
      const char* const first =
          scales.data + step * scales.other_stride + (tile.first_row + lane_) * scales.row_stride;
      EP_UNROLL
      for (int row = 0; row < most_tile_rows(kForm); row += 32) {
        if (row + lane_ >= tile.rows) break;
        platform::copy_word_async(first + row * scales.row_stride, true,
                                  to + kRowScalesAt<kForm> + 4 * (row + lane_));
      }
    }
  }

  EP_DEVICE void load_block_scales(const WorkTile& work, int step) const {
    const Problem& problem = params_.problem;
    const auto load = [&](const Operand& scales, int first, int count, uint32_t to) {
      const char* const from =
          scales.data + block_of(work, step) * scales.row_stride + 4 * (first + lane_);
      EP_UNROLL
      for (int more = 0; more < kTileColumns; more += 32) {
        if (more + lane_ < count) platform::copy_word_async(from + 4 * more, true, to + 4 * more);
      }
    };
    const Tile& tile = work.tile;
    const uint32_t to = buffers_.scales(state_.stage) + 4 * lane_;
    load(problem.weight_scales, tile.first_column, problem.outputs - tile.first_column, to);
    load(problem.x_scales, tile.first_row, tile.rows, to + kRowScalesAt<kForm>);
  }

  EP_DEVICE void load_int4_scales(const Tile& tile, int step) {
    const Problem& problem = params_.problem;
    const int first_word = step * scale_words_;
    if (first_word % kScaleWords != 0) return;
    const Operand& scales = problem.weight_scales;
    const int offset = 4 * (first_word + lane_ % kScaleWords);
    const bool real = offset < scales.row_stride;
    const uint32_t to = buffers_.scales(scales_state_.stage) + 4 * lane_;
    EP_UNROLL
    for (int half = 0; half < kTileColumns; half += kHalfColumns) {
      const int column = params_.column_of(tile, half) + lane_ / kScaleWords;
      const char* from = scales.data + tile.expert * scales.other_stride +
                         column * scales.row_stride + (real ? offset : 0);
      EP_UNROLL
      for (int more = 0; more < kHalfColumns; more += 8, from += 8 * scales.row_stride) {
        if (column + more < problem.outputs) {
          platform::copy_word_async(from, real, to + (half + more) * 4 * kScaleWords);
        }
      }
    }
    scales_state_.advance(buffers_.stages);
  }

  EP_DEVICE void load_mxfp4_scales(const Tile& tile, int step) const {
    const Problem& problem = params_.problem;
    const int64_t stride = problem.weight_scales.row_stride;
    const uint32_t to = buffers_.scales(state_.stage) + 4 * lane_;
    EP_UNROLL
    for (int half = 0; half < kTileColumns; half += kHalfColumns) {
      const int column = params_.column_of(tile, half) + lane_ / kScaleWords;
      const char* from = mxfp4_scales(problem, tile, column);
      const int offset = 8 * step + 4 * (lane_ % kScaleWords) - int(uintptr_t(from) % 4);
      const bool real = offset < stride;
      from += real ? offset : -int(uintptr_t(from) % 4);
      EP_UNROLL
      for (int more = 0; more < kHalfColumns; more += 8, from += 8 * stride) {
        if (column + more < problem.outputs) {
          platform::copy_word_async(from, real, to + (half + more) * 4 * kScaleWords);
        }
      }
    }
  }

  const Params& params_;
  SharedStorage& shared_;
  const int lane_;
  const int scale_words_;

  TileScheduler<kForm> scheduler_;
  const Buffers<kForm> buffers_;
  PipelineState state_;
  PipelineState scales_state_;
};

}  // namespace ep::wgmma
