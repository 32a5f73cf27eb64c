// The cast to FP8 for CUDA and HIP. A lane turns 16 elements into one vector, and neighbouring
// lanes find their block's scale. Shapes that do not divide so go element by element.
#pragma once

#include "platform/gpu/rows.h"

namespace ep::platform {

// Whether blocks fall on lanes, and so never straddle two pieces of a row.
EP_DEVICE bool casts_in_pieces(int elements, Scaling scaling) {
  const int block = scaling.block;
  return elements % kVectorBytes == 0 && block >= kVectorBytes && block <= kWarpBytes &&
         (block & (block - 1)) == 0;
}

inline constexpr int kCastSteps = 4;  // vectors stored at once

EP_DEVICE int cast_piece_elements(int elements, Scaling scaling) {
  return casts_in_pieces(elements, scaling) ? kCastSteps * kWarpBytes : elements;
}

EP_DEVICE float largest_of_lanes(const Team& team, float value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = fmaxf(value, team.swap(value, distance));
  }
  return value;
}

template <class Value>
EP_DEVICE Vector pack_fp8_vector(Value value) {
  Vector packed;
  EP_UNROLL
  for (int at = 0; at < kVectorBytes; at += 4) {
    packed.words[at / 4] =
        pack_fp8(value(at), value(at + 1)) | pack_fp8(value(at + 2), value(at + 3)) << 16;
  }
  return packed;
}

template <class T>
EP_DEVICE Vector cast_vector(const Team& team, const Vector (&loaded)[sizeof(T)], Scaling scaling,
                             float& scale) {
  constexpr int kPerWord = 4 / sizeof(T);
  float values[kVectorBytes / kPerWord][kPerWord];
  float largest = 0;
  EP_UNROLL
  for (int word = 0; word < kVectorBytes / kPerWord; ++word) {
    unpack(T{}, loaded[word / 4].words[word % 4], values[word]);
    for (const float value : values[word]) largest = fmaxf(largest, fabsf(value));
  }
  scale = scaling.scale<Fp8>(largest_of_lanes(team, largest, scaling.block / kVectorBytes));
  const float inverse = 1.0f / scale;
  return pack_fp8_vector([&](int at) { return values[at / kPerWord][at % kPerWord] * inverse; });
}

template <class T>
EP_DEVICE void cast_by_element(const Team& team, const char* source, char* const* destinations,
                               int count, int elements, Scaling scaling, float* scales) {
  EP_NO_UNROLL
  for (int first = 0; first < elements; first += scaling.block, ++scales) {
    const int end = smaller(first + scaling.block, elements);
    float largest = 0;
    EP_NO_UNROLL
    for (int at = first + team.lane(); at < end; at += kLanes) {
      largest = fmaxf(largest, fabsf(load_element<T>(source, at)));
    }
    const float scale = scaling.scale<Fp8>(largest_of_lanes(team, largest, kLanes));
    if (team.lane() == 0) *scales = scale;
    EP_NO_UNROLL
    for (int at = first + team.lane(); at < end; at += kLanes) {
      const char code = char(pack_fp8(load_element<T>(source, at) * (1.0f / scale), 0.0f));
      EP_NO_UNROLL
      for (int i = 0; i < count; ++i) destinations[i][at] = code;
    }
  }
}

template <class T>
EP_DEVICE void cast_row(const Team& team, const char* source, char* const* destinations, int count,
                        Range range, Scaling scaling, float* scales) {
  const int elements = range.end;
  if (!casts_in_pieces(elements, scaling)) {
    return cast_by_element<T>(team, source, destinations, count, elements, scaling, scales);
  }
  constexpr int kSize = sizeof(T);
  constexpr int kSteps = kCastSteps;
  constexpr int kBatch = 4 / kSize;  // vectors made from one batch of loads
  const int block_bits = highest_lane(scaling.block);
  EP_NO_UNROLL
  for (int first = range.begin; first < elements; first += kSteps * kWarpBytes) {
    const auto place = [&](int step) {
      return first + step * kWarpBytes + team.lane() * kVectorBytes;
    };
    Vector packed[kSteps] = {};
    EP_UNROLL
    for (int batch = 0; batch < kSteps; batch += kBatch) {
      if (first + batch * kWarpBytes >= elements) break;
      Vector loaded[kBatch][kSize] = {};
      EP_UNROLL
      for (int i = 0; i < kBatch * kSize; ++i) {
        const int at = place(batch + i / kSize);
        if (at < elements)
          loaded[i / kSize][i % kSize] =
              load_input_vector(source + at * kSize + i % kSize * kVectorBytes);
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int at = place(batch + i);
        float scale;
        packed[batch + i] = cast_vector<T>(team, loaded[i], scaling, scale);
        if (at < elements && (at & (scaling.block - 1)) == 0) scales[at >> block_bits] = scale;
      }
    }
    EP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      EP_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (place(step) < elements) store_vector(destinations[i] + place(step), packed[step]);
      }
    }
  }
}

}  // namespace ep::platform
