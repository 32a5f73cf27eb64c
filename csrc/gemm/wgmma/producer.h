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

  EP_DEVICE Producer(const Params& params, SharedStorage& shared, int lane, bool may_pause)
      : params_(params),
        shared_(shared),
        lane_(lane),
        scale_words_(kForm == Form::kInt4Weights ? scale_words_a_step(params.problem.group) : 0),
        scheduler_(params, shared, lane, may_pause),
        buffers_(params, shared, lane) {}

  EP_DEVICE void run() {
    const Team team;
    ReadyCounters counters(team, params_.problem.transfer);
    for (;;) {
      const WorkTile work = scheduler_.next();
      const Tile& tile = work.tile;
      if (params_.problem.awaits_rows() && tile.rows != 0) await_rows(counters, work);
      if (tile.rows == 0) break;
      const Copies copies = copies_of(work);
      EP_NO_UNROLL
      for (int step = 0; step < tile.steps; ++step) {
        load_step(work, copies, step);
        scheduler_.prepare_next(step, tile.steps);
      }
    }

    acquire_stage();
    if (lane_ == 0) shared_.starting[state_.stage].rows = 0;
    if (lane_ == 0) full().arrive();
    if constexpr (is_quantized(kForm)) full().arrive();
  }

 private:
  static constexpr bool kByLine = kRowLines<kForm> > 1;  // a box is one line of all rows

  // What a tile's stages have in common.
  struct Copies {
    const platform::TensorMap* weights;
    const platform::TensorMap* rows;
    uint64_t weights_policy;
    int rows_bytes;
    int box_rows;
    int boxes;
    int place;  // in the cluster
  };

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

  // The tensor cores may be waiting for a stage to be filled again. So whatever can is done before
  // it is free, and that includes the scales of FP8 rows, unless their buffer might be in use.
  EP_DEVICE void load_step(const WorkTile& work, const Copies& copies, int step) {
    const Tile& tile = work.tile;
    if (kForm == Form::kFp8 && step % kScaleWords == 0) {
      if (step == 0 && tile.steps % kScaleWords == 1) acquire_stage();
      load_fp8_scales(tile, step);
    }
    acquire_stage();
    if (platform::is_elected()) {
      if (step == 0) shared_.starting[state_.stage] = tile;
      full().arrive_announcing(2 * kHalfBytes + copies.rows_bytes);
      load_rows(work, copies, step, 0);
      load_weights(work, copies, step);
    }
    if constexpr (kForm == Form::kInt4Weights) {
      load_int4_scales(tile, step);
    } else if constexpr (kForm == Form::kMxfp4Weights) {
      load_mxfp4_scales(tile, step);
    } else if constexpr (kForm == Form::kFp8WeightGradient) {
      load_block_scales(work, step);
    } else if constexpr (kForm == Form::kFp8Weights) {
      if (lane_ < kColumnScales<kForm>)
        load_column_scale(tile, lane_, step, buffers_.scales(weights_stage()) + 4 * lane_);
    }
    commit_stage();
    EP_NO_UNROLL
    for (int plane = 1; kByLine && buffers_.by_plane && plane < kRowLines<kForm>; ++plane) {
      acquire_stage();
      if (platform::is_elected()) {
        full().arrive_announcing(copies.rows_bytes);
        load_rows(work, copies, step, plane);
      }
      commit_stage();
    }
    weights_state_.advance(buffers_.weight_stages);
  }

  EP_DEVICE void commit_stage() {
    if constexpr (is_quantized(kForm)) full().arrive_after_word_copies();
    state_.advance(buffers_.stages);
  }

  EP_DEVICE int weights_stage() const { return kByLine ? weights_state_.stage : state_.stage; }

  EP_DEVICE Copies copies_of(const WorkTile& work) const {
    const uint32_t height = round_up<uint32_t>(work.tile.rows, load_unit(kForm));
    const int lines = buffers_.by_plane ? 1 : kRowLines<kForm>, each = box_rows(kForm, height);
    const bool read_once = !sums_over_rows(kForm) && work.count == work.tile.rows;
    return {platform::uniform(&params_.weights),
            platform::uniform(&params_.x[kForm == Form::kWeightGradient ? 0 : height / 16 - 1]),
            read_once ? platform::evict_first() : platform::evict_normally(),
            int(lines * height * kLineBytes),
            each,
            kForm == Form::kWeightGradient ? int(height) / each
            : kByLine                      ? lines
                                           : 2,
            platform::warp_max(platform::place_in_cluster())};
  }

  // A bulk copy takes about 90 cycles to issue, whatever its size, so there are as few as can be.
  EP_DEVICE void load_weights(const WorkTile& work, const Copies& copies, int step) const {
    EP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int column = work.tile.first_column + half * params_.half_step;
      platform::load_box(*copies.weights, weights_corner(work, step, column),
                         buffers_.weights(weights_stage(), half), full(), copies.weights_policy);
    }
  }

  EP_DEVICE void load_rows(const WorkTile& work, const Copies& copies, int step, int plane) const {
    const auto corner = [&](int box) {
      return kByLine ? rows_corner(work, step * kRowLines<kForm> + plane + box, 0)
                     : rows_corner(work, step, box * copies.box_rows);
    };
    const auto place = [&](int box) {
      return buffers_.rows(state_.stage, kByLine ? box : 0) +
             (kByLine ? 0 : box * copies.box_rows * kLineBytes);
    };
    if (params_.traits.cluster > 1) {
      constexpr int kMostBoxes = kForm == Form::kWeightGradient ? 4 : larger(kRowLines<kForm>, 2);
      EP_UNROLL
      for (int pair = 0; pair < kMostBoxes; pair += 2) {
        const int box = pair + (copies.place ^ plane % 2);
        if ((!kByLine && kMostBoxes == 2) || box < copies.boxes)
          platform::load_box_for_blocks(*copies.rows, corner(box), place(box), full(), 0b11);
      }
    } else {
      EP_NO_UNROLL
      for (int box = 0; box < copies.boxes; ++box)
        platform::load_box(*copies.rows, corner(box), place(box), full(),
                           platform::evict_normally());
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
  EP_DEVICE void load_column_scale(const Tile& tile, int number, int step, uint32_t to) const {
    const Operand& scales = params_.problem.weight_scales;
    const uint32_t column =
        smaller(params_.column_of(tile, 8 * number), params_.problem.outputs - 1);
    const char* const line =
        scales.data + tile.expert * scales.other_stride + column / kFp8Block * scales.row_stride;
    platform::copy_word_async(line + 4 * step, true, to);
  }

  EP_DEVICE void load_fp8_scales(const Tile& tile, int first_step) {
    constexpr int kAtOnce = 32 / kScaleWords;
    const int step = smaller(first_step + lane_ % kScaleWords, tile.steps - 1);
    const int own = lane_ / kScaleWords;
    uint32_t to = buffers_.scales(scales_state_.stage) + 4 * lane_;
    EP_UNROLL
    for (int first = 0; first < kColumnScales<kForm>; first += kAtOnce, to += 4 * 32)
      load_column_scale(tile, first + own, step, to);
    const Operand& scales = params_.problem.x_scales;
    const char* from =
        scales.data + step * scales.other_stride + (tile.first_row + own) * scales.row_stride;
#pragma unroll 4
    for (int row = own; row < tile.rows; row += kAtOnce, to += 4 * 32) {
      platform::copy_word_async(from, true, to);
      from += kAtOnce * scales.row_stride;
    }
    platform::warp_barrier();
    scales_state_.advance(buffers_.stages);
  }

  EP_DEVICE void load_block_scales(const WorkTile& work, int step) const {
    const Problem& problem = params_.problem;
    const auto load = [&](const Operand& scales, int first, int count, int most, uint32_t to) {
      const char* const from =
          scales.data + block_of(work, step) * scales.row_stride + 4 * (first + lane_);
      EP_UNROLL
      for (int more = 0; more < most; more += 32) {
        if (more + lane_ < count) platform::copy_word_async(from + 4 * more, true, to + 4 * more);
      }
    };
    const Tile& tile = work.tile;
    const uint32_t to = buffers_.scales(state_.stage) + 4 * lane_;
    load(problem.weight_scales, tile.first_column, problem.outputs - tile.first_column,
         kTileColumns, to);
    load(problem.x_scales, tile.first_row, tile.rows, kMostTileRows, to + 4 * kColumnScales<kForm>);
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
    scales_state_.advance(buffers_.weight_stages);
  }

  EP_DEVICE void load_mxfp4_scales(const Tile& tile, int step) const {
    const Problem& problem = params_.problem;
    const int64_t stride = problem.weight_scales.row_stride;
    const uint32_t to = buffers_.scales(weights_stage()) + 4 * lane_;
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
  PipelineState weights_state_;
  PipelineState scales_state_;
};

}  // namespace ep::wgmma
