// Compiled once per EP_VECTOR_BYTES, each time with that instruction set's flags. It uses nothing
// inline from other headers, whose copies the linker could pick for the wrong processor.
#include "platform/host/row_sums.h"

#include <cstdint>

namespace ep::platform {
namespace {

constexpr int kBytes = EP_VECTOR_BYTES;
using Words = uint32_t __attribute__((vector_size(kBytes)));
using Signed = int32_t __attribute__((vector_size(kBytes)));
using Floats = float __attribute__((vector_size(kBytes)));

// A format converts between f32 and its own bits, held in the low end of each word.
// Words of 16-bit elements are handled as two vectors, so that nothing needs shuffling.
struct F32 {
  static constexpr int kPerWord = 1;
  static Floats decode(Words bits) { return Floats(bits); }
  static Words encode(Floats values) { return Words(values); }
};

struct BF16 {
  static constexpr int kPerWord = 2;
  static Floats decode(Words bits) { return Floats(bits << 16); }
  static Words encode(Floats values) {
    const Words bits = Words(values);
    const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return values == values ? nearest_even : Words{} + 0x7fff;
  }
};

struct F16 {
  static constexpr int kPerWord = 2;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats decode(Words bits) {
    const Words magnitude = bits & 0x7fff;
    const Words subnormal = Words(__builtin_convertvector(Signed(magnitude), Floats) * 0x1p-24f);
    const Words normal = (magnitude << 13) + kRebias;
    const Words finite = magnitude < 0x0400 ? subnormal : normal;
    return Floats((magnitude >= 0x7c00 ? normal + kRebias : finite) | (bits & 0x8000) << 16);
  }

  static Words encode(Floats values) {
    const Words magnitude = Words(values) & 0x7fffffff;
    // Beside 0.5 an f32's last place is worth 2^-24, so the adder rounds as f16 subnormals do.
    const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
    const Words normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    Words bits = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
    bits = Floats(magnitude) >= 65536.0f ? Words{} + 0x7c00 : bits;
    bits = values == values ? bits : Words{} + 0x7fff;
    return bits | (Words(values) >> 16 & 0x8000);
  }
};

// Sums `bytes` bytes from `offset` on: kVectors whole vectors, or part of one.
template <class Format, int kVectors>
[[gnu::always_inline]] inline void sum_piece(char* out, char* const* rows, const float* weights,
                                             int count, int offset, int bytes, bool round_terms) {
  Floats sums[kVectors][Format::kPerWord] = {};
  for (int term = 0; term < count; ++term) {
    const float weight = weights[term];
    for (int vector = 0; vector < kVectors; ++vector) {
      Words words{};
      __builtin_memcpy(&words, rows[term] + offset + vector * kBytes, bytes / kVectors);
      for (int part = 0; part < Format::kPerWord; ++part) {
        Floats values = Format::decode(words >> (16 * part));
        if (weight != 1.0f) {
          values *= weight;
          if (round_terms) values = Format::decode(Format::encode(values));
        }
        sums[vector][part] += values;
      }
    }
  }
  for (int vector = 0; vector < kVectors; ++vector) {
    Words words{};
    for (int part = 0; part < Format::kPerWord; ++part) {
      words |= Format::encode(sums[vector][part]) << (16 * part);
    }
    __builtin_memcpy(out + offset + vector * kBytes, &words, bytes / kVectors);
  }
}

template <class Format>
void sum_rows(char* out, char* const* rows, const float* weights, int count, int bytes,
              bool round_terms) {
  constexpr int kVectors = 4;
  int offset = 0;
  for (; offset + kVectors * kBytes <= bytes; offset += kVectors * kBytes) {
    sum_piece<Format, kVectors>(out, rows, weights, count, offset, kVectors * kBytes, round_terms);
  }
  for (; offset < bytes; offset += kBytes) {
    const int piece = bytes - offset < kBytes ? bytes - offset : kBytes;
    sum_piece<Format, 1>(out, rows, weights, count, offset, piece, round_terms);
  }
}

// Keeps the same running sums at every vector width, so that all processors give the same bits.
template <class Format>
float dot(const char* first, const char* second, int bytes) {
  constexpr int kStep = 128;
  Floats sums[kStep / kBytes] = {};
  const auto add = [&](int offset, int size) __attribute__((always_inline)) {
    Words left[kStep / kBytes] = {};
    Words right[kStep / kBytes] = {};
    __builtin_memcpy(left, first + offset, size);
    __builtin_memcpy(right, second + offset, size);
    for (int vector = 0; vector < kStep / kBytes; ++vector) {
      for (int shift = 0; shift < 16 * Format::kPerWord; shift += 16) {
        sums[vector] +=
            Format::decode(left[vector] >> shift) * Format::decode(right[vector] >> shift);
      }
    }
  };
  int offset = 0;
  for (; offset + kStep <= bytes; offset += kStep) add(offset, kStep);
  if (offset < bytes) add(offset, bytes - offset);
  float total = 0;
  for (const Floats& vector : sums) {
    for (int lane = 0; lane < kBytes / 4; ++lane) total += vector[lane];
  }
  return total;
}

template <class Format>
void narrow(char* out, const float* values, int count) {
  constexpr int kAtOnce = kBytes / 4, kSize = 4 / Format::kPerWord;
  for (int first = 0; first < count; first += kAtOnce) {
    Floats wide;
    __builtin_memcpy(&wide, values + first, kBytes);
    const Words words = Format::encode(wide);
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t word = words[i];
      __builtin_memcpy(out + (first + i) * kSize, &word, kSize);
    }
  }
}

}  // namespace

template <>
const RowSums& row_sums_of_width<kBytes>() {
  static constexpr RowSums kSums{{sum_rows<BF16>, sum_rows<F32>, sum_rows<F16>},
                                 {dot<BF16>, dot<F32>, dot<F16>},
                                 {narrow<BF16>, narrow<F32>, narrow<F16>}};
  return kSums;
}

}  // namespace ep::platform
