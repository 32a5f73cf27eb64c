// Both gradients of a weighted combine from one reading of the output's gradient.
#pragma once

#include "platform/gpu/rows.h"

namespace ep::platform {

template <class T>
EP_DEVICE float add_products(float sum, const Vector& first, const Vector& second) {
  EP_UNROLL
  for (int word = 0; word < 4; ++word) {
    float left[4 / sizeof(T)];
    float right[4 / sizeof(T)];
    unpack(T{}, first.words[word], left);
    unpack(T{}, second.words[word], right);
    for (int i = 0; i < int(4 / sizeof(T)); ++i) sum = fmaf(left[i], right[i], sum);
  }
  return sum;
}

// rows[i] = weights[i] * source. With `products`, also the dot product of `source` and the row
// that lies `to_partner` bytes from rows[i].
template <class T>
EP_DEVICE void weigh_row(const Team& team, const char* source, char* const* rows,
                         const float* weights, int count, Range range, float* products,
                         ptrdiff_t to_partner) {
  const int bytes = range.end;
  const bool dots = products != nullptr;
  const auto gather = [&](int i, bool is_first, float sum) {
    if (!dots) return;
    for (int distance = 1; distance < kLanes; distance *= 2) sum += team.swap(sum, distance);
    if (team.lane() == 0) products[i] = is_first ? sum : products[i] + sum;
  };
  if (bytes % kVectorBytes != 0) {
    EP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      float sum = 0;
      EP_NO_UNROLL
      for (int at = team.lane(); at < bytes / int(sizeof(T)); at += kLanes) {
        const float value = load_element<T>(source, at);
        if (dots) sum = fmaf(value, load_element<T>(rows[i] + to_partner, at), sum);
        const float weighted[4 / sizeof(T)] = {0.0f + value * weights[i]};
        reinterpret_cast<BitsOf<T>*>(rows[i])[at] = BitsOf<T>(pack(T{}, weighted));
      }
      gather(i, true, sum);
    }
    return;
  }
  constexpr int kLoads = 3;  // of each operand; with 4 the loop spills
  EP_NO_UNROLL
  for (int first = range.begin; first < bytes; first += kLoads * kWarpBytes) {
    const int at = first + team.lane() * kVectorBytes;
    const auto inside = [&](int load) { return at + load * kWarpBytes < bytes; };
    Vector values[kLoads];
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      values[load] = load_vector_if(inside(load), source + at + load * kWarpBytes);
    }
    EP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      char* const to = rows[i] + at;
      Vector partners[kLoads];
      EP_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        partners[load] = load_vector_if(dots && inside(load), to + to_partner + load * kWarpBytes);
      }
      float sum = 0;
      EP_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        keep_packed(values[load]);
        sum = add_products<T>(sum, values[load], partners[load]);
        Accumulator<T, 4, false> weighted;
        weighted.template add<true>(values[load].words, weights[i]);
        if (inside(load)) store_vector(to + load * kWarpBytes, weighted.vector());
      }
      gather(i, first == range.begin, sum);
    }
  }
}

}  // namespace ep::platform
