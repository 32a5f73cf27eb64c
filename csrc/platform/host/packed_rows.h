// Sums of rows that travel as FP8, on the host.
#pragma once

#include "platform/host/cast.h"
#include "platform/host/rows.h"

namespace ep::platform {

template <class T, bool kFromPacked, bool kToPacked>
void sum_packed_rows(const Team&, char* out, char* bias, char* const* rows, const float* weights,
                     int count, PackedRow form, Range) {
  constexpr int kBlock = PackedRow::kBlock;
  for (int first = 0; first < form.elements; first += kBlock) {
    const int size = smaller(form.elements - first, kBlock);
    float sums[kBlock] = {};
    const auto add_plain = [&](const char* row, float weight) {
      const T* const values = reinterpret_cast<const T*>(row) + first;
      for (int at = 0; at < size; ++at) sums[at] += widened(values[at]) * weight;
    };
    if (bias != nullptr) add_plain(bias, 1.0f);
    for (int i = 0; i < count; ++i) {
      if constexpr (kFromPacked) {
        const float scale = form.scales(rows[i])[first / kBlock];
        for (int at = 0; at < size; ++at)
          sums[at] += decode_fp8<Fp8>(uint8_t(rows[i][first + at])) * scale;
      } else {
        add_plain(rows[i], weights[i]);
      }
    }
    if constexpr (kToPacked) {
      uint32_t largest = 0;
      for (int at = 0; at < size; ++at) largest = larger(largest, magnitude_bits(sums[at]));
      const float scale = PackedRow::scaling().scale<Fp8>(float_of(largest));
      form.scales(out)[first / kBlock] = scale;
      for (int at = 0; at < size; ++at) out[first + at] = char(encode_fp8<Fp8>(sums[at] / scale));
    } else {
      row_sums().narrow_by_dtype[int(kDTypeOf<T>)](out + first * sizeof(T), sums, size);
    }
  }
}

}  // namespace ep::platform
