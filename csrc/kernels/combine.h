// Combine's second kernel: each token's source takes one row from every rank that the token went
// to, and adds them. It weights and rounds a lone row as staging would have done. In an exact
// exchange it takes one row for each slot, and rounds only the sum.
#pragma once

#include "kernels/stage.h"
#include "kernels/token.h"

namespace ep {

// The token's place in the scratch of slot k's rank.
EP_DEVICE int place_on_rank(const Context& context, const Token& token, int k) {
  const Slot* last = token.slots + k;
  while (last->rank != token.slots[k].rank || last->arrival < 0) ++last;
  return token.place(context, *last);
}

// What the rank of slot k has staged for it.
EP_DEVICE float staged_value(const Context& context, const Token& token, int k) {
  const char* const metadata = context.state->peers[token.slots[k].rank].metadata;
  const int64_t place = place_on_rank(context, token, k);
  return reinterpret_cast<const float*>(metadata)[place * context.top_k + k];
}

// Of this rank's own token. If its ids have changed, the slots of one expert share its weights
// evenly, and an expert that the token never went to makes them NaN.
EP_DEVICE float source_weight(const Context& context, const CombineArgs& args, int token, int k) {
  if (args.by_source.weights == nullptr) return 1.0f;
  const float* const weights = args.by_source.weights + token * context.top_k;
  const int64_t* const ids = args.by_source.ids + token * context.top_k;
  const int64_t* const sent = args.by_source.sent_ids + token * context.top_k;
  const float own = weights[k];
  bool has_changed = false;
  each(0, context.top_k, 1, [&](int slot) { has_changed |= ids[slot] != sent[slot]; });
  if (!has_changed) [[likely]]
    return own;
  float weight = 0.0f;
  each(0, context.top_k, 1, [&](int slot) {
    if (ids[slot] < 0) return;
    int count = 0;
    each(0, context.top_k, 1, [&](int other) { count += sent[other] == ids[slot]; });
    if (count == 0) weight = platform::float_of(~0u);
    if (ids[slot] == sent[k]) weight += weights[slot] / float(count);
  });
  return weight;
}

// The row where an exact exchange has staged slot k.
EP_DEVICE int exact_row(const Context& context, const Token& token, int k) {
  const int rank = token.slots[k].rank;
  uint32_t row =
      first_staged_row(context.state->peers[rank].staging, place_on_rank(context, token, k));
  each(0, k, 1, [&](int earlier) { row += token.slots[earlier].rank == rank; });
  if (!context.spans_nodes && !context.masks) return int(row);
  // A faulty source can name an arrival for which nothing was staged, and a masked rank can read
  // a number that has been overwritten.
  const int rows = context.own_flags().header(context.state->epoch, rank).space.rows;
  return row < uint32_t(rows) ? int(row) : 0;
}

// Whole grid. Within one node.
EP_DEVICE void fetch_values(const Team& team, const Context& context, const CombineArgs& args) {
  each_in_grid(team, context.count_due(args.tokens) * context.top_k, [&](int index) {
    const int k = index % context.top_k;
    const Token token = Token::routed(context, args, context.first_token + index / context.top_k);
    args.values[token.number * context.top_k + k] =
        token.slots[k].rank >= 0 ? staged_value(context, token, k) : 0.0f;
  });
}

// By `warps` warps, of which this is number `warp`.
EP_DEVICE void fill_with_nan(const Team& team, const Context& context, const CombineArgs& args,
                             int warp, int warps) {
  each(warp, args.out != nullptr ? args.tokens : 0, warps, [&](int token) {
    platform::fill_row(team, context.row(args.out, token), context.row_bytes, kNaNByte);
  });
  each(warp * kLanes + team.lane(), args.values != nullptr ? args.tokens * context.top_k : 0,
       warps * kLanes, [&](int index) { args.values[index] = platform::float_of(~0u); });
}

// As `end_transfer`. The call may have returned by now, so its result must show a failure.
EP_DEVICE void end_combine(const Team& team, const Context& context, const CombineArgs& args) {
  if (end_transfer(team, context, Phase::kCombineEnd) != Status::kOk) [[unlikely]] {
    fill_with_nan(team, context, args, 0, 1);
  }
}

// A job's head is the bias. Its terms are the ranks in the order of their last slots, or the slots.
template <class T, int kUsualTerms, bool kExact>
struct Sum {
  static constexpr bool kInHalves = false;

  const Team& team;
  const Context& context;
  const CombineArgs& args;

  EP_DEVICE int pass_bytes() const {
    const int terms = kExact ? context.top_k : smaller(context.top_k, context.ranks);
    return platform::range_unit(context.row_bytes) * (terms <= 2 ? 4 : terms <= 4 ? 2 : 1);
  }

  struct Found {
    Term head;
    int token;
  };

  EP_DEVICE Found find(int token) const {
    return {{args.bias != nullptr ? context.row(args.bias, token) : nullptr}, token};
  }

  EP_DEVICE Term term(const Found& found, int k) const {
    return near_term(Token::routed(context, args, found.token), k);
  }

  // For a slot on this node.
  EP_DEVICE Term near_term(const Token& token, int k, bool counts_traffic = true) const {
    const Slot slot = token.slots[k];
    if ((kExact ? slot.rank : slot.arrival) < 0) return {};
    const Peer& peer = context.state->peers[slot.rank];
    // A gateway has staged its own rows as any other rank would.
    const bool as_peer =
        context.spans_nodes && token.source != context.rank && slot.rank == context.rank;
    const bool in_place = !kIsPacked<T> && (kExact || slot.rows_on_rank == 1) &&
                          (as_peer ? args.rows.visible() : peer.rows != nullptr);
    const bool landed = !in_place && context.lands(args);
    if (counts_traffic && !landed && slot.rank != context.rank)
      platform::atomic_count(context.state->traffic.combined, 1);
    const auto staged_row = [&] {
      return kExact ? exact_row(context, token, k) : token.place(context, slot);
    };
    Term term{in_place ? context.row(peer.rows, slot.row)
              : landed ? context.row(context.state->landed,
                                     context.landing.row(token.number, k, slot.rank))
                       : context.row(peer.staging, staged_row())};
    if (kExact && args.weighted) {
      term.weight = staged_value(context, token, k);
    } else if (kExact && token.source == context.rank) {
      term.weight = source_weight(context, args, token.number, k);
    } else if (in_place && args.weighted) {
      term.weight = reinterpret_cast<const float*>(peer.metadata)[token.place(context, slot)];
    }
    return term;
  }

  EP_DEVICE bool settle(const Found&, Job&) const { return true; }

  EP_DEVICE void move(Job& job, Range range) const {
    char* const out = context.row(args.out, job.summary.index);
    if constexpr (kIsPacked<T>) {
      platform::sum_packed_rows<typename T::Element, true, false>(
          team, out, job.rows[0], job.rows + 1, job.weights + 1, job.summary.terms,
          {context.hidden}, range);
    } else {
      const int first = args.bias != nullptr ? 0 : 1;
      platform::sum_rows<T, kUsualTerms, !kExact>(team, out, job.rows + first, job.weights + first,
                                                  job.summary.weighted,
                                                  job.summary.terms + 1 - first, range);
    }
  }
};

template <int kRanks, class T, int kHidden, bool kExact = false>
struct CombineKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.specialized<kRanks, kHidden * sizeof(T)>();
    const CombineArgs& args = launch.args;
    const int64_t slots = args.tokens * context.top_k;
    prefetch_state(team, context);
    prefetch(team, args.plan, args.plan != nullptr ? sizeof(Plan) + slots * sizeof(Slot) : 0);
    const Rounds rounds(team, context);
    const Status status = status_of(context, args);
    if (is_reporter(team, args)) report_status(team, context, status);
    if (status == Status::kOk) {
      // A static call's scratch has a second copy for the next call, so only `y` needs the wait.
      // Its readers wait too, since its owner may have given up and written over it.
      const bool signals = !args.is_static || context.state->any_rows_visible;
      const Sum<T, kRanks != 0 ? kRanks : 8, kExact> sum{team, context, args};
      rounds.run(context.state->taken.crossing, args.sums_rows ? args.tokens : 0,
                 launch.shares.round_size, sum);
      if (!signals && !args.returns_values) return;
      if (args.returns_values) fetch_values(team, context, args);
      if (!signals || !is_last_warp(team, context)) return;
      end_combine(team, context, args);
    } else if ((args.is_static || args.only_launches) && !goes_ahead(status)) {
      fill_with_nan(team, context, args, team.warp(), team.warps());
    }
  }
};

}  // namespace ep
