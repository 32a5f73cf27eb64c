// The cast to FP8 on the host.
#pragma once

#include <cstring>

#include "platform/fp8.h"
#include "platform/host/team.h"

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
