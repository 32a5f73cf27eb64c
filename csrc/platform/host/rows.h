// Row primitives on the host. The vector instructions are chosen at run time.
#pragma once

#include <cstring>

#include "platform/host/row_sums.h"
#include "platform/host/team.h"

namespace ep::platform {

const RowSums& row_sums();

// A thread always takes whole rows.
inline int piece_bytes(int row_bytes) { return row_bytes; }
inline int range_unit(int row_bytes) { return row_bytes; }
inline int range_bytes(int row_bytes, int) { return row_bytes; }

template <int kRowBytes, Passing = Passing::kNeither>
void copy_row(const Team&, const char* source, char* const* destinations, int count, Range whole) {
  for (int i = 0; i < count; ++i) std::memcpy(destinations[i], source, whole.end);
}

class EarlyCopy {
 public:
  static int most_bytes(int row_bytes) { return row_bytes; }

  EarlyCopy(const Team&, const char* row, Range whole) : row_(row), whole_(whole) {}

  void store(const Team& team, char* const* destinations, int count) const {
    copy_row<0>(team, row_, destinations, count, whole_);
  }

 private:
  const char* const row_;
  const Range whole_;
};

inline void fill_row(const Team&, char* row, int bytes, uint8_t byte) {
  std::memset(row, byte, bytes);
}

template <class T, int kUsualTerms, bool kRoundTerms>
void sum_rows(const Team&, char* out, char* const* rows, const float* weights, bool, int count,
              Range whole) {
  row_sums().by_dtype[int(kDTypeOf<T>)](out, rows, weights, count, whole.end, kRoundTerms);
}

template <class T>
void weigh_row(const Team& team, const char* source, char* const* rows, const float* weights,
               int count, Range whole, float* products, ptrdiff_t to_partner) {
  char* const terms[] = {const_cast<char*>(source)};
  for (int i = 0; i < count; ++i) {
    sum_rows<T, 1, false>(team, rows[i], terms, weights + i, true, 1, whole);
    if (products == nullptr) continue;
    products[i] =
        row_sums().dot_by_dtype[int(kDTypeOf<T>)](source, rows[i] + to_partner, whole.end);
  }
}

}  // namespace ep::platform
