// Types and limits that the bindings, the back ends and the kernels share.
#pragma once

#include <bit>
#include <cstdint>

#include "platform/qualifiers.h"

namespace ep {

inline constexpr int kMaxRanks = 256;
inline constexpr int kMaxExperts = 1 << 16;
inline constexpr int kMaxTopK = 128;
inline constexpr int kMaxAlign = 1 << 12;
inline constexpr int kMaxSegments = 1024;
// What each block has to itself. AMD's limit is 64 KiB.
inline constexpr int kBlockBytes = 56 << 10;

enum class DType : int32_t { kBFloat16, kFloat32, kFloat16 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDTypeOf = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDTypeOf<Float16> = DType::kFloat16;

constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Bytes of a row, from `begin` up to `end`.
struct Range {
  int begin;
  int end;
};

// Which side of a copy no kernel needs again soon. A platform may keep it out of its cache.
enum class Passing { kNeither, kSource, kDestinations };

// A vendor's stream handle. The host platform ignores it.
using Stream = uintptr_t;

// Asked now and then during a long wait; true ends the wait (Ctrl-C).
using InterruptCheck = bool (*)();

template <class T>
EP_ANYWHERE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
EP_ANYWHERE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
EP_ANYWHERE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EP_ANYWHERE constexpr T larger(T a, T b) {
  return b > a ? b : a;
}

// Divides numbers below 2^31 by a multiplication, since a GPU takes 150 cycles for a division.
struct Divisor {
  int32_t value = 1;
  int32_t shift = 0;
  uint64_t factor = 1;

  Divisor() = default;
  explicit Divisor(int32_t divisor)
      : value(divisor),
        shift(31 + std::bit_width(uint32_t(divisor - 1))),
        factor((uint64_t{1} << shift) / divisor + 1) {}

  EP_ANYWHERE int divide(int number) const { return int(uint32_t(number) * factor >> shift); }
};

}  // namespace ep
