// The one-pass protocol's second kernel: fetches each token once from its sender's scratch, and
// stores it at all its rows here. The result need not be visible to peers.
#pragma once

#include "kernels/post.h"
#include "kernels/results.h"

namespace ep {

// Turns numbers that are relative to this rank into the slots that the planned protocol gives.
EP_DEVICE void finish_slots(const Team& team, const Context& context, const DispatchArgs& args) {
  const int32_t* const before = tallies_of(context).before_rank();
  Slot* const slots = args.plan->slots();
  for (int index = thread_from_end(team); index < args.tokens * context.top_k;
       index += team.threads()) {
    const Slot slot = slots[index];
    if (slot.rank < 0) continue;
    const Siblings siblings = find_siblings(context, slots, index);
    const int arrival =
        siblings.last == index ? slot.arrival + before[context.rank_column(slot.rank)] : -1;
    // Field by field, since other threads are reading the rank.
    slots[index].arrival = arrival;
    slots[index].row = args.by_rank() ? arrival : slot.row + before[context.expert_column(slot)];
    slots[index].rows_on_rank = int16_t(args.by_rank() ? 1 : siblings.count);
  }
}

// An arrival of an old route, from its table.
struct KnownArrival {
  const int32_t* fields;
  int token;
  int source;

  EP_DEVICE KnownArrival(const Team&, const Context& context, const DispatchArgs& args, int arrival)
      : fields(context.fields(args, arrival)),
        token(fields[context.top_k]),
        source(fields[context.top_k + 1]) {}

  EP_DEVICE int operator()(int k) const { return fields[k]; }
};

// An arrival of a new route, from the inbox and the summed counts.
struct PostedArrival {
  const PostedSlot* slots;
  const int32_t* before_source;  // by local expert
  const Plan::Span* spans;       // null in rank layout
  int token;
  int source;

  EP_DEVICE PostedArrival(const Team& team, const Context& context, const DispatchArgs& args,
                          int arrival) {
    const int32_t* const sums = context.flags_of(context.rank).counts(context.state->epoch, 0);
    const auto first_arrival = [&](int rank) {
      return sums[rank * context.columns() + context.rank_column(context.rank)];
    };
    source =
        find_first(team, context.ranks, [&](int rank) { return first_arrival(rank) > arrival; }) -
        1;
    const Inbox inbox(context, context.self().notes, source);
    token = inbox.tokens[arrival - first_arrival(source)];
    slots = inbox.slots + token * context.top_k;
    before_source = sums + source * context.columns() + context.first_expert[context.rank];
    spans = args.by_rank() ? nullptr : args.plan->spans();
  }

  EP_DEVICE int operator()(int k) const {
    const PostedSlot slot = slots[k];
    if (slot.expert < 0 || spans == nullptr) return slot.expert;
    return spans[slot.expert].first + before_source[slot.expert] + slot.number;
  }
};

// `Weighed` is void for plain copies. Otherwise it is the rows' type, and they are weighted.
template <class Arrival, class Weighed = void>
struct CollectKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = launch.context.carrying(args.scales);
    const Verdict verdict = verdict_of(context, args);
    if (is_reporter(team, args)) report_verdict(team, context, verdict);
    if (verdict != Verdict::kGo) {
      if (args.is_static) void_result(team, context, args);
      return;
    }
    fetch_arrivals(team, context, args);
    if (kNewRoute) finish_slots(team, context, args);
    zero_padding(team, context, args);
    mark_surplus(team, context, args, args.plan->rows);
    // Only a static call's scratch is sure to have a second copy for the next call.
    if (args.is_static || !is_last_warp(team, context)) return;
    signal_done(team, context);
    await_done(team, context, Phase::kDispatchEnd);
  }

 private:
  static constexpr bool kNewRoute = std::is_same_v<Arrival, PostedArrival>;
  static constexpr bool kWeighs = !std::is_void_v<Weighed>;

  EP_DEVICE static void fetch_arrivals(const Team& team, const Context& context,
                                       const DispatchArgs& args) {
    const int arrivals = args.plan->arrivals;
    const int bytes = kWeighs ? context.row_bytes : usual_piece_bytes(team, context, arrivals);
    // Arrivals are ordered by source. Taking them in R runs at once spreads the load over the
    // links.
    const int run = ceil_div(arrivals, context.ranks);
    int crossings = 0;
    const auto fetch = [&](Piece piece) {
      const int number = piece.index % context.ranks * run + piece.index / context.ranks;
      if (number >= arrivals) return;
      const Arrival arrival(team, context, args, number);
      char* const staging = context.state->peers[arrival.source].staging;
      RowList rows = start_list(team, context);
      over_slots(team, context, [&](int k) {
        const int row = row_of_slot(args, number, k, arrival);
        append(team, rows, row >= 0 ? piece.in(context, args.rows.pointer, row) : nullptr,
               kWeighs && row >= 0 ? args.weights[row] : 1.0f);
      });
      if (piece.is_first()) {
        crossings += team.lane() == 0 && arrival.source != context.rank;
        if constexpr (kNewRoute) record(team, context, args, arrival, number);
        if (!kWeighs) fetch_scales(team, context, args, arrival, number, staging);
      }
      const char* const source = piece.in(context, staging, arrival.token);
      if constexpr (kWeighs) {
        weigh(team, context, args, source, rows);
      } else {
        platform::copy_row<0>(team, source, rows.rows, rows.size, piece.bytes);
      }
    };
    for_each_piece(team, context, context.state->taken.crossing, run * context.ranks, bytes, {},
                   fetch);
    add_traffic(team, context.state->traffic.dispatched, crossings);
  }

  EP_DEVICE static void record(const Team& team, const Context& context, const DispatchArgs& args,
                               const PostedArrival& arrival, int number) {
    for (int k = team.lane(); k < arrival_fields(context.top_k); k += kLanes) {
      Note note{k == context.top_k ? arrival.token : arrival.source, 0.0f};
      if (k < context.top_k) note = {arrival(k), arrival.slots[k].weight};
      store_slot(context, args, number, k, note);
    }
  }

  EP_DEVICE static void fetch_scales(const Team& team, const Context& context,
                                     const DispatchArgs& args, const Arrival& arrival, int number,
                                     char* staging) {
    const float* const posted = posted_scales(context, args.scales, staging, arrival.token);
    for (int group = team.lane(); group < ScaleGroup::per_row(args.scales); group += kLanes) {
      const auto scales =
          ScaleGroup::load(args.scales, reinterpret_cast<const char*>(posted), group);
      for (int k = 0; k < (args.by_rank() ? 1 : context.top_k); ++k) {
        const int row = row_of_slot(args, number, k, arrival);
        if (row >= 0) scales.store(args, row, group);
      }
    }
  }

  EP_DEVICE static void weigh(const Team& team, const Context& context, const DispatchArgs& args,
                              const char* source, const RowList& rows) {
    const bool dots = args.received_weights != nullptr;
    platform::weigh_row<Weighed>(team, source, rows.rows, rows.weights, rows.size,
                                 context.row_bytes, dots ? rows.products : nullptr,
                                 intptr_t(args.partners) - intptr_t(args.rows.pointer));
    team.sync_warp();
    for (int i = team.lane(); i < rows.size && dots; i += kLanes) {
      args.received_weights[(rows.rows[i] - args.rows.pointer) / context.row_bytes] =
          rows.products[i];
    }
  }
};

}  // namespace ep
