// Weighted row sums and dot products, built once for each width of vector register.
#pragma once

namespace ep::platform {

struct RowSums {
  using Function = void (*)(char* out, char* const* rows, const float* weights, int count,
                            int bytes, bool round_terms);
  using Dot = float (*)(const char* first, const char* second, int bytes);
  Function by_dtype[3];
  Dot dot_by_dtype[3];
  void (*narrow_by_dtype[3])(char* out, const float* values, int count);  // a multiple of 16
};

template <int kVectorBytes>
const RowSums& row_sums_of_width();

}  // namespace ep::platform
