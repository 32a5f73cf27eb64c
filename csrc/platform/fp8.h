// The e4m3 formats and their block scales, in plain arithmetic that every platform can run.
#pragma once

#include "types.h"

namespace ep::platform {

struct E4m3 {
  static constexpr uint32_t kBias = 7;
  static constexpr float kLargest = 448.0f;
  static constexpr uint32_t kNaN = 0x7f;
};

// NaN takes the place of negative zero.
struct E4m3Fnuz {
  static constexpr uint32_t kBias = 8;
  static constexpr float kLargest = 240.0f;
  static constexpr uint32_t kNaN = 0x80;
};

EP_ANYWHERE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
EP_ANYWHERE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// To nearest even, saturating.
template <class Format>
EP_ANYWHERE uint32_t encode_fp8(float value) {
  constexpr uint32_t kRebias = (127 - Format::kBias) << 23;
  const float magnitude = smaller(float_of(bits_of(value) & 0x7fffffff), float{Format::kLargest});
  const uint32_t bits = bits_of(magnitude);
  // Beside this number an f32's last place is worth one subnormal step, so the adder rounds.
  const uint32_t subnormal = bits_of(magnitude + float_of(kRebias + (21 << 23))) & 0xf;
  const uint32_t normal = (bits - kRebias + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const uint32_t code = bits < kRebias + (1 << 23) ? subnormal : normal;
  const uint32_t with_sign = code | (bits_of(value) >> 24 & 0x80);
  return value != value ? Format::kNaN : with_sign == Format::kNaN ? 0 : with_sign;
}

// Of any code but NaN's.
template <class Format>
EP_ANYWHERE float decode_fp8(uint32_t code) {
  return float_of((code & 0x80) << 24 | (code & 0x7f) << 20) *
         float_of((254 - Format::kBias) << 23);
}

// Four codes, NaN's too.
template <class Format>
EP_ANYWHERE void decode_fp8_word(uint32_t word, float (&values)[4]) {
  for (int i = 0; i < 4; ++i) {
    const uint32_t code = word >> 8 * i & 0xff;
    const bool is_nan = code == Format::kNaN || code == (Format::kNaN | 0x80);
    values[i] = is_nan ? float_of(0x7fc00000) : decode_fp8<Format>(code);
  }
}

// Their order is that of the magnitudes. NaN counts as infinity, and so spoils its block's scale.
EP_ANYWHERE uint32_t magnitude_bits(float value) {
  return smaller(bits_of(value) & 0x7fffffff, 0x7f800000u);
}

struct Scaling {
  int32_t block = 0;  // elements that share a scale
  bool pow2 = false;
  float least = 1e-4f;  // of a block's largest magnitude, as in DeepEP

  template <class Format>
  EP_ANYWHERE float scale(float largest_magnitude) const {
    const float exact = larger(largest_magnitude, least) / Format::kLargest;
    return pow2 ? float_of((bits_of(exact) + 0x7fffff) & 0x7f800000) : exact;
  }
};

// A packed row is FP8 values and then their f32 scales, each padded to 16 bytes. The scales are
// powers of two, and reach down to the smallest gradients. ep/gemm/quantized.py has the same.
struct PackedRow {
  static constexpr int kBlock = 128;
  int elements;

  EP_ANYWHERE static constexpr Scaling scaling() { return {kBlock, true, 1e-30f}; }

  // As `scaling()` gives it, but with no division. NaN counts as infinity.
  template <class Format>
  EP_ANYWHERE static float scale_for(uint32_t magnitude_bits) {
    const uint32_t bits = larger(magnitude_bits, bits_of(scaling().least));
    const uint32_t rounded_up = bits + 0x3fffffff - bits_of(Format::kLargest);
    return float_of((bits >= 0x7f800000 ? bits : rounded_up) & 0x7f800000);
  }
  EP_ANYWHERE static float inverse(float scale) { return float_of(0x7f000000 - bits_of(scale)); }

  EP_ANYWHERE int scales_at() const { return round_up(elements, 16); }
  EP_ANYWHERE int bytes() const {
    return scales_at() + round_up(4 * ceil_div(elements, kBlock), 16);
  }
  EP_ANYWHERE float* scales(char* row) const { return reinterpret_cast<float*>(row + scales_at()); }
};

}  // namespace ep::platform
