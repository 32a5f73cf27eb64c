// Quantised weights as pairs of 16-bit values. Every instruction here is paid for each pair of a
// layer's weights, and together they set its speed.
#pragma once

#include <type_traits>

#include "platform/cuda/hopper.h"

namespace ep::wgmma {

// Turns two FP8 values, each spread over 16 bits with its sign, into their products with a scale's
// power of two, which are exact. With their bits moved into place the values are too small by the
// difference of the exponents' biases. Sums of the results lack kFactor and the mantissa.
template <class T>
class Fp8Scale {
 public:
  static constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
  static constexpr float kFactor = kIsBFloat16 ? 0x1p32f : 1;

  EP_DEVICE explicit Fp8Scale(float scale) {
    const float power = platform::float_of(platform::bits_of(scale) & 0xff800000) *
                        (kIsBFloat16 ? 0x1p88f : 0x1p8f);
    const float twice[] = {power, power};
    power_ = platform::pack(T{}, twice);
  }

  EP_DEVICE static float mantissa_of(float scale) {
    return platform::float_of(
        platform::mask_and_set(platform::bits_of(scale), 0x7fffff, 0x3f800000));
  }

  EP_DEVICE uint32_t dequantize(uint32_t spread) const {
    const uint32_t values = kIsBFloat16 ? spread << 4 & 0x87f087f0 : spread << 7 & 0xbf80bf80;
    return platform::multiply_pairs(T{}, values, power_);
  }

 private:
  uint32_t power_;
};

// Turns a byte into `(nibble - 8) * scale` for its two nibbles, rounded once. The byte comes in
// both halves of a word, and each half keeps one nibble where it lies. Sums of the results lack
// kFactor.
template <class T>
class Int4Scale;

// The nibbles are the subnormal numbers 2^-133 and 2^-129 times their value, so one fused
// multiplication does it all. Making the weights 2^32 too small keeps its factors finite.
template <>
class Int4Scale<BFloat16> {
 public:
  static constexpr float kFactor = 0x1p32f;

  EP_DEVICE explicit Int4Scale(uint32_t scale_twice)
      : step_(platform::multiply_pairs(BFloat16{}, scale_twice, kTwoTo101AndTo97)),
        lowest_(platform::multiply_pairs(BFloat16{}, scale_twice, kMinusTwoToMinus29)) {}

  EP_DEVICE uint32_t dequantize(uint32_t byte_twice) const {
    return platform::multiply_add_pairs(BFloat16{}, byte_twice & 0x00f0000f, step_, lowest_);
  }

 private:
  static constexpr uint32_t kTwoTo101AndTo97 = 0x70007200;
  static constexpr uint32_t kMinusTwoToMinus29 = 0xb100b100;

  uint32_t step_;
  uint32_t lowest_;
};

// f16 has too few exponents for that. Here the nibbles are set into 1024, whose last bit is
// worth 1.
template <>
class Int4Scale<Float16> {
 public:
  static constexpr float kFactor = 1;

  EP_DEVICE explicit Int4Scale(uint32_t scale_twice) : scale_(scale_twice) {}

  EP_DEVICE uint32_t dequantize(uint32_t byte_twice) const {
    constexpr uint32_t k1024 = 0x64006400;
    constexpr uint32_t kOneAndASixteenth = 0x2c003c00;
    constexpr uint32_t kMinus1032AndMinus72 = 0xd480e408;
    const uint32_t raised = platform::mask_and_set(byte_twice, 0x00f0000f, k1024);
    const uint32_t steps =
        platform::multiply_add_pairs(Float16{}, raised, kOneAndASixteenth, kMinus1032AndMinus72);
    return platform::multiply_pairs(Float16{}, steps, scale_);
  }

 private:
  uint32_t scale_;
};

// The same for two e2m1 values and an e8m0 scale. The byte comes alone. With their bits moved into
// place the values are too small by the difference of the exponents' biases.
template <class T>
class Mxfp4Scale {
 public:
  static constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
  static constexpr float kFactor = kIsBFloat16 ? 0x1p32f : 1;

  EP_DEVICE explicit Mxfp4Scale(uint32_t exponent) {
    if constexpr (kIsBFloat16) {
      constexpr uint32_t kTwoTo94 = 0x6e806e80;
      scale_ = platform::multiply_pairs(T{}, exponent * 0x800080, kTwoTo94);
    } else {
      const float scale = platform::float_of(exponent << 23), twice[] = {scale, scale};
      scale_ = platform::pack(T{}, twice);
    }
  }

  EP_DEVICE uint32_t dequantize(uint32_t byte) const {
    constexpr int kLowest = kIsBFloat16 ? 6 : 9;  // the place of a value's lowest bit
    constexpr uint32_t kBothNibbles = 0x1001, kTwoTo14 = 0x74007400;
    const uint32_t sizes = byte * (kBothNibbles << kLowest) & 0x70007 << kLowest;
    uint32_t pair = platform::mask_and_set(byte * (kBothNibbles << 12), 0x80008000, sizes);
    if constexpr (!kIsBFloat16) pair = platform::multiply_pairs(T{}, pair, kTwoTo14);
    return platform::multiply_pairs(T{}, pair, scale_);
  }

 private:
  uint32_t scale_;
};

}  // namespace ep::wgmma
