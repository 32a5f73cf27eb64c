// Plan: gives every (token, slot) its final row on the rank that holds its expert.
//
// Each warp numbers a run of tokens by itself. Prefix sums over warps, blocks and ranks then turn
// those numbers into rows. No atomic decides a position, so the order never depends on timing.
#pragma once

#include "kernels/signals.h"

namespace ep {

class Planner {
 public:
  EP_DEVICE Planner(const Team& team, const Context& context, const PlanArgs& args)
      : team_(team),
        context_(context),
        args_(args),
        tallies_{context.tallies, context.tally_warps, context.columns()},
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
    team_.sync_grid();
    if (team_.block() == 0) agree_with_peers();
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
      const int64_t id = args_.wide_ids ? static_cast<const int64_t*>(args_.ids)[index]
                                        : static_cast<const int32_t*>(args_.ids)[index];
      Home home{-1, -1};
      if (id >= 0 && id < context_.experts) {
        home = context_.homes[id];
      } else if (id != -1) {
        platform::atomic_max(context_.state->bad_slot_key, kNoBadSlot - index);
      }
      slots_[index] = {home.expert, -1, -1, int16_t(home.rank), 0};
    }
    team_.sync_warp();
  }

  // The next number in `column`, handed out in lane order. Lanes with column -1 get -1.
  EP_DEVICE int take_number(int column) const {
    const LaneMask same = team_.match(column);
    const int place = count_before(team_, same);
    const int taken = column >= 0 ? own_tally()[column] : 0;
    team_.sync_warp();
    if (column >= 0 && place == 0) own_tally()[column] = taken + platform::count_lanes(same);
    team_.sync_warp();
    return column >= 0 ? taken + place : -1;
  }

  EP_DEVICE void number_within_warp() const {
    for (int first = first_slot_; first < end_slot_; first += kLanes) {
      const int index = first + team_.lane();
      const bool routed = index < end_slot_ && slots_[index].rank >= 0;
      const Slot slot = routed ? slots_[index] : Slot{};
      int rows_on_rank = 0;
      int last = -1;
      const int token_start = index - index % context_.top_k;
      for (int k = 0; k < context_.top_k && routed; ++k) {
        if (slots_[token_start + k].rank != slot.rank) continue;
        ++rows_on_rank;
        last = token_start + k;
      }
      const int row = take_number(routed ? context_.expert_column(slot) : -1);
      const int arrival = take_number(last == index ? context_.rank_column(slot.rank) : -1);
      if (!routed) continue;
      slots_[index].row = row;
      slots_[index].arrival = arrival;
      slots_[index].rows_on_rank = int16_t(args_.layout == Layout::kExpert ? rows_on_rank : 1);
    }
  }

  // Replaces `rows` entries of a column by their exclusive prefix sums, and returns the total.
  EP_DEVICE int scan_column(int32_t* first, int rows) const {
    constexpr int kBatch = 16;  // loads in flight
    int sum = 0;
    for (int start = 0; start < rows; start += kBatch) {
      int counts[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        counts[i] = start + i < rows ? first[(start + i) * tallies_.columns] : 0;
      }
      for (int i = 0; i < kBatch; ++i) {
        if (start + i < rows) first[(start + i) * tallies_.columns] = sum;
        sum += counts[i];
      }
    }
    return sum;
  }

  EP_DEVICE void sum_over_warps() const {
    for (int column = team_.thread_in_block(); column < tallies_.columns;
         column += Team::kBlockThreads) {
      tallies_.of_block(team_.block())[column] =
          scan_column(tallies_.of_warp(team_.block(), 0) + column, tallies_.warps);
    }
  }

  // First block only, like the steps that it calls.
  EP_DEVICE void agree_with_peers() const {
    State& state = *context_.state;
    const uint64_t epoch = state.epoch + 1;
    const int bad_slot = kNoBadSlot - state.bad_slot_key;
    if (!is_fatal(state.verdict)) send_counts(epoch);
    team_.sync_block();
    if (team_.warp() == 0) {
      const Verdict status = bad_slot != kNoBadSlot ? Verdict::kRefused : args_.status;
      const Call call{Phase::kPlan, args_.layout, args_.weighted, 0};
      const Verdict verdict = swap_headers(
          team_, context_, {call, status, args_.align, kNoAddress, kNoAddress, kNoAddress, 0});
      if (team_.lane() == 0) {
        *args_.plan = {epoch, verdict, 0, 0, 0, 0, bad_slot, tokens_per_warp_};
        state.bad_slot_key = 0;
      }
    }
    team_.sync_block();
    if (state.verdict != Verdict::kGo) return;
    sum_over_ranks(epoch);
    team_.sync_block();
    for (int rank = team_.warp_in_block(); rank < context_.ranks; rank += platform::kBlockWarps) {
      const int padded_rows = lay_out_experts(rank);
      if (rank == context_.rank) describe_own_result(epoch, padded_rows);
    }
  }

  EP_DEVICE void send_counts(uint64_t epoch) const {
    for (int column = team_.thread(); column < tallies_.columns; column += Team::kBlockThreads) {
      tallies_.total()[column] = scan_column(tallies_.of_block(0) + column, team_.blocks());
    }
    team_.sync_block();
    for (int index = team_.thread(); index < context_.ranks * tallies_.columns;
         index += Team::kBlockThreads) {
      const int column = index % tallies_.columns;
      context_.flags_of(index / tallies_.columns).counts(epoch, context_.rank)[column] =
          tallies_.total()[column];
    }
  }

  EP_DEVICE void sum_over_ranks(uint64_t epoch) const {
    const Flags flags = context_.flags_of(context_.rank);
    for (int column = team_.thread(); column < tallies_.columns; column += Team::kBlockThreads) {
      int before = 0;
      int total = 0;
      for (int source = 0; source < context_.ranks; ++source) {
        if (source == context_.rank) before = total;
        total += flags.counts(epoch, source)[column];
      }
      tallies_.before_rank()[column] = before;
      tallies_.total()[column] = total;
    }
  }

  // Puts one rank's experts one after another, each at a multiple of that rank's `align`.
  EP_DEVICE int lay_out_experts(int rank) const {
    const int first_column = context_.first_expert[rank];
    const int experts = context_.experts_on(rank);
    const int align = context_.state->peers[rank].align;
    int end = 0;
    for (int first = 0; first < experts; first += kLanes) {
      const int expert = first + team_.lane();
      const int count = expert < experts ? tallies_.total()[first_column + expert] : 0;
      const int padded = round_up(count, align);
      const int through = inclusive_sum(team_, padded);
      const int offset = end + through - padded;
      end += team_.shuffle(through, kLanes - 1);
      if (expert >= experts) continue;
      tallies_.before_rank()[first_column + expert] += offset;
      if (rank != context_.rank) continue;
      args_.counts[expert] = count;
      args_.offsets[expert] = offset;
    }
    if (rank == context_.rank && team_.lane() == 0) args_.offsets[experts] = end;
    return end;
  }

  EP_DEVICE void describe_own_result(uint64_t epoch, int padded_rows) const {
    const Flags flags = context_.flags_of(context_.rank);
    const int column = context_.rank_column(context_.rank);
    for (int source = team_.lane(); source < context_.ranks; source += kLanes) {
      args_.rank_counts[source] = flags.counts(epoch, source)[column];
    }
    if (team_.lane() != 0) return;
    Plan& plan = *args_.plan;
    const int arrivals = tallies_.total()[column];
    plan.arrivals = arrivals;
    plan.rows = args_.layout == Layout::kExpert ? padded_rows : arrivals;
    plan.first_own_arrival = tallies_.before_rank()[column];
    plan.own_arrivals = flags.counts(epoch, context_.rank)[column];
  }

  const Team& team_;
  const Context& context_;
  const PlanArgs& args_;
  const Tallies tallies_;
  Slot* const slots_;
  const int tokens_per_warp_;
  int first_slot_ = 0;
  int end_slot_ = 0;
};

// Adds what came before each warp to its numbers. This runs at the start of the dispatch kernel,
// so that the plan kernel's other blocks need not stay for the wait.
EP_DEVICE void finish_plan(const Team& team, const Context& context, const CommonArgs& args) {
  const Tallies tallies{context.tallies, context.tally_warps, context.columns()};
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
    slot.row = args.layout == Layout::kExpert ? slot.row + before(context.expert_column(slot))
                                              : slot.arrival;
    args.plan->slots()[index] = slot;
  }
}

template <int kRanks>
struct PlanKernel {
  using Params = Launch<PlanArgs>;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks>();
    Planner(team, context, launch.args).run();
  }
};

}  // namespace ep
