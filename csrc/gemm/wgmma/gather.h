// Loads an operand whose rows an index names. sm_90 has no bulk copy for that, so the producer's
// lanes copy 16 bytes each: eight of them take a line, and the warp four rows at a time.
#pragma once

#include "gemm/wgmma/tile_scheduler.h"

namespace ep::wgmma {

template <Form kForm>
class Gather {
 public:
  static constexpr bool kSumsOverRows = kForm == Form::kWeightGradient;

  EP_DEVICE Gather(const Params& params, const Buffers<kForm>& buffers, int lane)
      : problem_(params.problem), buffers_(buffers), own_row_(lane / 8), piece_(lane % 8) {}

  // Once for a tile, or for each step of a sum over rows. That starts in zeros, as a bulk copy's
  // does.
  EP_DEVICE void look_up(const WorkTile& work, int step) {
    const Tile& tile = work.tile;
    if constexpr (kSumsOverRows) {
      const int32_t* const index = (takes_x() ? problem_.x : problem_.weights).index + work.start;
      const int first = work.count - (tile.steps - step) * kMostRows + own_row_;
      EP_UNROLL
      for (int i = 0; i < kOwnRows; ++i) rows_[i] = first + 4 * i >= 0 ? index[first + 4 * i] : -1;
    } else {
      const int32_t* const index = problem_.x.index + tile.first_row;
      EP_UNROLL
      for (int i = 0; i < kOwnRows; ++i) rows_[i] = index[smaller(4 * i + own_row_, tile.rows - 1)];
    }
  }

  EP_DEVICE void load(const Tile& tile, int step, int stage) const {
    if constexpr (!kSumsOverRows) {
      const int bytes = problem_.inputs * (kForm == Form::kFp8 ? 1 : 2);
      EP_NO_UNROLL
      for (int plane = 0; plane < kRowLines<kForm>; ++plane) {
        load_lines(problem_.x, (step * kRowLines<kForm> + plane) * kLineBytes, bytes, tile.rows,
                   buffers_.rows(stage, plane));
      }
    } else {
      const Operand& operand = takes_x() ? problem_.x : problem_.weights;
      const int first = 2 * (takes_x() ? tile.first_row : tile.first_column);
      const int bytes = 2 * (takes_x() ? problem_.inputs : problem_.outputs);
      const int boxes = takes_x() ? ceil_div(tile.rows, kHalfColumns) : 2;
      const uint32_t to = takes_x() ? buffers_.rows(stage, 0) : buffers_.weights(stage, 0);
      EP_NO_UNROLL
      for (int box = 0; box < boxes; ++box) {
        load_lines(operand, first + box * kLineBytes, bytes, kMostRows, to + box * kHalfBytes);
      }
    }
  }

  // Otherwise it takes a weight gradient's other operand.
  EP_DEVICE bool takes_x() const { return !kSumsOverRows || problem_.x.index != nullptr; }

 private:
  static constexpr int kMostRows = kSumsOverRows ? step_terms(kForm) : most_tile_rows(kForm);
  static constexpr int kOwnRows = kMostRows / 4;

  // One line of each row. What lies past a row's `bytes` arrives as zeros.
  EP_DEVICE void load_lines(const Operand& operand, int at, int bytes, int rows,
                            uint32_t to) const {
    const char* const from = operand.data + at + 16 * piece_;
    const bool is_inside = at + 16 * piece_ < bytes;
    const uint32_t stride = uint32_t(operand.row_stride);
    const uint32_t places[] = {
        to + own_row_ * kLineBytes + platform::swizzled(own_row_, piece_),
        to + own_row_ * kLineBytes + platform::swizzled(own_row_ + 4, piece_)};
    EP_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      if (i % 4 == 0 && 4 * i >= rows) break;
      platform::copy_vector_async(from + uint64_t{uint32_t(rows_[i])} * stride,
                                  is_inside && (!kSumsOverRows || rows_[i] >= 0),
                                  places[i % 2] + 4 * i * kLineBytes);
    }
  }

  const Problem& problem_;
  const Buffers<kForm>& buffers_;
  const int own_row_;
  const int piece_;
  int32_t rows_[kOwnRows];
};

}  // namespace ep::wgmma
