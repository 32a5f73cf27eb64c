// Brings experts' weights to their replicas, and the replicas' gradients back.
// docs/maintainers/protocol.md says why nothing is written while it is in use.
#pragma once

#include "kernels/balance.h"
#include "kernels/link_model.h"
#include "kernels/table.h"

namespace ep {

// What the three kernels have in common. The epoch stays that of the dispatch until the combine.
struct ReplicaWork {
  static constexpr int kPieceBytes = 16 << 10;

  const Team& team;
  const Context& context;
  const ReplicaArgs& args;

  EP_DEVICE bool is_off() const {
    return args.plan->status != Status::kOk || context.state->status != Status::kOk;
  }
  EP_DEVICE int all_slots() const { return context.ranks * args.slots; }
  EP_DEVICE bool holds_replica(int rank, int of_owner) const {
    bool found = false;
    each(rank * args.slots, (rank + 1) * args.slots, 1,
         [&](int slot) { found |= args.replicas[slot].owner == of_owner; });
    return found;
  }
  EP_DEVICE char* entry_of(const ReplicaArgs::Part& part, int slot) const {
    const int rank = slot / args.slots;
    return context.resolve(rank, args.memories[rank]) + part.offset +
           slot % args.slots * part.entry_bytes;
  }

  // The grid's warps share an entry's pieces. Each crosses a link `crossings` times.
  template <class Move>
  EP_DEVICE void each_piece(const ReplicaArgs::Part& part, int crossings, Move move) const {
    // A row primitive takes vectors for any multiple of 16 bytes, so those must be aligned.
    const int size = is_aligned(part) ? kPieceBytes : kPieceBytes - 4;
    each(int64_t{team.warp()} * size, part.entry_bytes, team.warps() * size, [&](int64_t at) {
      const int bytes = int(smaller<int64_t>(part.entry_bytes - at, size));
      const int step = is_aligned(part) || bytes % 16 != 0 ? bytes : bytes - 4;
      const uint64_t ticks = uint64_t(args.link_ticks * bytes * crossings);
      const uint64_t due = ticks != 0 && team.lane() == 0 ? reserve_link(*context.state, ticks) : 0;
      each(0, bytes, step, [&](int done) { move(at + done, smaller(bytes - done, step)); });
      await_link(due);
    });
  }
  EP_DEVICE static bool is_aligned(const ReplicaArgs::Part& part) {
    return (uintptr_t(part.own) | part.entry_bytes) % 16 == 0;
  }
};

template <int kNodes>
struct SendWeightsKernel {
  using Params = Launch<ReplicaArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<kNodes>();
    const ReplicaArgs& args = launch.args;
    const ReplicaWork work{team, context, args};
    if (work.is_off()) return;
    each(0, work.all_slots(), 1, [&](int slot) {
      const Replica replica = args.replicas[slot];
      each(0, replica.owner == context.rank ? args.part_count : 0, 1, [&](int number) {
        const ReplicaArgs::Part& part = args.parts[number];
        work.each_piece(part, 1, [&](int64_t at, int bytes) {
          const char* const from = part.own + replica.expert * part.entry_bytes + at;
          char* const to = work.entry_of(part, slot) + at;
          if (work.is_aligned(part)) return platform::copy_row<0>(team, from, &to, 1, {0, bytes});
          each_lane(team, bytes, [&](int byte) { to[byte] = from[byte]; });
        });
      });
    });
    if (!is_last_warp(team, context)) return;
    each_lane(team, context.ranks, [&](int peer) {
      if (work.holds_replica(peer, context.rank))
        platform::store_release(context.flags_of(peer).weights_sent(context.rank),
                                context.state->epoch);
    });
  }
};

// One block.
template <int kNodes>
struct AwaitWeightsKernel {
  using Params = Launch<ReplicaArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<kNodes>();
    const ReplicaWork work{team, context, launch.args};
    if (team.warp() != 0 || work.is_off()) return;
    const Flags flags = context.own_flags();
    const uint64_t epoch = context.state->epoch;
    // An owner that is at the combine without having sent them is refusing it.
    const Status status = await_peers(team, context, Phase::kReplicas, [&](int peer) {
      return !work.holds_replica(context.rank, peer) ||
             platform::load_acquire(flags.weights_sent(peer)) == epoch ||
             platform::load_acquire(flags.header(epoch + 1, peer).epoch) == epoch + 1;
    });
    if (status != Status::kOk && team.lane() == 0) context.state->status = status;
  }
};

// Adds to each expert's gradient those of its replicas, in f32 and in the order of their ranks.
template <class T, int kNodes>
struct AddGradientsKernel {
  using Params = Launch<ReplicaArgs>;
  static constexpr bool kSyncsGrid = false;

  // A warp's own. No rank has two replicas of an expert.
  struct Terms {
    char* rows[kMostRanksWithReplicas];
    float ones[kMostRanksWithReplicas];
  };
  static_assert(sizeof(Terms) * platform::kBlockWarps <= kBlockBytes);

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<kNodes>();
    const ReplicaArgs& args = launch.args;
    const ReplicaWork work{team, context, args};
    if (work.is_off()) return;
    Terms& terms = reinterpret_cast<Terms*>(team.block_memory())[team.warp_in_block()];
    each_lane(team, kMostRanksWithReplicas, [&](int i) { terms.ones[i] = 1.0f; });
    each(0, work.all_slots(), 1, [&](int first) {
      const Replica replica = args.replicas[first];
      if (replica.owner != context.rank) return;
      const auto each_sibling = [&](int end, auto step) {
        each(0, end, 1, [&](int slot) {
          const Replica other = args.replicas[slot];
          if (other.owner == replica.owner && other.expert == replica.expert) step(slot);
        });
      };
      int earlier = 0, count = 1;
      each_sibling(work.all_slots(), [&](int slot) { earlier += slot < first, ++count; });
      each(0, earlier == 0 ? args.part_count : 0, 1, [&](int number) {
        const ReplicaArgs::Part& part = args.parts[number];
        work.each_piece(part, count - 1, [&](int64_t at, int bytes) {
          team.sync_warp();
          if (team.lane() == 0) {
            char** row = terms.rows;
            *row = part.own + replica.expert * part.entry_bytes + at;
            each_sibling(work.all_slots(),
                         [&](int slot) { *++row = work.entry_of(part, slot) + at; });
          }
          team.sync_warp();
          platform::sum_rows<T, 2, false>(team, terms.rows[0], terms.rows, terms.ones, false, count,
                                          {0, bytes});
        });
      });
    });
  }
};

template <class T, int kNodes>
ReplicaKernels make_replica_kernels() {
  using platform::kernel_of;
  return {kernel_of<ChooseReplicasKernel<kNodes>>(),
          kernel_of<AssignReplicasKernel<kNodes>>(),
          {kernel_of<SendWeightsKernel<kNodes>>(), kernel_of<AwaitWeightsKernel<kNodes>>(),
           kernel_of<AddGradientsKernel<T, kNodes>>()}};
}

}  // namespace ep
