// The two kernels before the plan of a call that has replicas. The first exchanges the counts of
// the real experts, and chooses the replicas. The second gives each slot the id that is to compute
// it.
#pragma once

#include "kernels/network/links.h"
#include "kernels/plan.h"

namespace ep {

template <int kNodes>
struct ChooseReplicasKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<kNodes>();
    const DispatchArgs& args = launch.args;
    const Handshake handshake(team, context, args, Phase::kPlan);
    if (handshake.is_off()) return;
    const Numbering numbering = Numbering::of_grid(context, launch);
    const Planner planner(team, context, args, handshake, numbering);
    planner.number();
    if (!team.outlasts_others(context.state->finished_blocks)) return;
    planner.send_counts();
    if (team.warp_in_block() == 0) planner.write_headers(true);
    each_in_block(team, context.ranks * args.balancing.slots,
                  [&](int slot) { args.balancing.replicas[slot] = {}; });
    team.sync_block();
    const Status status = planner.agree</*kLaysOut=*/false>();
    if (team.warp_in_block() == 0) handshake.conclude(status);
    if (status != Status::kOk) return;

    // Before replicas take some of the rows.
    const int32_t* const own_rows = numbering.tallies.total() + context.first_expert[context.rank];
    each_in_block(team, args.expert_load != nullptr ? context.local_experts : 0, [&](int expert) {
      platform::atomic_count(args.expert_load[expert], own_rows[expert]);
    });
    team.sync_block();
    const ReplicaPlanner chooser{args.balancing, context.ranks, context.first_expert,
                                 numbering.tallies.total(),
                                 reinterpret_cast<int32_t*>(team.block_memory())};
    const int from_end = team.block_threads() - 1 - team.thread_in_block();
    each(from_end, context.nodes, team.block_threads(), [&](int node) {
      chooser.run([&](int rank) { return kNodes == 1 || context.network->node_of[rank] == node; });
    });
  }
};

template <int kNodes>
struct AssignReplicasKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<kNodes>();
    const DispatchArgs& args = launch.args;
    if (context.state->status != Status::kOk) return;
    const Numbering numbering = Numbering::of_grid(context, launch);
    const int slots = context.ranks * args.balancing.slots;
    each_in_grid(team, args.tokens * context.top_k, [&](int index) {
      const Slot own = numbering.slots[index];
      int id = int(args.id_at(index));
      if (own.rank >= 0) {
        if (args.physical_ids != nullptr) id = args.physical_ids[id];
        const int column = context.expert_column(own);
        const int row = own.row + numbering.tallies.before_rank()[column] +
                        numbering.before(context.by_top_k.divide(index), column);
        each(0, row < numbering.tallies.total()[column] ? 0 : slots, 1, [&](int slot) {
          const Replica replica = args.balancing.replicas[slot];
          if (replica.owner == own.rank && replica.expert == own.expert &&
              uint32_t(row - replica.first_row) < uint32_t(replica.rows)) {
            id = context.experts - slots + slot;
          }
        });
      }
      args.balancing.ids[index] = id;
    });
  }
};

}  // namespace ep
