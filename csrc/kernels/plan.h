// Gives every (token, slot) its final row on the rank that holds its expert, in both protocols.
//
// Each warp numbers a run of tokens by itself. Prefix sums over warps, blocks and ranks then turn
// those numbers into rows. No atomic decides a position, so the order never depends on timing.
#pragma once

#include "kernels/layout.h"

namespace ep {

// Slots as their warps have numbered them.
struct Numbering {
  Tallies tallies;
  Slot* slots;
  Divisor tokens_per_warp;

  // In device memory, where the next kernel finds it.
  EP_DEVICE static Numbering of_grid(const Context& context, const Launch<DispatchArgs>& launch) {
    return {{context.tallies, kMaxPlanBlocks, launch.shares.warps, context.columns()},
            launch.args.plan->slots(),
            launch.shares.tokens_per_warp};
  }

  EP_DEVICE static Numbering of_block(const Team& team, const Context& context,
                                      const Launch<DispatchArgs>& launch) {
    const Shares& shares = launch.shares;
    auto* const tallies = reinterpret_cast<int32_t*>(team.block_memory() + shares.tallies_at);
    auto* const slots = reinterpret_cast<Slot*>(team.block_memory() + shares.slots_at);
    return {
        {shares.tallies_at != 0 ? tallies : context.tallies, 1, shares.warps, context.columns()},
        shares.slots_at != 0 ? slots : launch.args.plan->slots(),
        shares.tokens_per_warp};
  }

  // The slots in that column that this rank has before the token's warp.
  EP_DEVICE int before(int token, int column) const {
    const int warp = tokens_per_warp.divide(token);
    const int in_block = tallies.of_warp(0, warp)[column];
    return tallies.blocks == 1 ? in_block
                               : in_block + tallies.of_block(warp / tallies.warps)[column];
  }

  // Whole block, once the ranks are laid out. The first warp has other work.
  EP_DEVICE void finish_in_block(const Team& team, const Context& context,
                                 const DispatchArgs& args) const {
    constexpr int kExcused = platform::kBlockWarps > 1 ? kLanes : 0;
    if (team.thread_in_block() < kExcused) return;
    each(team.thread_in_block() - kExcused, args.tokens * context.top_k,
         team.block_threads() - kExcused, [&](int index) { finish(context, args, index); });
  }

  // The same for one slot.
  EP_DEVICE void finish(const Context& context, const DispatchArgs& args, int index) const {
    Slot slot = slots[index];
    if (slot.rank >= 0) {
      const int token = context.by_top_k.divide(index);
      const auto start = [&](int column) {
        return tallies.before_rank()[column] + before(token, column);
      };
      if (slot.arrival >= 0) slot.arrival += start(context.rank_column(slot.rank));
      slot.row = args.by_rank() ? slot.arrival : slot.row + start(context.expert_column(slot));
    }
    args.plan->slots()[index] = slot;
  }
};

// One thread.
EP_DEVICE void name_plan(Plan& plan, uint64_t epoch, int bad_slot) {
  plan.id = epoch;
  plan.bad_slot = bad_slot;
  plan.unused = 0;
}

EP_DEVICE bool names_expert(const Context& context, const DispatchArgs& args, int64_t id) {
  return uint64_t(id) < uint64_t(context.experts - context.ranks * args.balancing.slots);
}

// Where the expert of slot `index` is served, or -1. An id that names none sets `bad`.
EP_DEVICE ExpertLocation locate(const Context& context, const DispatchArgs& args, int index,
                                int64_t id, bool may_be_masked, bool& bad) {
  if (names_expert(context, args, id)) {
    const int physical = args.physical_ids != nullptr ? args.physical_ids[id] : int(id);
    return may_be_masked ? locate_active(context, args, physical) : context.locations[physical];
  }
  if (id != -1) {
    platform::atomic_max(context.state->bad_slot_key, kNoBadSlot - index);
    bad = true;
  }
  return {-1, -1};
}

// Each step is for a whole block. One block numbers, or all do; the first does the rest.
class Planner {
 public:
  EP_DEVICE Planner(const Team& team, const Context& context, const DispatchArgs& args,
                    const Handshake& handshake, const Numbering& numbering)
      : team_(team),
        context_(context),
        args_(args),
        handshake_(handshake),
        numbering_(numbering),
        tallies_(numbering.tallies),
        slots_(numbering.slots) {}

  EP_DEVICE static void prefetch_tables(const Team& team, const Context& context,
                                        const DispatchArgs& args) {
    const int experts = context.experts - context.ranks * args.balancing.slots;
    prefetch(team, args.physical_ids, args.physical_ids != nullptr ? experts * sizeof(int32_t) : 0);
    prefetch(team, context.locations, context.experts * sizeof(ExpertLocation));
    prefetch(team, context.first_expert, (context.ranks + 1) * sizeof(int32_t));
    prefetch_segments(team, context);
  }

  // True if some slot of this block names no expert.
  EP_DEVICE bool number() const {
    bool bad = false;
    if (team_.warp_in_block() < tallies_.warps) {
      const int64_t run = numbering_.tokens_per_warp.value;
      const int64_t first = (team_.block() * tallies_.warps + team_.warp_in_block()) * run;
      const int first_slot = int(smaller<int64_t>(first, args_.tokens)) * context_.top_k;
      const int end_slot = int(smaller<int64_t>(first + run, args_.tokens)) * context_.top_k;
      bad = locate_experts(first_slot, end_slot);
      number_within_warp(first_slot, end_slot);
    }
    bad = team_.any_in_block(bad);
    each_in_block(team_, tallies_.columns, [&](int column) {
      tallies_.of_block(team_.block())[column] =
          scan_column(context_, tallies_.of_warp(team_.block(), 0) + column, tallies_.warps);
    });
    return bad;
  }

  // Each thread keeps the columns that it had in `number`, so no sync is needed since then.
  EP_DEVICE void send_counts() const {
    each_in_block(team_, tallies_.columns, [&](int column) {
      int32_t* const by_block = tallies_.of_block(0) + column;
      const int total =
          tallies_.blocks == 1 ? *by_block : scan_column(context_, by_block, team_.blocks());
      for (int index = 0; index < count_neighbours(context_); ++index) {
        const int peer = neighbour(context_, index);
        if (is_avoided(context_, peer)) continue;
        context_.flags_of(peer).counts(handshake_.epoch(), context_.rank)[column] = total;
      }
    });
  }

  // One warp. `suspect` saves a load when it is known that all slots are good.
  EP_DEVICE void write_headers(bool suspect) const {
    const int bad_slot = suspect ? kNoBadSlot - context_.state->bad_slot_key : kNoBadSlot;
    if (bad_slot == kNoBadSlot) [[likely]] {
      handshake_.write_headers(args_.status, args_.refusal);
    } else {
      handshake_.write_headers(Status::kRefused,
                               {0, Cause::kExpert, args_.id_at(bad_slot), bad_slot});
    }
    team_.sync_warp();
    if (team_.lane() != 0) return;
    context_.state->bad_slot_key = 0;
    name_plan(*args_.plan, handshake_.epoch(), bad_slot);
  }

  // After a sync. Meets the peers, and lays out the rows. Only the first warp learns of an
  // overflow.
  template <bool kLaysOut = true>
  EP_DEVICE Status agree() const {
    const RowLayout layout(team_, context_, args_, handshake_, tallies_);
    const bool leads = team_.warp_in_block() == 0;
    Status status = leads ? handshake_.meet() : Status::kOk;
    if (team_.any_in_block(status != Status::kOk)) [[unlikely]]
      return leads ? status : Status::kLost;
    platform::admit_next_kernel();
    layout.sum_over_ranks();
    if (leads) status = handshake_.judge();
    if (team_.any_in_block(status != Status::kOk)) [[unlikely]]
      return leads ? status : Status::kRefused;
    if (!kLaysOut) return Status::kOk;
    layout.lay_out_ranks();
    team_.sync_block();
    return leads && args_.is_static ? layout.check_capacities() : Status::kOk;
  }

 private:
  EP_DEVICE int32_t* own_tally() const {
    return tallies_.of_warp(team_.block(), team_.warp_in_block());
  }

  EP_DEVICE bool locate_experts(int first_slot, int end_slot) const {
    each_lane(team_, tallies_.columns, [&](int column) { own_tally()[column] = 0; });
    bool bad = false;
    each(first_slot + team_.lane(), end_slot, kLanes, [&](int index) {
      const ExpertLocation location =
          locate(context_, args_, index, args_.id_at(index), context_.masks, bad);
      slots_[index] = {location.expert, -1, -1, int16_t(location.rank), 0};
    });
    team_.sync_warp();
    return bad;
  }

  // The slots of one token on one rank.
  struct Siblings {
    int count = 0;
    bool is_last = false;
  };

  EP_DEVICE Siblings find_siblings(int index, int rank, LaneMask same_rank) const {
    const int k = index - context_.by_top_k.divide(index) * context_.top_k;
    if (context_.top_k <= kLanes) [[likely]] {
      const LaneMask token = ~LaneMask{0} >> (sizeof(LaneMask) * 8 - context_.top_k);
      const LaneMask lanes = same_rank & token << (team_.lane() - k);
      return {platform::count_lanes(lanes), platform::highest_lane(lanes) == team_.lane()};
    }
    Siblings siblings;
    each(index - k, index - k + context_.top_k, 1, [&](int other) {
      if (slots_[other].rank == rank) siblings = {siblings.count + 1, other == index};
    });
    return siblings;
  }

  EP_DEVICE void number_within_warp(int first_slot, int end_slot) const {
    // Whole tokens at a time, if they fit.
    const int step =
        context_.top_k <= kLanes ? context_.by_top_k.divide(kLanes) * context_.top_k : kLanes;
    each(first_slot, end_slot, step, [&](int first) {
      const int index = first + team_.lane();
      const Slot slot =
          team_.lane() < step && index < end_slot ? slots_[index] : Slot{0, 0, 0, -1, 0};
      const bool routed = slot.rank >= 0;
      const LaneMask same_rank = match(team_, team_.ballot(routed), slot.rank, context_.ranks);
      const LaneMask same_expert =
          match(team_, same_rank, slot.expert, context_.most_local_experts);
      const Siblings siblings = routed ? find_siblings(index, slot.rank, same_rank) : Siblings{};
      const int row =
          take_number(team_, own_tally(), routed ? context_.expert_column(slot) : -1, same_expert);
      const int arrival =
          take_number(team_, own_tally(), siblings.is_last ? context_.rank_column(slot.rank) : -1,
                      same_rank & team_.ballot(siblings.is_last));
      if (!routed) return;
      slots_[index].row = row;
      slots_[index].arrival = arrival;
      slots_[index].rows_on_rank = int16_t(args_.by_rank() ? 1 : siblings.count);
    });
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const Handshake& handshake_;
  const Numbering& numbering_;
  const Tallies& tallies_;
  Slot* const slots_;
};

// The planned protocol's first kernel. The second finishes the slots, so that this one's other
// blocks need not stay for the wait.
template <int kRanks, int kNodes = 1>
struct PlanKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks>().template across<kNodes>();
    const DispatchArgs& args = launch.args;
    Planner::prefetch_tables(team, context, args);
    const Handshake handshake(team, context, args, Phase::kPlan);
    Status status = handshake.previous_status();
    if (!handshake.is_off()) {
      const Numbering numbering = Numbering::of_grid(context, launch);
      const Planner planner(team, context, args, handshake, numbering);
      planner.number();
      if (!team.outlasts_others(context.state->finished_blocks)) return;
      planner.send_counts();
      if (team.warp_in_block() == 0) planner.write_headers(true);
      team.sync_block();
      status = planner.agree();
      if (team.warp_in_block() == 0) handshake.conclude(status);
    } else if (team.block() != 0) {
      return;
    }
    if (team.warp_in_block() != 0) return;
    if (goes_ahead(status)) status = Status::kOk;
    if (team.lane() == 0) args.plan->status = status;
    if (!args.is_static) report(team, context, args, status);
  }

 private:
  // One warp. The host sizes the result from this.
  EP_DEVICE static void report(const Team& team, const Context& context, const DispatchArgs& args,
                               Status status) {
    Mailbox& mailbox = *context.mailbox;
    if (team.lane() == 0) mailbox.plan = *args.plan;
    if (status == Status::kOk) {
      each_lane(team, context.local_experts,
                [&](int expert) { mailbox.counts()[expert] = args.counts[expert]; });
      if (context.can_overflow()) {
        team.sync_warp();  // for the new epoch
        const int most = most_of_any_rank(team, context, [](Space space) { return space.tokens; });
        if (team.lane() == 0) mailbox.most_tokens = most;
      }
    }
    report_status(team, context, status);
  }
};

}  // namespace ep
