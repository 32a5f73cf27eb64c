// Row primitives for CUDA and HIP. A warp moves a row in 16-byte vectors, with several loads in
// flight per lane. Rows whose length is no multiple of 16 bytes go element by element.
#pragma once

#include "platform/gpu/team.h"

namespace ep::platform {

static_assert(sizeof(Vector) == kVectorBytes);

// The zeros matter: a register that might be left unset stays live around whole loops, and spills.
template <bool kInPassing = false>
EP_DEVICE Vector load_vector_if(bool wanted, const char* from) {
  Vector values{};
  if (wanted) values = kInPassing ? load_in_passing(from) : load_vector(from);
  return values;
}

template <bool kInPassing>
EP_DEVICE void store_vector_as(char* to, const Vector& values) {
  kInPassing ? store_in_passing(to, values) : store_vector(to, values);
}

// The most loads per pass that leave no part-filled pass in a row of known length.
EP_DEVICE constexpr int loads_per_pass(int row_bytes) {
  if (row_bytes == 0) return kMostLoads;
  const int loads = ceil_div(row_bytes, kWarpBytes);
  return ceil_div(loads, ceil_div(loads, kMostLoads));
}

// The part of a row that keeps all of a warp's loads in flight.
EP_DEVICE int piece_bytes(int row_bytes) {
  return row_bytes % kVectorBytes == 0 ? loads_per_pass(row_bytes) * kWarpBytes : row_bytes;
}

// Ranges begin at multiples of this.
EP_DEVICE int range_unit(int row_bytes) {
  return row_bytes % kVectorBytes == 0 ? kWarpBytes : row_bytes;
}

// The size of the ranges after a row has been halved so often. The last may be short, or empty.
EP_DEVICE int range_bytes(int row_bytes, int halvings) {
  if (row_bytes % kVectorBytes != 0) return row_bytes;
  return (((row_bytes - 1) >> halvings) + kWarpBytes) & -kWarpBytes;
}

EP_DEVICE void copy_by_element(const Team& team, const char* source, char* const* destinations,
                               int count, int bytes) {
  const auto copy = [&]<class Bits>(Bits) {
    EP_NO_UNROLL
    for (int at = team.lane(); at < bytes / int(sizeof(Bits)); at += kLanes) {
      const Bits value = reinterpret_cast<const Bits*>(source)[at];
      EP_NO_UNROLL
      for (int i = 0; i < count; ++i) reinterpret_cast<Bits*>(destinations[i])[at] = value;
    }
  };
  bytes % 2 == 0 ? copy(uint16_t{}) : copy(uint8_t{});
}

// With kRowBytes and nothing in passing, ranges are whole rows or multiples of `piece_bytes`.
template <int kRowBytes, Passing kPassing = Passing::kNeither>
EP_DEVICE void copy_row(const Team& team, const char* source, char* const* destinations, int count,
                        Range range) {
  const int bytes = range.end;
  if (kRowBytes == 0 && bytes % kVectorBytes != 0) [[unlikely]]
    return copy_by_element(team, source, destinations, count, bytes);
  constexpr int kLoads = loads_per_pass(kRowBytes);
  constexpr bool kWholePasses =
      kPassing == Passing::kNeither && kRowBytes != 0 && kRowBytes % (kLoads * kWarpBytes) == 0;
  EP_NO_UNROLL
  for (int at = range.begin + team.lane() * kVectorBytes; at < bytes; at += kLoads * kWarpBytes) {
    const auto inside = [&](int load) { return kWholePasses || at + load * kWarpBytes < bytes; };
    Vector values[kLoads];
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      values[load] = load_vector_if<kPassing == Passing::kSource>(inside(load),
                                                                  source + at + load * kWarpBytes);
    }
    EP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      char* const to = destinations[i] + at;
      EP_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        if (!inside(load)) continue;
        store_vector_as<kPassing == Passing::kDestinations>(to + load * kWarpBytes, values[load]);
      }
    }
  }
}

// A range of at most kLoads vectors a lane, in registers. Its load can be under way before its
// destinations are known.
template <Passing kPassing, int kLoads = kMostLoads>
class RowPiece {
 public:
  EP_DEVICE RowPiece(const Team& team, const char* row, Range range)
      : at_(range.begin + team.lane() * kVectorBytes), left_(range.end - at_) {
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      values_[load] = load_vector_if<kPassing == Passing::kSource>(load * kWarpBytes < left_,
                                                                   row + at_ + load * kWarpBytes);
    }
  }

  EP_DEVICE void store(char* row) const {
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      if (load * kWarpBytes >= left_) continue;
      store_vector_as<kPassing == Passing::kDestinations>(row + at_ + load * kWarpBytes,
                                                          values_[load]);
    }
  }

 private:
  const int at_;
  const int left_;
  Vector values_[kLoads];
};

// The same for any row, and with registers to spare for finding the destinations.
class EarlyCopy {
 public:
  EP_DEVICE static int most_bytes(int row_bytes) {
    return row_bytes % kVectorBytes == 0 ? kLoads * kWarpBytes : row_bytes;
  }

  EP_DEVICE EarlyCopy(const Team& team, const char* row, Range range)
      : row_(row), end_(range.end), loaded_(team, row, is_loaded() ? range : Range{}) {}

  EP_DEVICE void store(const Team& team, char* const* destinations, int count) const {
    if (!is_loaded()) return copy_by_element(team, row_, destinations, count, end_);
    EP_NO_UNROLL
    for (int i = 0; i < count; ++i) loaded_.store(destinations[i]);
  }

 private:
  static constexpr int kLoads = 4;

  EP_DEVICE bool is_loaded() const { return end_ % kVectorBytes == 0; }

  const char* const row_;
  const int end_;
  const RowPiece<Passing::kNeither, kLoads> loaded_;
};

EP_DEVICE void fill_row(const Team& team, char* row, int bytes, uint8_t byte) {
  if (bytes % kVectorBytes != 0) {
    EP_NO_UNROLL
    for (int at = team.lane(); at < bytes; at += kLanes) row[at] = char(byte);
    return;
  }
  const uint32_t word = byte * 0x01010101u;
  EP_NO_UNROLL
  for (int at = team.lane() * kVectorBytes; at < bytes; at += kWarpBytes) {
    store_vector(row + at, {{word, word, word, word}});
  }
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

template <class T>
EP_DEVICE float load_element(const char* row, int index) {
  float values[4 / sizeof(T)];
  unpack(T{}, reinterpret_cast<const BitsOf<T>*>(row)[index], values);
  return values[0];
}

// Sums the elements of T in `kWords` 32-bit words.
template <class T, int kWords, bool kRoundTerms>
struct Accumulator {
  static constexpr int kPerWord = 4 / sizeof(T);
  float sums[kWords][kPerWord] = {};

  template <bool kWeighted>
  EP_DEVICE void add(const uint32_t (&words)[kWords], float weight) {
    for (int word = 0; word < kWords; ++word) {
      float values[kPerWord];
      unpack(T{}, words[word], values);
      if (kWeighted) {
        for (float& value : values)
          value = kRoundTerms ? rounded(T{}, value * weight) : value * weight;
      }
      for (int i = 0; i < kPerWord; ++i) sums[word][i] += values[i];
    }
  }
  EP_DEVICE uint32_t word(int index) const { return pack(T{}, sums[index]); }
  EP_DEVICE Vector vector() const { return {{word(0), word(1), word(2), word(3)}}; }
};

// The ways to sum a list of rows. All give the same bits.
template <class T, bool kRoundTerms>
struct RowSum {
  const Team& team;
  char* out;
  char* const* rows;
  const float* weights;
  bool weighted;
  int count;
  int begin;
  int end;

  EP_DEVICE void by_element() const {
    using Bits = BitsOf<T>;
    EP_NO_UNROLL
    for (int at = team.lane(); at < end / int(sizeof(T)); at += kLanes) {
      Accumulator<T, 1, kRoundTerms> sum;
      EP_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        sum.template add<true>({reinterpret_cast<Bits*>(rows[i])[at]}, weights[i]);
      }
      reinterpret_cast<Bits*>(out)[at] = Bits(sum.word(0));
    }
  }

  // Exactly kTerms rows; the fewer they are, the more vectors of each are in flight.
  template <int kTerms>
  EP_DEVICE void all_at_once() const {
    constexpr int kDepth = kMostLoads / kTerms;
    EP_NO_UNROLL
    for (int at = begin + team.lane() * kVectorBytes; at < end; at += kDepth * kWarpBytes) {
      Vector values[kDepth][kTerms];
      EP_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        EP_UNROLL
        for (int step = 0; step < kDepth; ++step) {
          values[step][i] = load_vector_if(inside(at, step), rows[i] + at + step * kWarpBytes);
        }
      }
      EP_UNROLL
      for (int step = 0; step < kDepth; ++step) {
        if (!inside(at, step)) break;
        Accumulator<T, 4, kRoundTerms> sum;
        if (weighted) {
          EP_UNROLL
          for (int i = 0; i < kTerms; ++i)
            sum.template add<true>(values[step][i].words, weights[i]);
        } else {
          EP_UNROLL
          for (int i = 0; i < kTerms; ++i) sum.template add<false>(values[step][i].words, 1.0f);
        }
        store_vector(out + at + step * kWarpBytes, sum.vector());
      }
    }
  }

  // Any number of rows, with kDepth vectors of each in flight.
  template <int kDepth = 1, bool kStoresInPassing = true>
  EP_DEVICE void in_batches() const {
    constexpr int kBatch = kMostLoads / kDepth;
    EP_NO_UNROLL
    for (int at = begin + team.lane() * kVectorBytes; at < end; at += kDepth * kWarpBytes) {
      Accumulator<T, 4, kRoundTerms> sums[kDepth];
      EP_NO_UNROLL
      for (int first = 0; first < count; first += kBatch) {
        Vector values[kBatch][kDepth];
        EP_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const char* const row = rows[smaller(first + i, count - 1)] + at;
          EP_UNROLL
          for (int step = 0; step < kDepth; ++step) {
            values[i][step] = load_vector_if<true>(first + i < count && inside(at, step),
                                                   row + step * kWarpBytes);
          }
        }
        const auto add_all = [&]<bool kWeighted>() {
          EP_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            if (first + i >= count) break;
            EP_UNROLL
            for (int step = 0; step < kDepth; ++step)
              sums[step].template add<kWeighted>(values[i][step].words, weights[first + i]);
          }
        };
        weighted ? add_all.template operator()<true>() : add_all.template operator()<false>();
      }
      EP_UNROLL
      for (int step = 0; step < kDepth; ++step) {
        if (!inside(at, step)) break;
        store_vector_as<kStoresInPassing>(out + at + step * kWarpBytes, sums[step].vector());
      }
    }
  }

  template <int kTerms>
  EP_DEVICE void by_count() const {
    if constexpr (kTerms == 1) {
      all_at_once<1>();
    } else if (count == kTerms) {
      all_at_once<kTerms>();
    } else {
      by_count<kTerms - 1>();
    }
  }

  EP_DEVICE bool inside(int at, int step) const {
    return step == 0 || at + step * kWarpBytes < end;
  }
};

// Lists of up to kUsualTerms rows get code of their own. Without `weighted`, all weights are 1.
template <class T, int kUsualTerms, bool kRoundTerms>
EP_DEVICE void sum_rows(const Team& team, char* out, char* const* rows, const float* weights,
                        bool weighted, int count, Range range) {
  const RowSum<T, kRoundTerms> sum{team,     out,   rows,        weights,
                                   weighted, count, range.begin, range.end};
  if (range.end % kVectorBytes != 0) [[unlikely]] {
    sum.by_element();
  } else if (range.end - range.begin <= kWarpBytes || count > kUsualTerms || count == 0) {
    sum.in_batches();  // for one pass, cold code of its own would cost more than it saves
  } else {
    static_assert(kUsualTerms <= kMostLoads);
    sum.template by_count<kUsualTerms>();
  }
}

}  // namespace ep::platform
