// The planned protocol's first kernel: gives every (token, slot) its final row on the rank that
// holds its expert.
//
// Each warp numbers a run of tokens by itself. Prefix sums over warps, blocks and ranks then turn
// those numbers into rows. No atomic decides a position, so the order never depends on timing.
#pragma once

#include "kernels/layout.h"

namespace ep {

class Planner {
 public:
  EP_DEVICE Planner(const Team& team, const Context& context, const DispatchArgs& args)
      : team_(team),
        context_(context),
        args_(args),
        tallies_(tallies_of(context)),
        slots_(args.plan->slots()),
        tokens_per_warp_(ceil_div(args.tokens, team.blocks() * tallies_.warps)) {
    if (team.warp_in_block() >= tallies_.warps) return;
    const int64_t run = tokens_per_warp_;
    const int64_t first = (team.block() * tallies_.warps + team.warp_in_block()) * run;
    first_slot_ = int(smaller<int64_t>(first, args.tokens)) * context.top_k;
    end_slot_ = int(smaller<int64_t>(first + run, args.tokens)) * context.top_k;
  }

  EP_DEVICE void run() const {
    if (team_.warp_in_block() < tallies_.warps) {
      find_homes();
      number_within_warp();
    }
    team_.sync_block();
    sum_over_warps();
    if (!team_.outlasts_others(context_.state->finished_blocks)) return;
    if (!is_fatal(context_.state->verdict)) send_counts(context_.state->epoch + 1);
    team_.sync_block();
    agree_on_layout(team_, context_, args_, tokens_per_warp_);
  }

 private:
  EP_DEVICE int32_t* own_tally() const {
    return tallies_.of_warp(team_.block(), team_.warp_in_block());
  }

  EP_DEVICE void find_homes() const {
    for (int column = team_.lane(); column < tallies_.columns; column += kLanes) {
      own_tally()[column] = 0;
    }
    for (int index = first_slot_ + team_.lane(); index < end_slot_; index += kLanes) {
      const Home home = find_home(context_, id_at(args_, index), index);
      slots_[index] = {home.expert, -1, -1, int16_t(home.rank), 0};
    }
    team_.sync_warp();
  }

  EP_DEVICE void number_within_warp() const {
    for (int first = first_slot_; first < end_slot_; first += kLanes) {
      const int index = first + team_.lane();
      const bool routed = index < end_slot_ && slots_[index].rank >= 0;
      const Slot slot = routed ? slots_[index] : Slot{};
      const auto [rows_on_rank, last] =
          routed ? find_siblings(context_, slots_, index) : Siblings{};
      const int row = take_number(team_, own_tally(), routed ? context_.expert_column(slot) : -1);
      const int arrival =
          take_number(team_, own_tally(), last == index ? context_.rank_column(slot.rank) : -1);
      if (!routed) continue;
      slots_[index].row = row;
      slots_[index].arrival = arrival;
      slots_[index].rows_on_rank = int16_t(args_.by_rank() ? 1 : rows_on_rank);
    }
  }

  EP_DEVICE void sum_over_warps() const {
    for (int column = team_.thread_in_block(); column < tallies_.columns;
         column += Team::kBlockThreads) {
      tallies_.of_block(team_.block())[column] =
          scan_column(context_, tallies_.of_warp(team_.block(), 0) + column, tallies_.warps);
    }
  }

  // The last block only.
  EP_DEVICE void send_counts(uint64_t epoch) const {
    for (int column = team_.thread_in_block(); column < tallies_.columns;
         column += Team::kBlockThreads) {
      tallies_.total()[column] =
          scan_column(context_, tallies_.of_block(0) + column, team_.blocks());
    }
    team_.sync_block();
    for (int index = team_.thread_in_block(); index < context_.ranks * tallies_.columns;
         index += Team::kBlockThreads) {
      const int column = index % tallies_.columns;
      context_.flags_of(index / tallies_.columns).counts(epoch, context_.rank)[column] =
          tallies_.total()[column];
    }
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const Tallies tallies_;
  Slot* const slots_;
  const int tokens_per_warp_;
  int first_slot_ = 0;
  int end_slot_ = 0;
};

// Adds what came before each warp to its numbers. This runs at the start of the dispatch kernel,
// so that the plan kernel's other blocks need not stay for the wait.
EP_DEVICE void finish_plan(const Team& team, const Context& context, const DispatchArgs& args) {
  const Tallies tallies = tallies_of(context);
  const int slots_per_warp = args.plan->tokens_per_warp * context.top_k;
  // Each block's first warp is left out where there are others: one of them is swapping headers.
  const int idle = platform::kBlockWarps > 1 ? team.blocks() : 0;
  if (team.warp() < idle) return;
  for (int index = (team.warp() - idle) * kLanes + team.lane(); index < args.tokens * context.top_k;
       index += (team.warps() - idle) * kLanes) {
    Slot slot = args.plan->slots()[index];
    if (slot.rank < 0) continue;
    const int warp = index / slots_per_warp;
    const auto before = [&](int column) {
      return tallies.before_rank()[column] + tallies.of_block(warp / tallies.warps)[column] +
             tallies.of_warp(0, warp)[column];
    };
    if (slot.arrival >= 0) slot.arrival += before(context.rank_column(slot.rank));
    slot.row = args.by_rank() ? slot.arrival : slot.row + before(context.expert_column(slot));
    args.plan->slots()[index] = slot;
  }
}

template <int kRanks>
struct PlanKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks>();
    Planner(team, context, launch.args).run();
  }
};

}  // namespace ep
