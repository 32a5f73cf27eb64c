// Row primitives on the host. The vector instructions are chosen at run time.
#pragma once

#include <cstring>

#include "platform/host/row_sums.h"
#include "platform/host/team.h"

namespace ep::platform {

const RowSums& row_sums();

inline int piece_bytes(int row_bytes) { return row_bytes; }

template <int kRowBytes>
void copy_row(const Team&, const char* source, char* const* destinations, int count, int bytes) {
  for (int i = 0; i < count; ++i) std::memcpy(destinations[i], source, bytes);
}

inline void zero_row(const Team&, char* row, int bytes) { std::memset(row, 0, bytes); }

template <class T, int kUsualTerms, bool kRoundTerms>
void sum_rows(const Team&, char* out, char* const* rows, const float* weights, bool, int count,
              int bytes) {
  row_sums().by_dtype[int(kDTypeOf<T>)](out, rows, weights, count, bytes, kRoundTerms);
}

}  // namespace ep::platform
