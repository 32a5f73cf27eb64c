// The low-latency forms of the kernels in stage.h and combine.h.
#pragma once

#include "kernels/combine.h"
#include "kernels/low_latency/handshake.h"
#include "kernels/low_latency/pieces.h"

namespace ep::low_latency {

// One warp, with a lane for each of an arrival's fields.
template <class T>
struct Stage {
  const Team& team;
  const Context& context;
  const CombineArgs& args;
  const Handshake& handshake;
  const Pieces& pieces;

  struct Arrival {
    int field;
    LaneMask slots;
    int token;
    int source;
  };

  // In rank layout without weights, the row is known before its arrival's fields are.
  EP_DEVICE void copy(Piece piece) const {
    const platform::RowPiece<Passing::kSource> loaded(
        team, context.row(args.rows.pointer, piece.index), piece.range);
    const Arrival arrival = look_up(piece.index);
    if (arrival.source != context.rank && is_sent(arrival, piece, 1))
      loaded.store(landing(arrival));
  }

  // An exact exchange sends each slot's row.
  EP_DEVICE void copy_each(Piece piece) const {
    const Arrival arrival = look_up(piece.index);
    if (arrival.source == context.rank ||
        !is_sent(arrival, piece, platform::count_lanes(arrival.slots)))
      return;
    each_set_lane(arrival.slots, [&](int k) {
      const platform::RowPiece<Passing::kSource> loaded(
          team, context.row(args.rows.pointer, team.shuffle(arrival.field, k)), piece.range);
      loaded.store(landing(arrival, k));
    });
  }

  EP_DEVICE void add(Piece piece) const {
    const Arrival arrival = look_up(piece.index);
    const bool is_alone = args.by_rank() || platform::count_lanes(arrival.slots) == 1;
    const bool has_row =
        args.by_rank() ? team.lane() == 0 : (arrival.slots >> team.lane() & 1) != 0;
    const int row = args.by_rank() ? piece.index : arrival.field;
    const float weight = has_row && args.weighted ? args.weights[row] : 1.0f;
    const bool is_own = arrival.source == context.rank;
    if (is_alone && (is_own || args.rows.visible())) {
      if (has_row && args.weighted && piece.is_first())
        reinterpret_cast<float*>(handshake.scratch().metadata.pointer)[piece.index] = weight;
    } else if (is_own || is_sent(arrival, piece, 1)) {
      pieces.sum<T, false, false>(landing(arrival),
                                  has_row ? context.row(args.rows.pointer, row) : nullptr, weight,
                                  piece.range);
    }
  }

  EP_DEVICE Arrival look_up(int arrival) const {
    const int field = context.fields(args, arrival)[smaller(team.lane(), context.top_k + 1)];
    return {field, team.ballot(team.lane() < context.top_k && field >= 0),
            team.shuffle(field, context.top_k), team.shuffle(field, context.top_k + 1)};
  }

  // Whether another rank's rows cross, which are then counted. The lanes may differ on a new mask.
  EP_DEVICE bool is_sent(const Arrival& arrival, Piece piece, int rows) const {
    if (context.masks && any_lane(team, is_avoided(context, arrival.source))) return false;
    if (piece.is_first() && team.lane() == 0)
      platform::atomic_count(context.state->traffic.combined, rows);
    return true;
  }

  EP_DEVICE char* landing(const Arrival& arrival) const {
    return landing(arrival, platform::highest_lane(arrival.slots));
  }
  EP_DEVICE char* landing(const Arrival& arrival, int k) const {
    return context.row(context.resolve_visible(arrival.source, handshake.landing()),
                       context.landing.row(arrival.token, k, context.rank));
  }
};

template <class T>
struct StageKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<0>();
    const CombineArgs args = of_static_call(launch.args);
    UsualHandshake handshake(team, context, args, Phase::kCombineStart);
    const bool is_void = args.plan->status != Status::kOk;
    const int arrivals = args.plan->arrivals;
    const Pieces pieces(team, context, launch.shares);
    if (team.is_among_last(kSpareWarps)) {
      prefetch_segments(team.last(kSpareWarps), context);
      prefetch_route(team.last(kSpareWarps), context, args);
    }
    if (is_void | handshake.is_off()) return;
    if (context.masks && team.lane() < context.ranks)
      platform::touch(&context.own_flags().mask(team.lane()));
    handshake.prepare();
    const Stage<T> stage{team, context, args, handshake, pieces};
    if (args.by_rank() && !args.weighted) {
      pieces.each(arrivals, [&](Piece piece) { stage.copy(piece); });
    } else if (context.exact) {
      pieces.each(arrivals, [&](Piece piece) { stage.copy_each(piece); });
    } else {
      pieces.each(arrivals, [&](Piece piece) { stage.add(piece); });
    }
    if (team.warp() == 0) handshake.find_flags();
    if (!is_last_warp(team, context)) return;
    if (handshake.meet_at_once()) [[likely]] {
      platform::admit_next_kernel();
      if (handshake.all_agree()) [[likely]]
        return handshake.conclude_as_usual();
    }
    handshake.hold();
  }
};

template <class T, bool kExact>
struct CombineKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<0>();
    const CombineArgs args = of_static_call(launch.args);
    if (team.is_among_last(kSpareWarps)) {
      const Team spare = team.last(kSpareWarps);
      prefetch_state(spare, context);
      prefetch(spare, args.plan->slots(), int(args.tokens * context.top_k * sizeof(Slot)));
    }
    const Pieces pieces(team, context, launch.shares);
    const bool is_ok = (context.state->status == Status::kOk) & (args.plan->status == Status::kOk);
    const bool signals = context.state->any_rows_visible;
    if (!signals) platform::admit_next_kernel();  // this one waits for nobody
    const Sum<T, 8, kExact> terms{team, context, args};
    pieces.each(is_ok ? args.tokens : 0, [&](Piece piece) {
      const int token = piece.index, k = team.lane() - 1;
      Term term{k < 0 && args.bias != nullptr ? context.row(args.bias, token) : nullptr};
      if (k >= 0 && k < context.top_k)
        term = terms.near_term(Token::routed(context, args, token), k, piece.is_first());
      pieces.sum<T, true, !kExact>(context.row(args.out, token), term.row, term.weight,
                                   piece.range);
    });
    if (!is_ok) return fill_with_nan(team, context, args, team.warp(), team.warps());
    if (signals && is_last_warp(team, context)) end_combine(team, context, args);
  }
};

}  // namespace ep::low_latency
