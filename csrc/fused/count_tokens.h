// The kernel of dispatch_layout.h.
#pragma once

#include "fused/dispatch_layout.h"
#include "platform/device.h"

namespace ep {

struct CountTokens {
  using Params = DispatchLayoutArgs;
  static constexpr int kWarps = 16;
  static constexpr int kBlocksPerSm = 1;

  EP_DEVICE static void run(const platform::Team& team, const Params& args) {
    int32_t* const counts = reinterpret_cast<int32_t*>(team.block_memory());
    for (int job = team.block(); job < args.blocks(); job += team.blocks()) {
      const int node = job - args.ranks, first = (node - args.nodes) * Params::kBlockExperts;
      const int size = first < 0 ? 1 : smaller(args.experts - first, int{Params::kBlockExperts});
      for (int at = team.thread_in_block(); at < size; at += team.block_threads()) counts[at] = 0;
      team.sync_block();
      if (first < 0) {
        platform::atomic_take(counts[0], count_tokens(team, args, job, node));
      } else {
        count_slots(team, args, first, size, counts);
      }
      team.sync_block();
      int32_t* const out = node < 0    ? args.per_rank + job
                           : first < 0 ? args.per_node + node
                                       : args.per_expert + first;
      for (int at = team.thread_in_block(); at < size; at += team.block_threads()) {
        out[at] = counts[at];
      }
    }
  }

  EP_DEVICE static int expert_in(const Params& args, int64_t slot) {
    const int64_t id = args.wide_ids ? static_cast<const int64_t*>(args.ids)[slot]
                                     : static_cast<const int32_t*>(args.ids)[slot];
    return id >= 0 && id < args.experts ? int(id) : -1;
  }

  // This thread's share of those for `node`, or if that is negative, for `rank`.
  EP_DEVICE static int count_tokens(const platform::Team& team, const Params& args, int rank,
                                    int node) {
    int count = 0;
    for (int64_t token = team.thread_in_block(); token < args.tokens;
         token += team.block_threads()) {
      bool goes = false;
      for (int slot = 0; slot < args.top_k; ++slot) {
        const int expert = expert_in(args, token * args.top_k + slot);
        const int owner = args.local_experts.divide(larger(expert, 0));
        goes |= expert >= 0 && (node < 0 ? owner == rank : args.node_of_rank[owner] == node);
      }
      if (node < 0) args.in_rank[token * args.ranks + rank] = goes;
      count += goes;
    }
    return count;
  }

  EP_DEVICE static void count_slots(const platform::Team& team, const Params& args, int first,
                                    int size, int32_t* counts) {
    const int64_t slots = args.tokens * args.top_k;
    for (int64_t slot = team.thread_in_block(); slot < slots; slot += team.block_threads()) {
      const int at = expert_in(args, slot) - first;
      if (at >= 0 && at < size) platform::atomic_take(counts[at], 1);
    }
  }
};

}  // namespace ep
