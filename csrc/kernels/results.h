// The parts of a dispatch's result that the receiver writes by itself, in either protocol.
#pragma once

#include "kernels/warp.h"

namespace ep {

inline constexpr uint8_t kNaNByte = 0xff;  // repeated, a NaN in every float type but e4m3fnuz
inline constexpr uint8_t kFp8NaNByte = platform::Fp8::kNaN | 0x80;

// Whole block.
EP_DEVICE void prefetch_route(const Team& team, const Context& context, const TransferArgs& args) {
  prefetch(team, args.arrivals,
           int64_t{args.capacity.arrivals} * arrival_fields(context.top_k) * sizeof(int32_t));
  prefetch(team, args.weights, args.weighted ? int64_t{args.capacity.rows} * sizeof(float) : 0);
}

// The row of an arrival's slot k, or -1. In rank layout slot 0 stands for the arrival's one row.
template <class Field>
EP_DEVICE int row_of_slot(const TransferArgs& args, int arrival, int k, Field field) {
  if (args.delivers_once()) return k == 0 ? arrival : -1;
  return field(k);
}

EP_DEVICE void store_slot(const Context& context, const DispatchArgs& args, int arrival, int k,
                          MetadataField entry) {
  context.fields(args, arrival)[k] = entry.value;
  if (k >= context.top_k) return;
  if (args.by_rank()) {
    const int64_t index = int64_t{arrival} * context.top_k + k;
    args.received_ids[index] = entry.value;
    if (args.weighted) args.received_weights[index] = entry.weight;
  } else if (entry.value >= 0) {
    if (args.weighted) args.received_weights[entry.value] = entry.weight;
    if (args.index != nullptr) args.index[entry.value] = arrival;
  }
}

// Where the words of a row's scales lie. Columns start at multiples of four rows, as TMA needs.
struct ScaleRow {
  uint32_t* first;
  int64_t step = 1;

  EP_DEVICE ScaleRow(const DispatchArgs& args, int row) {
    const Scales& scales = args.scales;
    const int64_t width = scales.pack_exponents ? ceil_div(scales.words, 4) : scales.words;
    first = scales.received + row * width;
    if (!scales.by_column) return;
    const int matrix_rows = args.plan->matrix_rows;
    step = round_up(matrix_rows, 4);
    first = scales.received + row / matrix_rows * width * step + row % matrix_rows;
  }
};

// Scales move in groups of four words, which is also what one word of exponents holds.
struct alignas(16) ScaleGroup {
  static constexpr int kWords = 4;
  uint32_t words[kWords] = {};

  EP_DEVICE static int per_row(const Scales& scales) { return ceil_div(scales.words, kWords); }

  EP_DEVICE static ScaleGroup load(const Scales& scales, const char* row, int group) {
    if (scales.words % kWords == 0) return reinterpret_cast<const ScaleGroup*>(row)[group];
    ScaleGroup loaded;
    for (int i = 0; i < kWords; ++i) {
      const int word = group * kWords + i;
      if (word < scales.words) loaded.words[i] = reinterpret_cast<const uint32_t*>(row)[word];
    }
    return loaded;
  }

  EP_DEVICE void store(const DispatchArgs& args, int row, int group) const {
    store(args.scales, ScaleRow(args, row), group);
  }

  EP_DEVICE void store(const Scales& scales, const ScaleRow& place, int group) const {
    const auto [first, step] = place;
    if (scales.pack_exponents) {
      first[group * step] =
          words[0] >> 23 | words[1] >> 23 << 8 | words[2] >> 23 << 16 | words[3] >> 23 << 24;
      return;
    }
    if (!scales.by_column && scales.words % kWords == 0) {
      reinterpret_cast<ScaleGroup*>(first)[group] = *this;
      return;
    }
    for (int i = 0; i < kWords; ++i) {
      if (group * kWords + i < scales.words) first[(group * kWords + i) * step] = words[i];
    }
  }
};

EP_DEVICE void fill_result_row(const Team& team, const Context& context, const DispatchArgs& args,
                               int row, uint8_t byte) {
  const uint8_t of_row = byte == kNaNByte && args.scales.words != 0 ? kFp8NaNByte : byte;
  platform::fill_row(team, context.row(args.rows.pointer, row), context.row_bytes, of_row);
  const uint32_t word = byte * 0x01010101u;
  each_lane(team, ScaleGroup::per_row(args.scales),
            [&](int group) { ScaleGroup{{word, word, word, word}}.store(args, row, group); });
}

// Zeroes the rows between experts and their weights. In a static padded layout those rows are
// surplus, and far too many to write.
EP_DEVICE void zero_padding(const Team& team, const Context& context, const DispatchArgs& args) {
  const int widest = args.plan->widest_padding;
  if (widest == 0) [[likely]]
    return;
  const int count = context.local_experts * widest;
  const Plan::Span* const spans = args.plan->spans(args.tokens * context.top_k);
  const auto padding_row = [&](int index) {
    const Plan::Span* const span = spans + index / widest;
    const int place = index % widest;
    return place < span[1].first - span->first - span->count ? span->first + span->count + place
                                                             : -1;
  };
  each_in_grid(team, args.received_weights != nullptr ? count : 0, [&](int index) {
    if (const int row = padding_row(index); row >= 0) args.received_weights[row] = 0.0f;
  });
  if (args.is_static && args.layout == Layout::kPadded) return;
  each(team.warps() - 1 - team.warp(), count, team.warps(), [&](int index) {
    if (const int row = padding_row(index); row >= 0) fill_result_row(team, context, args, row, 0);
  });
}

// Gives a static result's rows from `first_row` on no weight and no expert.
EP_DEVICE void mark_surplus(const Team& team, const Context& context, const DispatchArgs& args,
                            int first_row) {
  const int64_t width = args.by_rank() && !args.along_route ? context.top_k : 1;
  const int64_t first = first_row * width;
  each_in_grid(team, args.capacity.rows * width - first, [&](int64_t index) {
    if (args.received_weights != nullptr) args.received_weights[first + index] = 0.0f;
    if (args.received_ids != nullptr) args.received_ids[first + index] = -1;
    if (args.index != nullptr) args.index[first + index] = 0;
  });
}

// What a call gives that has failed after it returned: no rows or, along an old route, NaN.
EP_DEVICE void void_result(const Team& team, const Context& context, const DispatchArgs& args) {
  mark_surplus(team, context, args, 0);
  if (args.along_route) {
    const bool has_rows = args.rows.pointer != nullptr && !args.has_void_route();
    const int rows = !has_rows ? 0 : args.delivers_once() ? args.plan->arrivals : args.plan->rows;
    each(team.warp(), rows, team.warps(),
         [&](int row) { fill_result_row(team, context, args, row, kNaNByte); });
  } else if (args.rank_counts != nullptr) {  // or else this rank raises
    const int experts = context.local_experts;
    each_in_grid(team, larger(experts + 1, context.ranks), [&](int index) {
      if (index < experts) args.counts[index] = 0;
      if (index <= experts && !args.by_rank()) args.offsets[index] = 0;
      if (index < context.ranks) args.rank_counts[index] = 0;
    });
  }
}

}  // namespace ep
