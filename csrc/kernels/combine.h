// Combine's second kernel: each token's source takes one row from every rank that the token went
// to, and adds them. It weights and rounds a lone row as staging would have done. In an exact
// exchange it takes one row for each slot, and rounds only the sum.
#pragma once

#include "kernels/stage.h"

namespace ep {

template <int kRanks, class T, int kHidden, bool kExact = false>
struct CombineKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks, kHidden * sizeof(T)>();
    const CombineArgs& args = launch.args;
    const Verdict verdict = verdict_of(context, args);
    if (is_reporter(team, args)) report_verdict(team, context, verdict);
    if (verdict != Verdict::kGo) {
      if (args.is_static) fill_with_nan(team, context, args);
      return;
    }
    // A static call's scratch has a second copy for the next call, so only `y` needs the wait.
    const bool signals = !args.is_static || context.state->any_rows_visible;
    if (args.returns_values) fetch_values(team, context, args);
    if (args.sums_rows) sum_tokens(team, context, args);
    if (!signals || !is_last_warp(team, context)) return;
    signal_done(team, context);
    if (!args.is_static || args.rows.visible()) await_done(team, context, Phase::kCombineEnd);
  }

 private:
  static constexpr int kUsualTerms = kRanks != 0 ? kRanks : 8;

  EP_DEVICE static void fill_with_nan(const Team& team, const Context& context,
                                      const CombineArgs& args) {
    for (int token = team.warp(); token < args.tokens; token += team.warps()) {
      if (args.out != nullptr) {
        platform::fill_row(team, context.row(args.out, token), context.row_bytes, kNaNByte);
      }
      for (int k = team.lane(); k < context.top_k && args.values != nullptr; k += kLanes) {
        args.values[int64_t{token} * context.top_k + k] = platform::float_of(~0u);
      }
    }
  }

  // What the rank of slot k has staged for it.
  EP_DEVICE static float staged_value(const Context& context, const Slot* slots, int k) {
    const int rank = slots[k].rank;
    int last = k;
    while (slots[last].rank != rank || slots[last].arrival < 0) ++last;
    const auto* const values = reinterpret_cast<const float*>(context.state->peers[rank].notes);
    return values[int64_t{slots[last].arrival} * context.top_k + k];
  }

  EP_DEVICE static void fetch_values(const Team& team, const Context& context,
                                     const CombineArgs& args) {
    for (int index = thread_from_end(team); index < args.tokens * context.top_k;
         index += team.threads()) {
      const int k = index % context.top_k;
      const Slot* const slots = args.plan->slots() + index - k;
      args.values[index] = slots[k].rank >= 0 ? staged_value(context, slots, k) : 0.0f;
    }
  }

  // Adds the bias, then the ranks in the order of their last slots, or else the slots in theirs.
  EP_DEVICE static void sum_tokens(const Team& team, const Context& context,
                                   const CombineArgs& args) {
    int crossings = 0;
    const auto sum = [&](Piece piece) {
      const int token = piece.index;
      const Slot* const slots = args.plan->slots() + token * context.top_k;
      RowList terms = start_list(team, context);
      if (args.bias != nullptr) {
        append(team, terms, team.lane() == 0 ? piece.in(context, args.bias, token) : nullptr);
      }
      over_slots(team, context, [&](int k) {
        const char* row = nullptr;
        float weight = 1.0f;
        if (k >= 0 && (kExact ? slots[k].rank : slots[k].arrival) >= 0) {
          const Slot slot = slots[k];
          const Peer& peer = context.state->peers[slot.rank];
          const bool in_place = (kExact || slot.rows_on_rank == 1) && peer.rows != nullptr;
          const bool landed = !in_place && args.is_static;
          row = in_place ? piece.in(context, peer.rows, slot.row)
                : landed ? piece.in(context, context.self().staging,
                                    landing_row(context, token, k, slot.rank))
                         : piece.in(context, peer.staging, kExact ? slot.row : slot.arrival);
          if (kExact && args.weighted) {
            weight = staged_value(context, slots, k);
          } else if (in_place && args.weighted) {
            weight = reinterpret_cast<const float*>(peer.notes)[slot.arrival];
          }
          crossings += piece.is_first() && !landed && slot.rank != context.rank;
        }
        append(team, terms, row, weight);
      });
      platform::sum_rows<T, kUsualTerms, !kExact>(team, piece.in(context, args.out, token),
                                                  terms.rows, terms.weights, args.weighted,
                                                  terms.size, piece.bytes);
    };
    for_each_piece(team, context, context.state->taken.crossing, args.tokens,
                   summed_piece_bytes(team, context, args.tokens), {}, sum);
    add_traffic(team, context.state->traffic.combined, crossings);
  }
};

}  // namespace ep
