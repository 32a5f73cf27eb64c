// Combine: each token's source pulls one row from every rank that the token went to, and adds them.
//
// A rank with several rows of a token first adds them into its staging area. A lone row is read
// where it lies, if peers can see it, and weighted and rounded as staging would have done.
#pragma once

#include "kernels/signals.h"
#include "kernels/work.h"

namespace ep {

// The local half. It ends with the swap of headers.
template <class T, int kHidden>
struct StageKernel {
  using Params = Launch<CombineArgs>;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<0, kHidden * sizeof(T)>();
    const CombineArgs& args = launch.args;
    if (args.needs_staging()) {
      stage_arrivals(team, context, args);
      team.sync_grid();
    }
    if (team.warp() == 0) begin_transfer(team, context, args, Phase::kCombineStart, args.status);
  }

 private:
  static constexpr int kUsualRowsOnRank = 4;

  EP_DEVICE static void stage_arrivals(const Team& team, const Context& context,
                                       const CombineArgs& args) {
    const Plan plan = *args.plan;
    for_each_piece(team, context, context.state->taken.staging, plan.arrivals, [&](Piece piece) {
      const int arrival = piece.index;
      RowList terms = start_list(team, context);
      const auto add_row = [&](int row) {
        append(team, terms, row >= 0 ? piece.in(context, args.rows.pointer, row) : nullptr,
               row >= 0 && args.weighted ? args.weights[row] : 1.0f);
      };
      if (args.layout == Layout::kRank) {
        add_row(team.lane() == 0 ? arrival : -1);
      } else {
        const int32_t* const rows = args.arrivals + int64_t{arrival} * (context.top_k + 1);
        for (int first = 0; first < context.top_k; first += kLanes) {
          const int k = first + team.lane();
          add_row(k < context.top_k ? rows[k] : -1);
        }
      }
      const bool own =
          arrival >= plan.first_own_arrival && arrival < plan.first_own_arrival + plan.own_arrivals;
      if (terms.size > 1 || (args.rows.address == kNoAddress && !own)) {
        platform::sum_rows<T, kUsualRowsOnRank, false>(
            team, piece.in(context, args.staging.pointer, arrival), terms.rows, terms.weights,
            args.weighted, terms.size, piece.bytes);
      } else if (args.weighted && piece.is_first() && team.lane() == 0) {
        reinterpret_cast<float*>(args.notes.pointer)[arrival] = terms.weights[0];
      }
    });
  }
};

template <int kRanks, class T, int kHidden>
struct CombineKernel {
  using Params = Launch<CombineArgs>;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks, kHidden * sizeof(T)>();
    const Verdict verdict = context.state->verdict;
    if (is_reporter(team)) report_verdict(team, context, verdict);
    if (verdict != Verdict::kGo) return;
    sum_tokens(team, context, launch.args);
    end_transfer(team, context, Phase::kCombineEnd);
  }

 private:
  static constexpr int kUsualRanks = kRanks != 0 ? kRanks : 8;

  // Adds the bias, then the ranks in the order of their last slots.
  EP_DEVICE static void sum_tokens(const Team& team, const Context& context,
                                   const CombineArgs& args) {
    int crossings = 0;
    for_each_piece(team, context, context.state->taken.crossing, args.tokens, [&](Piece piece) {
      const int token = piece.index;
      const Slot* const slots = args.plan->slots() + token * context.top_k;
      RowList terms = start_list(team, context);
      if (args.bias != nullptr) {
        append(team, terms, team.lane() == 0 ? piece.in(context, args.bias, token) : nullptr);
      }
      for (int first = 0; first < context.top_k; first += kLanes) {
        const int k = first + team.lane();
        const char* row = nullptr;
        float weight = 1.0f;
        if (k < context.top_k && slots[k].arrival >= 0) {
          const Slot slot = slots[k];
          const Peer& peer = context.state->peers[slot.rank];
          const bool in_place = slot.rows_on_rank == 1 && peer.rows != nullptr;
          row = in_place ? piece.in(context, peer.rows, slot.row)
                         : piece.in(context, peer.staging, slot.arrival);
          if (in_place && args.weighted) {
            weight = reinterpret_cast<const float*>(peer.notes)[slot.arrival];
          }
          crossings += piece.is_first() && slot.rank != context.rank;
        }
        append(team, terms, row, weight);
      }
      platform::sum_rows<T, kUsualRanks, true>(team, piece.in(context, args.out, token), terms.rows,
                                               terms.weights, args.weighted, terms.size,
                                               piece.bytes);
    });
    add_traffic(team, context.state->traffic.combined, crossings);
  }
};

}  // namespace ep
