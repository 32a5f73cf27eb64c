// From sums to the balancing loss and the z-loss, in one block. Both are means over the tokens, and
// 0 without any. After a sum over the ranks they are those of all ranks' tokens, and so is the mean
// of the ranks' gradients.
#pragma once

#include "fused/scores.h"

namespace ep::router {

template <bool kOfRanks>
struct Losses : Body<1> {
  static constexpr int kRowsInFlight = 16;

  EP_DEVICE static void run(const Team& team, const Args& args) {
    float sums[kExpertSums] = {};
    if (!kOfRanks) {
      add_sets(team, args, args.tile_sums, args.set_tiles, sums);
    } else if (!args.is_by_sequence) {
      add_sets(team, args, args.rank_sums, 1, sums);
    }
    EP_UNROLL
    for (float& sum : sums) sum = block_sum(team, sum);
    if (team.thread_in_block() != 0) return;

    sums[kRanks] = kOfRanks ? args.rank_sums[kRanks] : 1;
    if (kOfRanks) {
      finish(args, args.is_by_sequence ? args.rank_sums : sums);
    } else if (args.rank_sums != nullptr) {
      for (int sum = 0; sum < kExpertSums; ++sum) args.rank_sums[sum] = sums[sum];
    } else {
      finish(args, sums);
    }
  }

  // Writes the shares. The imbalance is the sum of each times the expert's summed probability.
  EP_DEVICE static void add_sets(const Team& team, const Args& args, const float* rows,
                                 int64_t set_rows, float* sums) {
    for (int64_t at = team.thread(); at < args.sets * args.experts; at += team.threads()) {
      const int64_t expert = at % args.experts;
      const float* const set = rows + at / args.experts * set_rows * args.sums();
      const int64_t places[] = {kTokens, kSquaredLogSumExps, kExpertSums + expert,
                                kExpertSums + args.experts + expert};
      float totals[4] = {};
      for (int64_t first = 0; first < set_rows; first += kRowsInFlight) {
        EP_UNROLL
        for (int step = 0; step < kRowsInFlight; ++step) {
          // A branch around the loads would make each wait for the one before it.
          const float* const row = set + smaller(first + step, set_rows - 1) * args.sums();
          EP_UNROLL
          for (int each = 0; each < 4; ++each) {
            const float value = row[places[each]];
            totals[each] += first + step < set_rows ? value : 0;
          }
        }
      }
      const auto [tokens, squares, slots, probability] = totals;
      const float share = slots / larger(tokens * args.top_k, 1.0f);
      args.losses[kShares + at] = share;
      sums[kImbalance] += share * probability;
      if (expert == 0) {
        sums[kTokens] += tokens;
        sums[kSquaredLogSumExps] += squares;
      }
      if (!kOfRanks && args.rank_sums != nullptr && !args.is_by_sequence) {
        args.rank_sums[kExpertSums + expert] = slots;
        args.rank_sums[kExpertSums + args.experts + expert] = probability;
      }
    }
  }

  EP_DEVICE static float block_sum(const Team& team, float value) {
    float* const of_warps = reinterpret_cast<float*>(team.block_memory());
    value = warp_sum(team, value);
    team.sync_block();
    if (team.lane() == 0) of_warps[team.warp_in_block()] = value;
    team.sync_block();
    return sum_of(team, team.block_warps(), [&](int warp) { return of_warps[warp]; });
  }

  EP_DEVICE static void finish(const Args& args, const float* sums) {
    const float tokens = larger(sums[kTokens], 1.0f);
    const float balance =
        args.balance_coefficient != 0 ? args.experts * sums[kImbalance] / tokens : 0;
    const float z = args.z_coefficient != 0 ? sums[kSquaredLogSumExps] / tokens : 0;
    const float total = balance * args.balance_coefficient + z * args.z_coefficient;
    args.losses[kTotal] = *args.loss = total;
    args.losses[kBalance] = balance;
    args.losses[kZ] = z;
    args.losses[kGradientFactor] = *args.loss_scale * sums[kRanks] / tokens;
    if (args.logged == nullptr) return;
    if (args.load != nullptr) args.logged[kTotal] += total;
    args.logged[kBalance] = balance;
    args.logged[kZ] = z;
  }
};

}  // namespace ep::router
