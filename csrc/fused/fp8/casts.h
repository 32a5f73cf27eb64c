// Casts of a GEMM's operands to FP8, and back. ep/gemm/quantized.py describes the results.
#pragma once

#include "types.h"

namespace ep::fp8 {

inline constexpr int kBlock = 128;
inline constexpr int kSampleStep = 31;  // between its rows, and between its columns

enum class Cast : int32_t {
  kToRows,
  kFromRows,
  kToColumns,
  kRowsToColumns,
  kToWeights,
  kTransposedToWeights,  // the source lies as [matrices, columns of the result, its rows]
  kSample,               // of weights: compares it with the last one, which it then replaces
};

// Strides are in bytes, and a row's elements are contiguous.
struct Matrix {
  char* data = nullptr;
  int64_t row_stride = 0;
  int64_t matrix_stride = 0;
  float* scales = nullptr;
  int64_t scale_strides[2] = {};  // of FP8 rows, in floats

  EP_ANYWHERE char* row(int64_t number) const { return data + number * row_stride; }
  EP_ANYWHERE float& scale(int64_t row, int block) const {
    return scales[row * scale_strides[0] + block * scale_strides[1]];
  }
};

struct Args {
  Cast cast;
  DType dtype;  // of the side that is not FP8
  Matrix from, to;
  int32_t matrices;  // the experts
  int32_t rows;      // of the source, surplus included
  int32_t columns;
  const int32_t* offsets = nullptr;
  // A sample that differs sets `changed` to the stamp. Weights are cast only then, if it is given.
  uint32_t* sample = nullptr;
  uint32_t* changed = nullptr;
  uint32_t stamp = 0;
};

}  // namespace ep::fp8

extern "C" EP_EXPORT void ep_launch_fp8_cast(const ep::fp8::Args&, int device, ep::Stream);
