// Casts each expert's rows to FP8 in transposed blocks, with a scale for each column.
#pragma once

#include "fused/fp8/strip.h"

namespace ep::fp8 {

template <class T, bool kWhole>
struct CastColumns : Kernel {
  static constexpr int kBlocksPerSm = kWhole && sizeof(T) < 4 ? 3 : 1;

  EP_ANYWHERE static int64_t tasks(const Args& args, int rows) {
    return int64_t{rows / kBlock + args.matrices} * ceil_div(args.columns, kStripColumns);
  }

  EP_DEVICE static void run(const Team& team, const Args& args) {
    const uint32_t strips = ceil_div(args.columns, kStripColumns);
    each_task(team, tasks(args, args.offsets[args.matrices]), [&](uint32_t task) {
      const int block = task / strips, expert = expert_of(team, args, block);
      if (expert < 0) return;
      const int start = args.offsets[expert], end = args.offsets[expert + 1];
      const int first = start + (block - start / kBlock - expert) * kBlock;
      if (first >= end && first != start) return;
      Strip<T, kWhole> strip;
      strip.load(team, args.from, first, end, task % strips * kStripColumns, args.columns);
      const int64_t first_line = int64_t{block} * args.columns;
      int largest[kChunk] = {};
      Values inverses;
      strip.find_largest(largest);
      EP_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        const float scale =
            platform::PackedRow::scale_for<Fp8>(largest_in<kLanesDown>(team, largest[i]));
        if (team.lane() % kLanesDown == i % kLanesDown && strip.column() + i < args.columns)
          args.to.scales[first_line + strip.column() + i] = scale;
        inverses[i] = platform::PackedRow::inverse(scale);
      }
      strip.store_transposed({args.to.data + first_line * kBlock, kBlock}, kBlock, args.columns,
                             [&](float value, int column) { return value * inverses[column]; });
    });
  }

  // The last one whose blocks start at or before it.
  EP_DEVICE static int expert_of(const Team& team, const Args& args, int block) {
    int count = 0;
    for (int first = 0; first < args.matrices; first += kLanes) {
      const int own = first + team.lane();
      count += platform::count_lanes(
          team.ballot(own < args.matrices && args.offsets[own] / kBlock + own <= block));
    }
    return count - 1;
  }
};

}  // namespace ep::fp8
