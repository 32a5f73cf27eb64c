// The cast to FP8 on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "platform/fp8.h"
#include "platform/host/rows.h"

namespace ep::platform {

using Fp8 = E4m3;

inline float widened(float value) { return value; }
inline float widened(BFloat16 value) { return float_of(uint32_t{value.bits} << 16); }
inline float widened(Float16 value) {
  // The product moves the exponent, and makes subnormals normal.
  const float finite = float_of(uint32_t(value.bits & 0x7fff) << 13) * 0x1p112f;
  const uint32_t special = finite >= 65536.0f ? 0x7f800000 : 0;
  return float_of(bits_of(finite) | special | uint32_t(value.bits & 0x8000) << 16);
}

template <class T, size_t kCount>
void unpack(T, uint32_t word, float (&values)[kCount]) {
  if constexpr (std::is_same_v<T, Fp8>) {
    decode_fp8_word<Fp8>(word, values);
  } else {
    std::ranges::transform(std::bit_cast<std::array<T, kCount>>(word), values,
                           [](T value) { return widened(value); });
  }
}

template <class T, size_t kCount>
uint32_t pack(T, const float (&values)[kCount]) {
  uint32_t words[16] = {};
  if constexpr (std::is_same_v<T, Fp8>) {
    for (size_t i = 0; i < kCount; ++i) words[0] |= encode_fp8<Fp8>(values[i]) << 8 * i;
  } else {
    float padded[16] = {};
    std::ranges::copy(values, padded);
    row_sums().narrow_by_dtype[int(kDTypeOf<T>)](reinterpret_cast<char*>(words), padded, 16);
  }
  return words[0];
}

inline int cast_piece_elements(int elements, Scaling) { return elements; }

template <class T>
void cast_row(const Team&, const char* source, char* const* destinations, int count, Range whole,
              Scaling scaling, float* scales) {
  const int elements = whole.end;
  const T* const values = reinterpret_cast<const T*>(source);
  char* const out = destinations[0];
  for (int first = 0; first < elements; first += scaling.block) {
    const int end = smaller(first + scaling.block, elements);
    uint32_t largest = 0;  // as bits, which lets the loop be vectorised
    for (int at = first; at < end; ++at) {
      const uint32_t magnitude = bits_of(widened(values[at])) & 0x7fffffff;
      largest = larger(largest, magnitude > 0x7f800000 ? 0 : magnitude);
    }
    const float inverse = 1.0f / (*scales++ = scaling.scale<Fp8>(float_of(largest)));
    for (int at = first; at < end; ++at) {
      out[at] = char(encode_fp8<Fp8>(widened(values[at]) * inverse));
    }
  }
  for (int i = 1; i < count; ++i) std::memcpy(destinations[i], out, elements);
}

}  // namespace ep::platform
