// Casts rows to FP8 with a scale for each block of columns, and back.
#pragma once

#include "fused/fp8/chunk.h"

namespace ep::fp8 {

// A warp takes one block of several rows.
template <class T, bool kWhole, bool kToFp8>
struct CastRows : Kernel {
  static constexpr int kAcross = smaller(kLanes, kBlock / kChunk);  // lanes
  static constexpr int kChunks = kBlock / kChunk / kAcross;         // that a lane has of a row
  static constexpr int kOwnRows = 4, kRows = kOwnRows * kLanes / kAcross;
  using Source = Chunk<std::conditional_t<kToFp8, T, Fp8>, kWhole>;
  using Result = Chunk<std::conditional_t<kToFp8, Fp8, T>, kWhole>;

  EP_ANYWHERE static int64_t tasks(const Args& args, int rows) {
    return int64_t{ceil_div(rows, kRows)} * ceil_div(args.columns, kBlock);
  }

  EP_DEVICE static void run(const Team& team, const Args& args) {
    const int start = args.offsets[0], end = args.offsets[args.matrices];
    const uint32_t blocks = ceil_div(args.columns, kBlock);
    each_task(team, tasks(args, end - start), [&](uint32_t task) {
      const int first = start + task / blocks * kRows + team.lane() / kAcross * kOwnRows;
      const int block = task % blocks;
      const int column = block * kBlock + team.lane() % kAcross * kChunks * kChunk;
      Source chunks[kOwnRows][kChunks];
      float scales[kOwnRows];
      EP_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        const int row = smaller(first + i, end - 1);
        for (int c = 0; c < kChunks; ++c)
          chunks[i][c].load(args.from.row(row), column + c * kChunk, args.columns);
        if (!kToFp8) scales[i] = args.from.scale(row, block);
      }
      EP_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        Values values[kChunks];
        for (int c = 0; c < kChunks; ++c) chunks[i][c].unpack(values[c]);
        if (kToFp8) scales[i] = scale_of(team, values);
        if (first + i >= end) continue;
        if (kToFp8 && team.lane() % kAcross == 0) args.to.scale(first + i, block) = scales[i];
        const float factor = kToFp8 ? platform::PackedRow::inverse(scales[i]) : scales[i];
        for (int c = 0; c < kChunks; ++c) {
          Result::of([&](int at) {
            return values[c][at] * factor;
          }).store(args.to.row(first + i), column + c * kChunk, args.columns);
        }
      }
    });
  }

  EP_DEVICE static float scale_of(const Team& team, const Values (&values)[kChunks]) {
    int largest = 0;
    EP_UNROLL
    for (int i = 0; i < kChunks * kChunk; ++i)
      largest = larger(largest, magnitude_of(values[i / kChunk][i % kChunk]));
    return platform::PackedRow::scale_for<Fp8>(largest_in<kAcross>(team, largest));
  }
};

}  // namespace ep::fp8
