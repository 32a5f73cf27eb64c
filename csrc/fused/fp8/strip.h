// Some columns of a block of rows, in a warp's registers. A lane has a chunk of each of 16 rows in
// turn, so it stores a column's share as one vector, and a transposition needs no shared memory.
#pragma once

#include "fused/fp8/chunk.h"

namespace ep::fp8 {

inline constexpr int kLanesDown = smaller(kLanes, 8);
inline constexpr int kStripColumns = kLanes / kLanesDown * kChunk;

template <class T, bool kWhole>
class Strip {
 public:
  // `first_row` may lie beyond `end`. Rows from there on are zeros. FP8 ones have their scales.
  EP_DEVICE void load(const Team& team, const Matrix& from, int first_row, int end,
                      int first_column, int columns) {
    own_row_ = team.lane() % kLanesDown * kRows;
    column_ = first_column + team.lane() / kLanesDown * kChunk;
    EP_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row + own_row_ + i;
      chunks_[i].load(from.row(row), column_, row < end ? columns : 0);
      if (kHasScales) scales_[i] = row < end ? from.scale(row, first_column / kBlock) : 0;
    }
  }

  EP_DEVICE int column() const { return column_; }  // the lane's first

  // Of the lane's rows, by column.
  EP_DEVICE void find_largest(int (&magnitudes)[kChunk]) const {
    EP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Values values;
      unpack(row, values);
      for (int i = 0; i < kChunk; ++i)
        magnitudes[i] = larger(magnitudes[i], magnitude_of(values[i]));
    }
  }

  // Each column becomes a row of `to`, which has `rows` elements from the strip's first on.
  template <class Scaled>
  EP_DEVICE void store_transposed(const Matrix& to, int rows, int columns, Scaled scaled) const {
    constexpr int kVector = 2 * kChunk;
    for (int first = 0; first < kRows; first += kVector) {
      Line lines[kChunk];
      EP_UNROLL
      for (int word = 0; word < kVector / 4; ++word) {
        Values values[4];
        for (int i = 0; i < 4; ++i) unpack(first + 4 * word + i, values[i]);
        EP_UNROLL
        for (int column = 0; column < kChunk; ++column) {
          float own[4];
          for (int i = 0; i < 4; ++i) own[i] = scaled(values[i][column], column);
          lines[column].words[word] = platform::pack(Fp8{}, own);
        }
      }
      EP_UNROLL
      for (int column = 0; column < kChunk; ++column) {
        if (column_ + column < columns)
          lines[column].store(to.row(column_ + column), own_row_ + first, rows);
      }
    }
  }

  template <class Scaled>
  EP_DEVICE void store(const Matrix& to, int rows, int columns, Scaled scaled) const {
    EP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Values values;
      unpack(row, values);
      Chunk<Fp8, kWhole>::of([&](int i) {
        return scaled(values[i], i);
      }).store(to.row(own_row_ + row), column_, own_row_ + row < rows ? columns : 0);
    }
  }

 private:
  static constexpr int kRows = kBlock / kLanesDown;
  static constexpr bool kHasScales = std::is_same_v<T, Fp8>;

  struct __attribute__((may_alias, aligned(16))) Line {
    uint32_t words[4];

    EP_DEVICE void store(char* row, int at, int end) const {
      if (kWhole && at < end) *reinterpret_cast<Line*>(row + at) = *this;
      EP_UNROLL
      for (int i = 0; !kWhole && i < 16; ++i) {
        if (at + i < end) row[at + i] = char(words[i / 4] >> i % 4 * 8);
      }
    }
  };

  EP_DEVICE void unpack(int row, Values& values) const {
    chunks_[row].unpack(values);
    for (int i = 0; kHasScales && i < kChunk; ++i) values[i] *= scales_[row];
  }

  int own_row_;
  int column_;
  Chunk<T, kWhole> chunks_[kRows];
  float scales_[kRows];
};

}  // namespace ep::fp8
