// Combine's first kernel: readies what the sources will add, and ends with the swap of headers.
//
// A rank with several rows of a token adds them first. A lone row stays where it lies if peers can
// see it. A static call stores the other rows on their sources; any other keeps them in its
// scratch.
#pragma once

#include "kernels/results.h"
#include "kernels/signals.h"

namespace ep {

// The row of a source's scratch where a static call puts what `rank` has for slot k of a token.
EP_DEVICE int64_t landing_row(const Context& context, int64_t token, int k, int rank) {
  return lands_by_slot(context.ranks, context.top_k, context.exact) ? token * context.top_k + k
                                                                    : token * context.ranks + rank;
}

// `T` is void in an exact exchange, which adds nothing here.
template <class T, int kRowBytes>
struct StageKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<0, kRowBytes>();
    const CombineArgs& args = launch.args;
    if (args.has_void_route()) return;
    if (args.status == Verdict::kGo && !is_fatal(context.state->verdict)) {
      const Scratch scratch = args.scratch.of_epoch(context.state->epoch + 1);
      if (args.stages_values(context.exact)) stage_values(team, context, args, scratch);
      if (args.stages_rows(context.exact)) stage_rows(team, context, args, scratch);
    }
    if (!is_last_warp(team, context)) return;
    swap_headers(team, context, args, make_header(context, args, Phase::kCombineStart));
  }

 private:
  static constexpr int kUsualRowsOnRank = 4;

  // Puts the weights in the notes, as [arrivals, K].
  EP_DEVICE static void stage_values(const Team& team, const Context& context,
                                     const CombineArgs& args, const Scratch& scratch) {
    auto* const values = reinterpret_cast<float*>(scratch.notes.pointer);
    const uint32_t count = args.plan->arrivals * context.top_k;
    constexpr int kBatch = 4;  // loads in flight
    for (uint32_t first = thread_from_end(team); first < count; first += kBatch * team.threads()) {
      float batch[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = smaller(first + i * team.threads(), count - 1);
        const int place = args.by_rank()
                              ? index
                              : context.fields(args, index / context.top_k)[index % context.top_k];
        batch[i] = place >= 0 ? args.weights[place] : 0.0f;
      }
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * team.threads() < count) values[first + i * team.threads()] = batch[i];
      }
    }
  }

  EP_DEVICE static void stage_rows(const Team& team, const Context& context,
                                   const CombineArgs& args, const Scratch& scratch) {
    const int arrivals = args.plan->arrivals;
    int crossings = 0;
    const auto stage = [&](Piece piece) {
      const int32_t* const fields = context.fields(args, piece.index);
      const int token = fields[context.top_k];
      const int source = fields[context.top_k + 1];
      // `place` is where the row goes in this rank's own scratch.
      const auto destination = [&](int k, int place) {
        if (!args.is_static) return piece.in(context, scratch.staging.pointer, place);
        crossings += team.lane() == 0 && piece.is_first() && source != context.rank;
        return piece.in(context, context.resolve(source, scratch.staging.address),
                        landing_row(context, token, k, context.rank));
      };
      if constexpr (std::is_void_v<T>) {
        for (int k = 0; k < context.top_k && source != context.rank; ++k) {
          if (fields[k] < 0) continue;
          RowList place = start_list(team, context);
          char* const to = destination(k, fields[k]);
          append(team, place, team.lane() == 0 ? to : nullptr);
          platform::copy_row<0>(team, piece.in(context, args.rows.pointer, fields[k]), place.rows,
                                1, piece.bytes);
        }
      } else {
        RowList terms = start_list(team, context);
        int last_slot = 0;
        over_slots(team, context, [&](int k) {
          const int field = k >= 0 ? fields[k] : -1;
          const int row = row_of_slot(args, piece.index, k, [&](int) { return field; });
          append(team, terms, row >= 0 ? piece.in(context, args.rows.pointer, row) : nullptr,
                 row >= 0 && args.weighted ? args.weights[row] : 1.0f);
          const LaneMask here = team.ballot(field >= 0);
          if (here != 0) last_slot = team.shuffle(k, platform::highest_lane(here));
        });
        if (terms.size > 1 || (!args.rows.visible() && source != context.rank)) {
          platform::sum_rows<T, kUsualRowsOnRank, false>(team, destination(last_slot, piece.index),
                                                         terms.rows, terms.weights, args.weighted,
                                                         terms.size, piece.bytes);
        } else if (args.weighted && piece.is_first() && team.lane() == 0) {
          reinterpret_cast<float*>(scratch.notes.pointer)[piece.index] = terms.weights[0];
        }
      }
    };
    for_each_piece(team, context, context.state->taken.staging, arrivals,
                   usual_piece_bytes(team, context, arrivals), {}, stage);
    add_traffic(team, context.state->traffic.combined, crossings);
  }
};

}  // namespace ep
