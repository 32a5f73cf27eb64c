// Combine: each token's source pulls one row from every rank that the token went to, and adds them.
//
// A rank with several rows of a token first adds them into its staging area. A lone row is read
// where it lies, if peers can see it, and weighted and rounded as staging would have done.
#pragma once

#include "kernels/signals.h"

namespace ep {

template <int kRanks, class T, int kHidden>
struct CombineKernel {
  using Params = Launch<CombineArgs>;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks, kHidden* int(sizeof(T)), kHidden>();
    const CombineArgs& args = launch.args;
    const bool all_in_place =
        args.layout == Layout::kRank && args.rows.address != kNoAddress && !args.weighted;
    if (args.status == Verdict::kGo && !all_in_place) {
      stage_arrivals(team, context, args);
      team.sync_grid();
    }
    if (!begin_transfer(team, context, args, Phase::kCombineStart, args.status)) return;
    sum_tokens(team, context, args);
    end_transfer(team, context, Phase::kCombineEnd);
  }

 private:
  static constexpr int kUsualRanks = kRanks != 0 ? kRanks : 8;
  static constexpr int kUsualRowsOnRank = 4;

  EP_DEVICE static void stage_arrivals(const Team& team, const Context& context,
                                       const CombineArgs& args) {
    const Plan plan = *args.plan;
    const auto add_row = [&](RowList& list, int row) {
      append(team, list, row >= 0 ? context.row(args.rows.pointer, row) : nullptr,
             row >= 0 && args.weighted ? args.weights[row] : 1.0f);
    };
    for (int arrival = team.warp(); arrival < plan.arrivals; arrival += team.warps()) {
      RowList terms = start_list(team, context);
      if (args.layout == Layout::kRank) {
        add_row(terms, team.lane() == 0 ? arrival : -1);
      } else {
        const int32_t* const rows = args.arrivals + int64_t{arrival} * (context.top_k + 1);
        for (int first = 0; first < context.top_k; first += kLanes) {
          const int k = first + team.lane();
          add_row(terms, k < context.top_k ? rows[k] : -1);
        }
      }
      const bool own =
          arrival >= plan.first_own_arrival && arrival < plan.first_own_arrival + plan.own_arrivals;
      if (terms.size > 1 || (args.rows.address == kNoAddress && !own)) {
        platform::sum_rows<T, kUsualRowsOnRank, false>(
            team, context.row(args.staging.pointer, arrival), terms.rows, terms.weights,
            args.weighted, terms.size, context.hidden);
      } else if (args.weighted && team.lane() == 0) {
        reinterpret_cast<float*>(args.notes.pointer)[arrival] = terms.weights[0];
      }
    }
  }

  // Adds the bias, then the ranks in the order of their last slots.
  EP_DEVICE static void sum_tokens(const Team& team, const Context& context,
                                   const CombineArgs& args) {
    int crossings = 0;
    for (int token = team.warp(); token < args.tokens; token += team.warps()) {
      const Slot* const slots = args.plan->slots() + token * context.top_k;
      RowList terms = start_list(team, context);
      if (args.bias != nullptr) {
        append(team, terms, team.lane() == 0 ? context.row(args.bias, token) : nullptr);
      }
      for (int first = 0; first < context.top_k; first += kLanes) {
        const int k = first + team.lane();
        const char* row = nullptr;
        float weight = 1.0f;
        if (k < context.top_k && slots[k].arrival >= 0) {
          const Slot slot = slots[k];
          const Peer& peer = context.state->peers[slot.rank];
          const bool in_place = slot.rows_on_rank == 1 && peer.rows != nullptr;
          row =
              in_place ? context.row(peer.rows, slot.row) : context.row(peer.staging, slot.arrival);
          if (in_place && args.weighted) {
            weight = reinterpret_cast<const float*>(peer.notes)[slot.arrival];
          }
          crossings += slot.rank != context.rank;
        }
        append(team, terms, row, weight);
      }
      platform::sum_rows<T, kUsualRanks, true>(team, context.row(args.out, token), terms.rows,
                                               terms.weights, args.weighted, terms.size,
                                               context.hidden);
    }
    add_traffic(team, context.state->traffic.combined, crossings);
  }
};

}  // namespace ep
