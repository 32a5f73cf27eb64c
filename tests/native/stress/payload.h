// The rows of one call, and what must come of them. Values are small powers of two, so sums are
// exact in any order, and a row from another token, rank or call is noticed.
#pragma once

#include <cmath>
#include <cstring>

#include "script.h"

namespace ep::test {

class Payloads {
 public:
  Payloads(const Script& script, const Step& step)
      : shape_(script.shape), dtype_(script.dtype), step_(step), trip_(script.trips[step.trip]) {}

  bool by_rank() const { return trip_.layout == Layout::kRank; }
  int row_bytes() const { return shape_.hidden * element_bytes(dtype_); }
  int travelling_bytes() const { return step_.scales.words != 0 ? shape_.hidden : row_bytes(); }

  float value(Origin at, int column) const {
    uint32_t hash = (step_.seed + at.rank * 7919 + at.token * 104729u + column) * 2654435761u;
    hash = (hash ^ hash >> 15) * 2246822519u;
    return float(1 << (hash >> 30)) * (hash >> 29 & 1 ? -1 : 1);
  }

  void write(char* row, Origin at, float factor) const {
    for (int column = 0; column < shape_.hidden; ++column) {
      const uint32_t bits = platform::bits_of(factor * value(at, column));
      if (dtype_ == DType::kFloat32) {
        reinterpret_cast<uint32_t*>(row)[column] = bits;
      } else {
        reinterpret_cast<uint16_t*>(row)[column] = uint16_t(bits >> 16);
      }
    }
  }

  float read(const char* row, int column) const {
    if (dtype_ == DType::kFloat32) return reinterpret_cast<const float*>(row)[column];
    return platform::float_of(uint32_t{reinterpret_cast<const uint16_t*>(row)[column]} << 16);
  }

  bool holds(const char* row, Origin at, float factor) const {
    return each_column([&](int column) { return read(row, column) == factor * value(at, column); });
  }
  bool is_nan(const char* row) const {
    return each_column([&](int column) { return std::isnan(read(row, column)); });
  }

  void quantize(char* row, float* scales, Origin at) const {
    const platform::Scaling scaling = step_.scales.scaling;
    for (int first = 0; first < shape_.hidden; first += scaling.block) {
      const int end = smaller(first + scaling.block, shape_.hidden);
      float largest = 0;
      for (int i = first; i < end; ++i) largest = larger(largest, std::abs(value(at, i)));
      const float scale = *scales++ = scaling.scale<platform::E4m3>(largest);
      for (int i = first; i < end; ++i)
        row[i] = char(platform::encode_fp8<platform::E4m3>(value(at, i) / scale));
    }
  }

  // `scales` is the row's first word, and the others follow at a distance of `step`.
  bool holds_quantized(const char* row, const uint32_t* scales, int64_t step, Origin at) const {
    std::vector<char> bytes(shape_.hidden);
    std::vector<float> wanted(step_.scales.words);
    quantize(bytes.data(), wanted.data(), at);
    for (int word = 0; word < std::ssize(wanted); ++word) {
      const uint32_t found = step_.scales.pack_exponents
                                 ? (scales[word / 4 * step] >> word % 4 * 8 & 0xff) << 23
                                 : scales[word * step];
      if (found != platform::bits_of(wanted[word])) return false;
    }
    return std::memcmp(row, bytes.data(), bytes.size()) == 0;
  }

  // What the experts of `rank` multiply a row by, and the row's weight.
  float factor(Origin at, int rank) const {
    return Workload::factor(by_rank() ? rank : trip_.work.expert(at));
  }
  float weight(Origin at, int rank) const {
    return by_rank() ? float(1 + rank % 2) : trip_.work.weight(at);
  }

  // A combine gives the token's values times this.
  float combined_factor(Origin at) const {
    float sum = step_.bias ? 1 : 0;
    std::vector<bool> counted(shape_.ranks());
    for (at.slot = 0; at.slot < shape_.top_k; ++at.slot) {
      if (trip_.work.expert(at) < 0) continue;
      const int rank = shape_.rank_of(trip_.work.expert(at));
      if (by_rank() && counted[rank]) continue;
      counted[rank] = true;
      sum += factor(at, rank) * (step_.weighted ? weight(at, rank) : 1);
    }
    return sum;
  }

  float square(Origin at) const {
    float sum = 0;
    for (int i = 0; i < shape_.hidden; ++i) sum += value(at, i) * value(at, i);
    return sum;
  }

 private:
  template <class Condition>
  bool each_column(Condition condition) const {
    for (int column = 0; column < shape_.hidden; ++column) {
      if (!condition(column)) return false;
    }
    return true;
  }

  const Shape& shape_;
  const DType dtype_;
  const Step& step_;
  const Trip& trip_;
};

}  // namespace ep::test
