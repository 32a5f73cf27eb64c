// Row primitives for CUDA and HIP. A warp moves a row in 16-byte vectors, with several loads in
// flight per lane. Rows whose length is no multiple of 16 bytes go element by element.
#pragma once

#include "platform/gpu/team.h"

namespace ep::platform {

inline constexpr int kVectorBytes = sizeof(Vector);
inline constexpr int kWarpBytes = kLanes * kVectorBytes;
inline constexpr int kMostLoads = 8;  // what 64 registers a thread leave room for

// The most loads per pass that leave no part-filled pass in a row of known length.
EP_DEVICE constexpr int loads_per_pass(int row_bytes) {
  if (row_bytes == 0) return kMostLoads;
  const int loads = ceil_div(row_bytes, kWarpBytes);
  return ceil_div(loads, ceil_div(loads, kMostLoads));
}

template <int kRowBytes>
EP_DEVICE void copy_row(const Team& team, const char* source, char* const* destinations, int count,
                        int bytes) {
  if (bytes % kVectorBytes != 0) {
    for (int at = team.lane(); at < bytes / 2; at += kLanes) {
      const uint16_t value = reinterpret_cast<const uint16_t*>(source)[at];
      for (int i = 0; i < count; ++i) reinterpret_cast<uint16_t*>(destinations[i])[at] = value;
    }
    return;
  }
  constexpr int kLoads = loads_per_pass(kRowBytes);
  constexpr bool kWholePasses = kRowBytes != 0 && kRowBytes % (kLoads * kWarpBytes) == 0;
  EP_NO_UNROLL
  for (int at = team.lane() * kVectorBytes; at < bytes; at += kLoads * kWarpBytes) {
    const auto inside = [&](int load) { return kWholePasses || at + load * kWarpBytes < bytes; };
    Vector values[kLoads];
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      if (inside(load)) values[load] = load_vector(source + at + load * kWarpBytes);
    }
    EP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      char* const to = destinations[i] + at;
      EP_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        if (inside(load)) store_vector(to + load * kWarpBytes, values[load]);
      }
    }
  }
}

EP_DEVICE void zero_row(const Team& team, char* row, int bytes) {
  if (bytes % kVectorBytes != 0) {
    for (int at = team.lane(); at < bytes / 2; at += kLanes) {
      reinterpret_cast<uint16_t*>(row)[at] = 0;
    }
    return;
  }
  for (int at = team.lane() * kVectorBytes; at < bytes; at += kWarpBytes) {
    store_vector(row + at, Vector{});
  }
}

// Sums the elements of T in `kWords` 32-bit words.
template <class T, int kWords, bool kRoundTerms>
struct Accumulator {
  static constexpr int kPerWord = 4 / sizeof(T);
  float sums[kWords][kPerWord] = {};

  EP_DEVICE void add(const uint32_t (&words)[kWords], float weight) {
    float values[kWords][kPerWord];
    for (int word = 0; word < kWords; ++word) unpack(T{}, words[word], values[word]);
    if (!kRoundTerms || weight != 1.0f) {
      for (int word = 0; word < kWords; ++word) {
        for (float& value : values[word]) value *= weight;
        if (kRoundTerms) unpack(T{}, pack(T{}, values[word]), values[word]);
      }
    }
    for (int word = 0; word < kWords; ++word) {
      for (int i = 0; i < kPerWord; ++i) sums[word][i] += values[word][i];
    }
  }
  EP_DEVICE uint32_t word(int index) const { return pack(T{}, sums[index]); }
};

template <class T, bool kRoundTerms>
EP_DEVICE void sum_elements(const Team& team, char* out, char* const* rows, const float* weights,
                            int count, int hidden) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  for (int at = team.lane(); at < hidden; at += kLanes) {
    Accumulator<T, 1, kRoundTerms> sum;
    for (int i = 0; i < count; ++i) sum.add({reinterpret_cast<Bits*>(rows[i])[at]}, weights[i]);
    reinterpret_cast<Bits*>(out)[at] = Bits(sum.word(0));
  }
}

// Loads kTerms rows at a time. Fewer than kMostLoads must cover the whole list, and leave room to
// load several vectors of each row.
template <class T, int kTerms, bool kRoundTerms>
EP_DEVICE void sum_vectors(const Team& team, char* out, char* const* rows, const float* weights,
                           int count, int bytes) {
  constexpr int kDepth = kMostLoads / kTerms;
  EP_NO_UNROLL
  for (int at = team.lane() * kVectorBytes; at < bytes; at += kDepth * kWarpBytes) {
    const auto inside = [&](int step) { return step == 0 || at + step * kWarpBytes < bytes; };
    Vector values[kDepth][kTerms];
    const auto load_terms = [&](int first) {
      EP_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        if (first + i >= count) break;
        const char* const from = rows[first + i] + at;
        EP_UNROLL
        for (int step = 0; step < kDepth; ++step) {
          if (inside(step)) values[step][i] = load_vector(from + step * kWarpBytes);
        }
      }
    };
    load_terms(0);
    EP_UNROLL
    for (int step = 0; step < kDepth; ++step) {
      if (!inside(step)) break;
      Accumulator<T, 4, kRoundTerms> sum;
      EP_NO_UNROLL
      for (int first = 0;;) {
        EP_UNROLL
        for (int i = 0; i < kTerms; ++i) {
          if (first + i >= count) break;
          sum.add(values[step][i].words, weights[first + i]);
        }
        first += kTerms;
        if (kDepth > 1 || first >= count) break;
        load_terms(first);
      }
      store_vector(out + at + step * kWarpBytes,
                   {{sum.word(0), sum.word(1), sum.word(2), sum.word(3)}});
    }
  }
}

template <class T, int kMostTerms, bool kRoundTerms>
EP_DEVICE void sum_rows(const Team& team, char* out, char* const* rows, const float* weights,
                        int count, int hidden) {
  const int bytes = hidden * int(sizeof(T));
  if (bytes % kVectorBytes != 0) {
    sum_elements<T, kRoundTerms>(team, out, rows, weights, count, hidden);
  } else if (count <= 1) {
    sum_vectors<T, 1, kRoundTerms>(team, out, rows, weights, count, bytes);
  } else if (count <= 2) {
    sum_vectors<T, 2, kRoundTerms>(team, out, rows, weights, count, bytes);
  } else if (count <= 4 || kMostTerms <= 4) {
    sum_vectors<T, 4, kRoundTerms>(team, out, rows, weights, count, bytes);
  } else {
    sum_vectors<T, kMostLoads, kRoundTerms>(team, out, rows, weights, count, bytes);
  }
}

}  // namespace ep::platform
