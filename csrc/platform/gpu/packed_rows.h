// Sums of rows that travel as FP8, for CUDA and HIP. A lane takes 16 elements at a time.
#pragma once

#include "platform/gpu/cast.h"

namespace ep::platform {

// A lane's part of a row, as it was loaded.
template <class T, bool kPacked>
struct RowPart {
  static constexpr int kVectors = kPacked ? 1 : sizeof(T);
  Vector vectors[kVectors] = {};
  float factor = 0;

  EP_DEVICE void load(char* row, float weight, PackedRow form, int at) {
    EP_UNROLL
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = load_vector(row + at * kVectors + i * kVectorBytes);
    factor = kPacked ? form.scales(row)[at / PackedRow::kBlock] : weight;
  }

  EP_DEVICE void add_to(float (&sums)[kVectorBytes]) const {
    constexpr int kPerWord = 4 / kVectors;
    EP_UNROLL
    for (int word = 0; word < 4 * kVectors; ++word) {
      const uint32_t bits = vectors[word / 4].words[word % 4];
      float values[kPerWord];
      if constexpr (kPacked) {
        for (int i = 0; i < kPerWord; ++i) values[i] = decode_fp8<Fp8>(bits >> 8 * i);
      } else {
        unpack(T{}, bits, values);
      }
      for (int i = 0; i < kPerWord; ++i) sums[word * kPerWord + i] += values[i] * factor;
    }
  }
};

// Rows have a multiple of 16 elements. `range` is in bytes of a row of T, and `bias` is such a row
// or null. Packed terms have no weights.
template <class T, bool kFromPacked, bool kToPacked>
EP_DEVICE void sum_packed_rows(const Team& team, char* out, char* bias, char* const* rows,
                               const float* weights, int count, PackedRow form, Range range) {
  using Part = RowPart<T, kFromPacked>;
  constexpr int kBatch = 4 / Part::kVectors;  // terms in flight
  const int end = range.end / sizeof(T);
  EP_NO_UNROLL
  for (int first = range.begin / sizeof(T); first < end; first += kWarpBytes) {
    const int at = first + team.lane() * kVectorBytes;
    const int terms = at < end ? count : 0;
    float sums[kVectorBytes] = {};
    if (bias != nullptr && at < end) {
      RowPart<T, false> part;
      part.load(bias, 1.0f, form, at);
      part.add_to(sums);
    }
    EP_NO_UNROLL
    for (int done = 0; done < terms; done += kBatch) {
      Part parts[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (done + i < terms) parts[i].load(rows[done + i], weights[done + i], form, at);
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (done + i < terms) parts[i].add_to(sums);
      }
    }
    if constexpr (kToPacked) {
      uint32_t largest = 0;
      for (const float sum : sums) largest = larger(largest, magnitude_bits(sum));
      const float scale = PackedRow::scaling().scale<Fp8>(
          largest_of_lanes(team, float_of(largest), PackedRow::kBlock / kVectorBytes));
      if (at >= end) continue;
      store_vector(out + at, pack_fp8_vector([&](int i) { return sums[i] * (1.0f / scale); }));
      if (at % PackedRow::kBlock == 0) form.scales(out)[at / PackedRow::kBlock] = scale;
    } else if (at < end) {
      constexpr int kPerWord = 4 / sizeof(T);
      EP_UNROLL
      for (int part = 0; part < int(sizeof(T)); ++part) {
        Vector result;
        EP_UNROLL
        for (int word = 0; word < 4; ++word) {
          float values[kPerWord];
          for (int i = 0; i < kPerWord; ++i) values[i] = sums[(4 * part + word) * kPerWord + i];
          result.words[word] = pack(T{}, values);
        }
        store_vector(out + at * sizeof(T) + part * kVectorBytes, result);
      }
    }
  }
}

}  // namespace ep::platform
