// The low-latency form of the kernel in collect.h, for a new route.
#pragma once

#include "kernels/collect.h"
#include "kernels/low_latency/pieces.h"

namespace ep::low_latency {

// One warp, with a lane for each source and then for each slot.
struct Fetch {
  const Team& team;
  const Context& context;
  const DispatchArgs& args;
  const PostedArrivals posted{context, args};

  EP_DEVICE void move(int arrival, Range range) const {
    const Origin origin = origin_of(arrival);
    const platform::RowPiece<Passing::kDestinations> loaded(
        team, context.row(context.state->peers[origin.source].staging, origin.token), range);
    if (args.delivers_once()) return loaded.store(context.row(args.rows.pointer, arrival));
    each_row(entry_of(origin).value,
             [&](int row) { loaded.store(context.row(args.rows.pointer, row)); });
  }

  // All that comes with the rows.
  EP_DEVICE void describe(int arrival) const {
    const Origin origin = origin_of(arrival);
    const MetadataField entry = entry_of(origin);
    if (team.lane() < context.top_k) store_slot(context, args, arrival, team.lane(), entry);
    if (team.lane() == 0) posted.record(origin);
    if (args.overlaps) return;
    if (team.lane() == 0 && origin.source != context.rank)
      platform::atomic_count(context.state->traffic.dispatched, 1);
    if (args.scales.words == 0) return;
    char* const staging = context.state->peers[origin.source].staging;
    const auto* const scales =
        reinterpret_cast<const char*>(posted_scales(context, args.scales, staging, origin.token));
    each_row(row_of_slot(args, arrival, team.lane(), [&](int) { return entry.value; }),
             [&](int row) {
               each_lane(team, ScaleGroup::per_row(args.scales), [&](int group) {
                 ScaleGroup::load(args.scales, scales, group).store(args, row, group);
               });
             });
  }

  EP_DEVICE Origin origin_of(int arrival) const {
    const Peer* const peers = context.state->peers;
    const bool is_before =
        team.lane() < context.ranks && peers[team.lane()].first_arrival <= arrival;
    return posted.origin(arrival, platform::highest_lane(team.ballot(is_before)));
  }

  EP_DEVICE MetadataField entry_of(const Origin& origin) const {
    return team.lane() < context.top_k ? posted.look_up(origin, team.lane()) : MetadataField{-1, 0};
  }

  // For the rows of the lanes that have one.
  template <class Step>
  EP_DEVICE void each_row(int row, Step step) const {
    each_set_lane(team.ballot(row >= 0), [&](int lane) { step(team.shuffle(row, lane)); });
  }
};

struct CollectKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    DispatchArgs args = of_static_call(launch.args);
    args.along_route = false;
    const Context context = launch.context.carrying(args.scales);
    platform::admit_next_kernel();  // this one waits for nobody
    prefetch_state(team, context);
    const bool is_ok = args.plan->status == Status::kOk;
    const int arrivals = args.plan->arrivals;
    const Pieces pieces(team, context, launch.shares);
    const Fetch fetch{team, context, args};
    if (team.is_among_last(kSpareWarps)) {
      const Team spare = team.last(kSpareWarps);
      if (args.layout == Layout::kIndexed) reset_transfers(spare, *context.state, args.counter_set);
      if (!is_ok) return void_result(spare, context, args);
      if (!args.by_rank()) fetch.posted.prefetch_tables(spare);
      each(spare.warp(), arrivals, spare.warps(), [&](int arrival) { fetch.describe(arrival); });
      mark_surplus(spare, context, args, args.plan->rows);
      zero_padding(spare, context, args);
    }
    pieces.each(is_ok ? arrivals : 0, [&](Piece piece) {
      fetch.move(interleaved(context, piece.index, arrivals), piece.range);
    });
  }
};

}  // namespace ep::low_latency
