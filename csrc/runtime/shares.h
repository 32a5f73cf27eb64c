// Shares out a kernel's work: jobs among rounds, and slots among the warps that number them.
#pragma once

#include <algorithm>

#include "kernels/context.h"
#include "platform/runtime.h"

namespace ep {

// One round for each block if the jobs are few. Otherwise enough to even the blocks out, but no
// smaller than `least`. `jobs` may be too high.
inline int round_size(const Context& context, int jobs, int blocks, int least) {
  constexpr int kEnoughRounds = 8;
  const int most = std::min(kRoundJobs, kRoundEntries / (context.top_k + 1));
  const int share = ceil_div(jobs, blocks);
  if (share < std::min(most, kEnoughRounds / 2 * least)) return most;
  const int rounds = std::max(ceil_div(share, most), std::min(share / least, kEnoughRounds));
  return ceil_div(share, rounds);
}

// The most warps of a block that have a tally in device memory.
inline int tally_warps(int columns) {
  return std::clamp(kTallyBudget / (kMaxPlanBlocks * columns), 1, platform::kBlockWarps);
}

inline int plan_blocks(const Context& context, const DispatchArgs& args, int most) {
  const int wanted = ceil_div(args.tokens * context.top_k, kSlotsPerPlanBlock);
  return std::clamp(wanted, 1, std::min(most, kMaxPlanBlocks));
}

inline Divisor tokens_per_warp(const DispatchArgs& args, int warps) {
  return Divisor(std::max(ceil_div(args.tokens, warps), 1));
}

inline Shares planned_shares(const Context& context, const DispatchArgs& args, int blocks) {
  const int warps = tally_warps(context.columns());
  return {0, warps, tokens_per_warp(args, blocks * warps)};
}

// One block does it all, in its own memory as far as that goes.
inline Shares posted_shares(const Context& context, const DispatchArgs& args) {
  constexpr int kMostSlots = 1024;
  const int slots = args.tokens * context.top_k;
  const int tokens_per_step = std::max(platform::kLanes / context.top_k, 1);
  const int wanted = std::clamp(ceil_div(args.tokens, tokens_per_step), 1, platform::kBlockWarps);
  Shares shares;
  int used = sizeof(RowCounts);
  if (slots <= kMostSlots) {
    shares.slots_at = used;
    used += slots * sizeof(Slot);
  }
  const int rows = (kBlockBytes - used) / (context.columns() * int(sizeof(int32_t)));
  const int fitting = rows - Tallies::rows(1, 0);
  if (fitting * 4 >= wanted) shares.tallies_at = used;
  shares.warps =
      std::min(wanted, shares.tallies_at != 0 ? fitting : tally_warps(context.columns()));
  shares.tokens_per_warp = tokens_per_warp(args, shares.warps);
  return shares;
}

}  // namespace ep
