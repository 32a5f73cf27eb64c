// Eight elements of a row, as a lane holds them.
#pragma once

#include "fused/fp8/casts.h"
#include "platform/device.h"

namespace ep::fp8 {

using platform::Fp8, platform::kLanes, platform::Team;

inline constexpr int kChunk = 8;
using Values = float[kChunk];

// With `kWhole`, all chunks are aligned, and none straddles the end of a row.
template <class T, bool kWhole>
struct Chunk {
  static constexpr int kSize = sizeof(T), kPerWord = 4 / kSize, kWords = kChunk / kPerWord;
  using Bits =
      std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;
  struct __attribute__((may_alias, aligned(smaller(4 * kWords, 16)))) Words {
    uint32_t of[kWords];
  };
  Words words{};

  // The elements from `end` on are zeros.
  EP_DEVICE void load(const char* row, int column, int end) {
    const char* const from = row + column * kSize;
    if (kWhole && column < end) words = *reinterpret_cast<const Words*>(from);
    EP_UNROLL
    for (int i = 0; !kWhole && i < kChunk; ++i) {
      const uint32_t bits = column + i < end ? reinterpret_cast<const Bits*>(from)[i] : 0;
      words.of[i / kPerWord] |= bits << 8 * kSize * (i % kPerWord);
    }
  }

  EP_DEVICE void store(char* row, int column, int end) const {
    char* const to = row + column * kSize;
    if (kWhole && column < end) *reinterpret_cast<Words*>(to) = words;
    EP_UNROLL
    for (int i = 0; !kWhole && i < kChunk; ++i) {
      if (column + i < end)
        reinterpret_cast<Bits*>(to)[i] = Bits(words.of[i / kPerWord] >> 8 * kSize * (i % kPerWord));
    }
  }

  EP_DEVICE void unpack(Values& values) const {
    EP_UNROLL
    for (int word = 0; word < kWords; ++word) {
      float own[kPerWord];
      platform::unpack(T{}, words.of[word], own);
      for (int i = 0; i < kPerWord; ++i) values[word * kPerWord + i] = own[i];
    }
  }

  template <class Value>
  EP_DEVICE static Chunk of(Value value) {
    Chunk chunk;
    EP_UNROLL
    for (int word = 0; word < kWords; ++word) {
      float own[kPerWord];
      for (int i = 0; i < kPerWord; ++i) own[i] = value(word * kPerWord + i);
      chunk.words.of[word] = platform::pack(T{}, own);
    }
    return chunk;
  }
};

// Their order is that of the magnitudes, and NaN is the largest.
EP_DEVICE int magnitude_of(float value) { return int(platform::bits_of(value) & 0x7fffffff); }

// Of so many neighbouring lanes.
template <int kGroup>
EP_DEVICE int largest_in(const Team& team, int magnitude) {
  EP_UNROLL
  for (int distance = 1; distance < kGroup; distance *= 2)
    magnitude = larger(magnitude, team.shuffle(magnitude, team.lane() ^ distance));
  return magnitude;
}

struct Kernel {
  using Params = Args;
  static constexpr int kWarps = 4;
  static constexpr int kBlocksPerSm = 4;

  // A block's warps take neighbouring tasks, which lie side by side in memory.
  template <class Step>
  EP_DEVICE static void each_task(const Team& team, int64_t tasks, Step step) {
    EP_NO_UNROLL
    for (int64_t task = team.block() * team.block_warps() + team.warp_in_block(); task < tasks;
         task += team.warps()) {
      step(uint32_t(task));
    }
  }
};

}  // namespace ep::fp8
