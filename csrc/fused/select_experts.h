// From logits to ids and weights, with a warp for each token. It also counts the load, and leaves
// each tile's sums for the losses.
#pragma once

#include "fused/scores.h"

namespace ep::router {

// Scores round to 0 and 1 long before their logits are equal, so logits break ties.
EP_DEVICE uint64_t key_of(float score, float logit) {
  return uint64_t{key_of(score)} << 32 | key_of(logit);
}

// Finds the first of the largest keys, and clears it. `topk` would leave ties to the device.
EP_DEVICE int take_best(const Team& team, uint64_t* keys, int count) {
  uint64_t own = 0;
  int place = 0;
  for (int index = team.lane(); index < count; index += kLanes) {
    const uint64_t key = keys[index];
    place = key > own ? index : place;
    own = larger(own, key);
  }
  const uint32_t high = warp_max(team, uint32_t(own >> 32));
  const uint32_t low = warp_max(team, own >> 32 == high ? uint32_t(own) : 0);
  const int best = ~warp_max(team, own == (uint64_t{high} << 32 | low) ? ~place : 0);
  if (best % kLanes == team.lane()) keys[best] = 0;
  return best;
}

struct TopTwo {
  uint32_t first = 0;
  uint32_t second = 0;

  EP_DEVICE void add(uint32_t key) {
    second = larger(second, smaller(first, key));
    first = larger(first, key);
  }
};

EP_DEVICE float log_add_exp(float a, float b) {
  return a == b ? a + logf(2.0f) : larger(a, b) + log1pf(expf(-fabsf(a - b)));
}

// The logarithm of the sum of two logits' sigmoids.
EP_DEVICE float log_sigmoids(float a, float b) {
  return log_add_exp(-log_add_exp(0, -a), -log_add_exp(0, -b));
}

// Two scores have no logit, so that of their mean breaks ties.
EP_DEVICE uint64_t rate_group(const Args& args, const uint64_t* keys) {
  TopTwo scores, logits;
  for (int member = 0; member < args.group_size.value; ++member) {
    scores.add(uint32_t(keys[member] >> 32));
    logits.add(uint32_t(keys[member]));
  }
  const float a = value_of(logits.first), b = value_of(logits.second);
  if (!args.rates_by_top2 || args.group_size.value == 1) return key_of(value_of(scores.first), a);
  return key_of(value_of(scores.first) + value_of(scores.second),
                args.is_sigmoid ? log_sigmoids(a, b) - log_sigmoids(-a, -b) : log_add_exp(a, b));
}

// Clears the keys outside the best groups.
EP_DEVICE void keep_best_groups(const Team& team, const Args& args, uint64_t* keys,
                                uint64_t* group_keys) {
  team.sync_warp();
  for_each(team, args.groups, [&](int group) {
    group_keys[group] = rate_group(args, keys + group * args.group_size.value);
  });
  EP_NO_UNROLL
  for (int taken = 0; taken < args.top_groups; ++taken) take_best(team, group_keys, args.groups);
  team.sync_warp();
  for_each(team, args.experts, [&](int expert) {
    // Without a bias the logits alone decide, since a rounded score may fall as its logit rises.
    const uint64_t key = args.bias != nullptr ? keys[expert] : uint32_t(keys[expert]);
    keys[expert] = group_keys[args.group_size.divide(expert)] == 0 ? key : 0;
  });
}

struct SelectExperts : Body<4> {
  struct Scratch {
    uint64_t* keys;
    uint64_t* group_keys;
    uint64_t* chosen;
    float* sums;

    EP_DEVICE Scratch(const Args& args, uint64_t* of_block, int warp)
        : keys(of_block + warp * args.scratch_words()),
          group_keys(keys + args.experts),
          chosen(group_keys + args.groups),
          sums(reinterpret_cast<float*>(chosen + args.top_k)) {}
  };

  // Two calls, so that the compiler knows in which memory the scratch lies.
  EP_DEVICE static void run(const Team& team, const Args& args) {
    if (args.scratch == nullptr) {
      route_tiles(team, args, reinterpret_cast<uint64_t*>(team.block_memory()));
    } else {
      route_tiles(team, args, args.scratch + team.block() * kBlockWarps * args.scratch_words());
    }
  }

  EP_DEVICE static void route_tiles(const Team& team, const Args& args, uint64_t* scratch) {
    const Scratch own(args, scratch, team.warp_in_block());
    for (int64_t tile = team.block(); tile < args.tiles(); tile += team.blocks()) {
      if (args.tile_sums != nullptr) {
        for_each(team, args.sums(), [&](int sum) { own.sums[sum] = 0; });
      }
      const int64_t first = tile % args.set_tiles * args.tile_tokens;
      const int64_t end = smaller(first + args.tile_tokens, args.set_tokens);
      for (int64_t at = first + team.warp_in_block(); at < end; at += team.block_warps()) {
        route(team, args, own, tile / args.set_tiles * args.set_tokens + at);
      }
      if (args.tile_sums != nullptr) add_up_warps(team, args, scratch, tile);
    }
  }

  EP_DEVICE static void route(const Team& team, const Args& args, const Scratch& own,
                              int64_t token) {
    int64_t* const ids = args.ids + token * args.top_k;
    float* const weights = args.weights + token * args.top_k;
    if (args.mask != nullptr && !args.mask[token]) {
      for_each(team, args.top_k, [&](int slot) {
        ids[slot] = -1;
        weights[slot] = 0;
      });
      return;
    }
    const Scores scores(team, args, token);
    choose(team, args, own, scores);

    const auto score_in = [&](int slot) { return scores.score(int(own.chosen[slot])); };
    const float divisor = args.normalizes ? sum_of(team, args.top_k, score_in) + kTiny : 1;
    for_each(team, args.top_k, [&](int slot) {
      ids[slot] = int64_t(own.chosen[slot]);
      weights[slot] = score_in(slot) / divisor * args.scale;
      if (args.load != nullptr) platform::atomic_count(args.load[own.chosen[slot]], 1);
    });
    if (args.tile_sums != nullptr) add_token(team, args, own, scores);
  }

  EP_DEVICE static void choose(const Team& team, const Args& args, const Scratch& own,
                               const Scores& scores) {
    const bool has_groups = args.top_groups < args.groups;
    for_each(team, args.experts, [&](int expert) {
      float score = has_groups || args.bias != nullptr ? scores.score(expert) : 0;
      if (args.bias != nullptr) score += args.bias[expert];
      own.keys[expert] = key_of(score, scores.logit(expert));
    });
    if (has_groups) keep_best_groups(team, args, own.keys, own.group_keys);
    EP_NO_UNROLL
    for (int slot = 0; slot < args.top_k; ++slot) {
      const int expert = take_best(team, own.keys, args.experts);
      if (slot % kLanes == team.lane()) own.chosen[slot] = expert;
    }
  }

  EP_DEVICE static void add_token(const Team& team, const Args& args, const Scratch& own,
                                  const Scores& scores) {
    float* const slots = own.sums + kExpertSums;
    team.sync_warp();
    for_each(team, args.top_k, [&](int slot) { slots[own.chosen[slot]] += 1; });
    for_each(team, args.experts,
             [&](int expert) { slots[args.experts + expert] += scores.probability(expert); });
    if (team.lane() == 0) {
      own.sums[kTokens] += 1;
      own.sums[kSquaredLogSumExps] += scores.log_sum_exp() * scores.log_sum_exp();
    }
  }

  EP_DEVICE static void add_up_warps(const Team& team, const Args& args, uint64_t* scratch,
                                     int64_t tile) {
    team.sync_block();
    EP_NO_UNROLL
    for (int sum = team.thread_in_block(); sum < args.sums(); sum += team.block_threads()) {
      float total = 0;
      EP_NO_UNROLL
      for (int warp = 0; warp < team.block_warps(); ++warp) {
        total += Scratch(args, scratch, warp).sums[sum];
      }
      args.tile_sums[tile * args.sums() + sum] = total;
    }
    team.sync_block();
  }
};

}  // namespace ep::router
