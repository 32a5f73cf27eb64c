// Casts weights to FP8 with a scale for each block, and finds out whether they have changed.
#pragma once

#include <math.h>

#include "fused/fp8/strip.h"

namespace ep::fp8 {

// A block of threads holds a block of weights, as strips.
template <class T, bool kWhole, bool kTransposes>
struct CastWeights {
  using Params = Args;
  static constexpr int kWarps = kLanes == 1 ? 1 : kBlock / kStripColumns;
  static constexpr int kBlocksPerSm = kWhole && sizeof(T) < 4 ? 3 : 1;
  static constexpr int kStrips = kBlock / kStripColumns / kWarps;  // of a warp

  EP_ANYWHERE static int64_t tasks(const Args& args, int rows) {
    return int64_t{args.matrices} * ceil_div(rows, kBlock) * ceil_div(args.columns, kBlock) *
           kWarps;
  }

  EP_DEVICE static void run(const Team& team, const Args& args) {
    if (args.changed != nullptr && *args.changed != args.stamp) return;
    const uint32_t down = ceil_div(args.rows, kBlock), across = ceil_div(args.columns, kBlock);
    Kernel::each_task(team, tasks(args, args.rows), [&](uint32_t task) {
      const uint32_t block = task / kWarps, y = block / across % down, x = block % across;
      const int64_t matrix = block / across / down, row = y * kBlock;
      const Matrix from{args.from.data + matrix * args.from.matrix_stride, args.from.row_stride};
      Strip<T, kWhole> strips[kStrips];
      int largest[kChunk] = {};
      for (int i = 0; i < kStrips; ++i) {
        const int column = x * kBlock + (team.warp_in_block() * kStrips + i) * kStripColumns;
        strips[i].load(team, from, row, args.rows, column, args.columns);
        strips[i].find_largest(largest);
      }
      const float scale = scale_of(team, largest), inverse = 1 / scale;
      if (team.thread_in_block() == 0)
        args.to.scales[kTransposes ? (matrix * across + x) * down + y : block] = scale;

      Matrix to = args.to;
      to.data += matrix * to.matrix_stride + row * (kTransposes ? 1 : to.row_stride);
      // One step of Newton's gives the quotient's bits, for a fraction of a division.
      const auto scaled = [&](float value, int) {
        const float near = value * inverse;
        return fmaf(fmaf(-near, scale, value), inverse, near);
      };
      for (const auto& strip : strips) {
        if constexpr (kTransposes) {
          strip.store_transposed(to, args.rows - row, args.columns, scaled);
        } else {
          strip.store(to, args.rows - row, args.columns, scaled);
        }
      }
    });
  }

  // A block of zeros must not divide by zero. NaN stays.
  EP_DEVICE static float scale_of(const Team& team, const int (&magnitudes)[kChunk]) {
    int* const of_warps = reinterpret_cast<int*>(team.block_memory());
    int largest = 0;
    for (const int magnitude : magnitudes) largest = larger(largest, magnitude);
    largest = largest_in<kLanes>(team, largest);
    team.sync_block();
    if (team.lane() == 0) of_warps[team.warp_in_block()] = largest;
    team.sync_block();
    for (int warp = 0; warp < kWarps; ++warp) largest = larger(largest, of_warps[warp]);
    return larger(platform::float_of(largest) / Fp8::kLargest, 0x1p-126f);
  }
};

template <class T>
struct SampleWeights : Kernel {
  EP_ANYWHERE static int64_t tasks(const Args& args, int rows) {
    return int64_t{args.matrices} * ceil_div(rows, kSampleStep);
  }

  EP_DEVICE static void run(const Team& team, const Args& args) {
    using Bits = typename Chunk<T, true>::Bits;
    const int down = ceil_div(args.rows, kSampleStep), across = ceil_div(args.columns, kSampleStep);
    each_task(team, tasks(args, args.rows), [&](uint32_t task) {
      const Bits* const row = reinterpret_cast<const Bits*>(
          args.from.row(task % down * kSampleStep) + task / down * args.from.matrix_stride);
      uint32_t* const sample = args.sample + int64_t{task} * across;
      for (int i = team.lane(); i < across; i += kLanes) {
        const uint32_t bits = row[i * kSampleStep];
        if (sample[i] != bits) sample[i] = bits, *args.changed = args.stamp;
      }
    });
  }
};

}  // namespace ep::fp8
