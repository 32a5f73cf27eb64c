// What the warps of a block share. Each has one of three jobs, and they overlap:
//
//   1 for the producer   draws tiles, and copies their operands into a ring of stages
//   8 for the main loop  sum a tile in registers, round it, and leave it in shared memory
//   3 for the epilogue   apply the activation to that tile, and store it
//
// Before or after those, all of them may move rows between ranks. See movers.h.
//
// A tile is 128 columns of the sums for some of an expert's rows.
#pragma once

#include "gemm/wgmma/problem.h"
#include "platform/cuda/wgmma.h"

namespace ep::wgmma {

using platform::kLineBytes;

inline constexpr int kMainLoopWarps = 8;
inline constexpr int kEpilogueWarps = 3;
inline constexpr int kThreads = 32 * (kMainLoopWarps + 1 + kEpilogueWarps);

inline constexpr int kHalfColumns = kTileColumns / 2;
inline constexpr int kHalfBytes = kHalfColumns * kLineBytes;
inline constexpr int kSumsRowBytes = 2 * kTileColumns;
inline constexpr int kFp8Block = 128;

struct Tile {
  int32_t expert;
  int32_t first_row;  // of the result
  int32_t rows;       // 0 when the work is done
  int32_t first_column;
  int32_t steps;
};

struct Params {
  platform::TensorMap weights;
  platform::TensorMap x[16];  // a box's height is part of its map, so each tile height has one
  Problem problem;
  Traits traits;
  uint32_t* counter;     // of tiles drawn; zero between launches
  int32_t columns;       // that tiles must cover: the gate's alone, if halves are paired
  int32_t tile_step;     // columns from one tile to the next
  int32_t half_step;     // and from a tile's first half to its second
  int32_t column_tiles;  // a cluster's neighbouring tiles count as one
  int32_t mover_clusters;
  Divisor tile_rows;
  int32_t band;  // tiles in flight go down bands of this many, and so share their operands in L2
  Divisor band_tiles;

  EP_DEVICE int column_of(const Tile& tile, uint32_t own) const {
    return tile.first_column + own / kHalfColumns * half_step + own % kHalfColumns;
  }
};

// The start of a block's shared memory.
struct alignas(1024) SharedStorage {
  platform::Barrier full[kMostStages];
  platform::Barrier empty[kMostStages];  // by all blocks of the cluster
  platform::Barrier epilogue_full;
  platform::Barrier epilogue_empty;
  // From the cluster's first block. It is never more tiles ahead than there are stages.
  uint64_t drawn[kMostStages + 4];
  Tile starting[kMostStages];  // valid where a tile's first step lies
  Tile finished;
  uint32_t is_mover;  // valid in the cluster's first block
  bool has_paused;    // the GEMM, to send rows
  uint8_t resumes;    // set by either block, to end that pause
  // For a cast, the exponents of each row's scale. The other block's come by turns, since it may
  // be a tile ahead.
  platform::Barrier exponents_full[2];
  uint8_t other_exponents[2][kMostTileRows];
  uint8_t own_exponents[kMostTileRows];
};
static_assert(sizeof(SharedStorage) == kSharedStorageBytes);

template <Form kForm>
inline constexpr int kRowUnit = row_unit(kForm);

template <Form kForm>
inline constexpr int kRowLines = row_lines(kForm);

// A step's rows come in boxes, which the blocks of a cluster share out: a box for each line if a
// row has several, and otherwise two halves.
EP_ANYWHERE constexpr int box_rows(Form form, int height) {
  return form == Form::kWeightGradient ? 64 : row_lines(form) > 1 ? height : height / 2;
}

// The scales of int4 weights and of FP8 rows come in batches of so many words each, which last for
// up to four steps. The batches go through the buffers for scales at their own pace.
inline constexpr int kScaleWords = 4;

// FP8 scales are one for each 8 columns, or in a weight gradient for each column, and then one for
// each row.
template <Form kForm>
inline constexpr int kColumnScales = sums_over_rows(kForm) ? kTileColumns : kTileColumns / 8;
template <Form kForm>
inline constexpr int kScaleStride = kForm == Form::kFp8 ? 4 * kScaleWords : 4;

EP_DEVICE constexpr int scale_words_a_step(int group) {
  return step_terms(Form::kInt4Weights) / 2 / group;
}

// A step takes 8 bytes of a column's MXFP4 scales, whose rows may start anywhere. So its batch is
// the whole words around those, and each step has one.
EP_DEVICE const char* mxfp4_scales(const Problem& problem, const Tile& tile, int column) {
  const Operand& scales = problem.weight_scales;
  return scales.data + tile.expert * scales.other_stride + column * scales.row_stride;
}

// The rest of the shared memory: a tile of sums, then the stages. The host does not know the row
// counts, so the kernel sizes these itself, and few rows leave room for a deep pipeline.
template <Form kForm>
struct Buffers {
  uint32_t sums;
  uint32_t first_stage;
  uint32_t first_weights;
  uint32_t plane_bytes;  // one line of every row
  uint32_t stage_bytes;
  int stages;
  int weight_stages;
  bool by_plane;  // a stage is less than a step

  EP_DEVICE Buffers(const Params& params, SharedStorage& shared, int lane) {
    const Problem& problem = params.problem;
    int most = problem.inputs;
    if constexpr (!sums_over_rows(kForm)) {
      most = 0;
      for (int first = 0; first < problem.experts; first += 32) {
        const int expert = smaller(first + lane, problem.experts - 1);
        most = larger(most, problem.offsets[expert + 1] - problem.offsets[expert]);
      }
      most = platform::warp_max(most);
    }
    const int height = round_up(smaller(most, params.traits.tile_rows), kRowUnit<kForm>);
    const SharedMemoryLayout layout(kForm, height, params.traits.stages);
    sums = platform::shared_address(&shared + 1);
    first_stage = sums + layout.sums_bytes;
    plane_bytes = height * kLineBytes;
    stage_bytes = layout.stage_bytes;
    stages = layout.stages;
    first_weights = first_stage + stages * stage_bytes;
    by_plane = layout.stages_a_step > 1;
    weight_stages = layout.weight_stages;
  }

  EP_DEVICE uint32_t weights(int stage, int half) const {
    return first_weights + stage * weight_stage_bytes(kForm) + half * kHalfBytes;
  }
  EP_DEVICE uint32_t rows(int stage, int plane) const {
    return first_stage + stage * stage_bytes + plane * plane_bytes;
  }
  EP_DEVICE uint32_t scales(int stage) const { return weights(stage, 2); }
};

// A place in the ring of stages.
struct PipelineState {
  int stage = 0;
  uint32_t parity = 0;

  EP_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

}  // namespace ep::wgmma
