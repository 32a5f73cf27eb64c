// Which kernels of a call have their low-latency form, and how those share out their work. Both
// forms keep to one protocol, so each rank chooses for itself, kernel by kernel.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/context.h"
#include "platform/runtime.h"
#include "runtime/scratch.h"

namespace ep::low_latency {

// Of tokens from all ranks. Just below it, these kernels lead the others by only 5%.
inline constexpr int64_t kMostBytes = 32 << 20;

inline bool suits(const Context& context, const TransferArgs& args, int row_bytes) {
  return args.is_static && args.status == Status::kOk && !context.spans_nodes &&
         context.ranks <= platform::kLanes && arrival_fields(context.top_k) <= platform::kLanes &&
         row_bytes % platform::kVectorBytes == 0 &&
         int64_t{args.capacity.arrivals} * context.row_bytes <= kMostBytes;
}

// Each warp has its own look-ups to pay for, so only half of them get a piece if that is enough.
inline Shares in_pieces(int rows, int row_bytes, int blocks, int most_loads) {
  const int loads = ceil_div(row_bytes, platform::kWarpBytes);
  const int warps = ceil_div(blocks * platform::kBlockWarps, 2);
  const int pieces = ceil_div(loads, std::clamp(ceil_div(rows * loads, warps), 1, most_loads));
  Shares shares;
  shares.pieces = Divisor(pieces);
  shares.piece_bytes = ceil_div(loads, pieces) * platform::kWarpBytes;
  shares.most_pieces = rows * pieces;
  return shares;
}

inline int sent_bytes(const Context& context, const DispatchArgs& args) {
  return context.carrying(args.scales).row_bytes;
}

inline std::optional<Shares> post_shares(const Context& context, const DispatchArgs& args,
                                         int blocks) {
  if (args.along_route || blocks < kBlocksToSpareAPlanner ||
      !suits(context, args, sent_bytes(context, args)))
    return {};
  Shares shares = in_pieces(args.tokens, context.row_bytes, blocks - 1, platform::kMostLoads);
  shares.tokens_per_warp = Divisor(platform::kLanes / context.top_k);
  shares.warps = ceil_div(args.tokens, shares.tokens_per_warp.value);
  // Two sums for each column, and a bit for each lane.
  const int64_t bytes =
      context.columns() * (2 * sizeof(int32_t) + shares.warps * platform::kLanes / 8);
  if (shares.warps > platform::kBlockWarps || context.ranks >= platform::kBlockWarps ||
      sizeof(RowCounts) + bytes > kBlockBytes)
    return {};
  return shares;
}

inline std::optional<Shares> collect_shares(const Context& context, const DispatchArgs& args,
                                            int blocks) {
  const int row_bytes = sent_bytes(context, args);
  if (args.along_route || !suits(context, args, row_bytes)) return {};
  return in_pieces(args.overlaps ? 0 : args.capacity.arrivals, row_bytes, blocks,
                   platform::kMostLoads);
}

inline bool is_plain_sum(const Context& context, const CombineArgs& args) {
  return args.sums_rows && !args.packs_sums && !args.stages_values(context.exact) &&
         suits(context, args, context.row_bytes) &&
         !(context.exact && may_need_chunks(context, args));
}

inline std::optional<Shares> stage_shares(const Context& context, const CombineArgs& args,
                                          int blocks) {
  if (!is_plain_sum(context, args)) return {};
  const int rows = args.stages_rows(context.exact) ? args.capacity.arrivals : 0;
  return in_pieces(rows, context.row_bytes, blocks, platform::kMostLoads);
}

inline std::optional<Shares> sum_shares(const Context& context, const CombineArgs& args,
                                        int blocks) {
  constexpr int kMostLoadsOfEachTerm = 2;
  if (!is_plain_sum(context, args)) return {};
  return in_pieces(args.tokens, context.row_bytes, blocks, kMostLoadsOfEachTerm);
}

}  // namespace ep::low_latency
