// The one-pass protocol's second kernel: fetches each token once from its sender's scratch, and
// stores it at all its rows here. The result need not be visible to peers.
#pragma once

#include "kernels/post.h"
#include "kernels/ready_counters.h"
#include "kernels/results.h"
#include "kernels/rounds.h"

namespace ep {

struct Origin {
  int arrival;
  int source;
  int token;
};

// The arrivals of an old route, from its table.
struct KnownArrivals {
  static constexpr bool kLieWithPeers = true;

  const Context& context;
  const DispatchArgs& args;

  EP_DEVICE KnownArrivals(const Context& context, const DispatchArgs& args)
      : context(context), args(args) {}

  EP_DEVICE void prefetch_tables(const Team& team) const { prefetch_route(team, context, args); }

  EP_DEVICE Origin origin(int arrival) const {
    const int32_t* const fields = context.fields(args, arrival);
    return {arrival, fields[context.top_k + 1], fields[context.top_k]};
  }
  EP_DEVICE int field(const Origin& origin, int k) const {
    return context.fields(args, origin.arrival)[k];
  }
  EP_DEVICE void record(const Origin&) const {}
};

// The arrivals of a new route, from the senders' metadata and the summed counts. They fill its
// table.
struct PostedArrivals {
  static constexpr bool kLieWithPeers = true;

  const Context& context;
  const DispatchArgs& args;

  EP_DEVICE void prefetch_tables(const Team& team) const {
    prefetch(team, context.first_expert + context.rank, sizeof(int32_t));
    prefetch(team, spans(), sizeof(Plan::Span) * context.local_experts);
  }

  EP_DEVICE Origin origin(int arrival) const {
    const Peer* const peers = context.state->peers;
    int source = 0;
    EP_NO_UNROLL
    for (int high = context.ranks; high - source > 1;) {
      const int middle = (source + high) / 2;
      const bool before = peers[middle].first_arrival <= arrival;
      source = before ? middle : source;
      high = before ? high : middle;
    }
    return origin(arrival, source);
  }

  EP_DEVICE Origin origin(int arrival, int source) const {
    const int32_t* const tokens =
        PostedMetadata{context, context.self().metadata}.tokens_from(source);
    return {arrival, source, tokens[arrival - context.state->peers[source].first_arrival]};
  }

  EP_DEVICE MetadataField look_up(const Origin& origin, int k) const {
    const int holder = context.masks ? context.rank : origin.source;
    const PostedMetadata metadata{context, context.state->peers[holder].metadata};
    const PostedSlot slot = metadata.slots_of(origin.source)[origin.token * context.top_k + k];
    MetadataField entry{-1, 0.0f};
    if (slot.rank == context.rank) entry = {slot.expert, slot.weight};
    if (slot.rank == context.rank && !args.by_rank()) {
      const int32_t* const before = context.own_flags().sums(origin.source);
      entry.value = spans()[slot.expert].first +
                    before[context.first_expert[context.rank] + slot.expert] + slot.number;
    }
    return entry;
  }

  EP_DEVICE int field(const Origin& origin, int k) const {
    const MetadataField entry = look_up(origin, k);
    store_slot(context, args, origin.arrival, k, entry);
    return entry.value;
  }

  EP_DEVICE void record(const Origin& origin) const {
    context.fields(args, origin.arrival)[context.top_k] = origin.token;
    context.fields(args, origin.arrival)[context.top_k + 1] = origin.source;
  }

 private:
  EP_DEVICE const Plan::Span* spans() const {
    return args.plan->spans(args.tokens * context.top_k);
  }
};

// Arrivals are ordered by source. Taking them in R runs at once spreads the load over the links.
EP_DEVICE int interleaved(const Context& context, int index, int arrivals) {
  const int run = context.by_ranks.divide(arrivals);
  const int step = context.by_ranks.divide(index);
  return step < run ? (index - step * context.ranks) * run + step : index;
}

enum class Payload { kPlain, kAny, kWeighted };  // kAny may have scales

// A job's head is the token's row at its source, and its terms are its rows here.
// Only weighted rows need their type, `T`.
template <class Arrivals, Payload kPayload, int kRowBytes, class T>
struct Fetch {
  static constexpr bool kWeighs = kPayload == Payload::kWeighted;
  // A product is then the sum of two parts, which is the same in either order.
  static constexpr bool kInHalves = kWeighs;

  const Team& team;
  const Context& context;
  const DispatchArgs& args;
  const Arrivals& arrivals;

  EP_DEVICE int pass_bytes() const { return platform::piece_bytes(context.row_bytes); }

  struct Found {
    Term head;
    Origin origin;
  };

  EP_DEVICE Found find(int index) const {
    const Origin origin = arrivals.origin(interleaved(context, index, args.plan->arrivals));
    char* const staging = context.state->peers[origin.source].staging;
    return {{context.row(staging, origin.token), 1.0f, origin.token}, origin};
  }

  EP_DEVICE Term term(const Found& found, int k) const {
    const int field = arrivals.field(found.origin, k);
    const int row = row_of_slot(args, found.origin.arrival, k, [&](int) { return field; });
    if (row < 0) return {};
    if (kWeighs && args.received_weights != nullptr) args.received_weights[row] = 0.0f;
    return {context.row(args.rows.pointer, row), kWeighs ? args.weights[row] : 1.0f, row};
  }

  EP_DEVICE bool settle(const Found& found, Job&) const {
    arrivals.record(found.origin);
    if (args.overlaps) return false;
    if (found.origin.source != context.rank)
      platform::atomic_count(context.state->traffic.dispatched, 1);
    return true;
  }

  EP_DEVICE void move(Job& job, Range range) const {
    if constexpr (kWeighs) {
      const bool dots = args.received_weights != nullptr;
      platform::weigh_row<T>(team, job.rows[0], job.rows + 1, job.weights + 1, job.summary.terms,
                             range, dots ? job.spare : nullptr,
                             intptr_t(args.partners) - intptr_t(args.rows.pointer));
      team.sync_warp();
      each_lane(team, dots ? job.summary.terms : 0, [&](int i) {
        platform::atomic_add(args.received_weights[job.numbers[i + 1]], job.spare[i]);
      });
      team.sync_warp();
    } else {
      platform::copy_row<kRowBytes, Passing::kDestinations>(team, job.rows[0], job.rows + 1,
                                                            job.summary.terms, range);
      if (kPayload == Payload::kAny && args.scales.words != 0 && range.begin == 0) move_scales(job);
    }
  }

  EP_DEVICE void move_scales(const Job& job) const {
    const int token = job.numbers[0];
    if (context.masks && job.rows[0] == context.zeros) return spread_scales(job, context.zeros);
    char* const staging = context.row(job.rows[0], -int64_t{token});
    spread_scales(
        job, reinterpret_cast<const char*>(posted_scales(context, args.scales, staging, token)));
  }

  EP_DEVICE void spread_scales(const Job& job, const char* from) const {
    each_lane(team, ScaleGroup::per_row(args.scales), [&](int group) {
      const auto scales = ScaleGroup::load(args.scales, from, group);
      each(1, job.summary.terms + 1, 1, [&](int i) { scales.store(args, job.numbers[i], group); });
    });
  }
};

template <class Arrivals, Payload kPayload, int kRowBytes = 0, class T = void>
struct CollectKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context = kPayload == Payload::kAny ? launch.context.carrying(args.scales)
                                                      : launch.context.specialized<0, kRowBytes>();
    const Arrivals arrivals{context, args};
    prefetch_state(team, context);
    if (args.status == Status::kOk) {
      prefetch(team, args.plan, sizeof(Plan));
      arrivals.prefetch_tables(team);
    }
    const Rounds rounds(team, context);
    const Status status = status_of(context, args);
    if ((kPayload == Payload::kWeighted || args.overlaps) && is_reporter(team, args))
      report_status(team, context, status);
    if (args.layout == Layout::kIndexed) reset_transfers(team, *context.state, args.counter_set);
    if (args.overlaps && args.along_route) return;
    if (status == Status::kOk) {
      mark_surplus(team, context, args, args.plan->rows);
      const Fetch<Arrivals, kPayload, kRowBytes, T> fetch{team, context, args, arrivals};
      const bool pads = args.plan->widest_padding != 0;
      rounds.run(context.state->taken.crossing, args.plan->arrivals, launch.shares.round_size,
                 fetch);
      if (pads) zero_padding(team, context, args);
      // Only a static call's scratch is sure to have a second copy for the next call.
      if (kPayload == Payload::kWeighted && Arrivals::kLieWithPeers && !args.is_static &&
          is_last_warp(team, context)) {
        end_transfer(team, context, Phase::kDispatchEnd);
      }
    } else if (args.is_static && !goes_ahead(status)) {
      void_result(team, context, args);
    }
  }
};

}  // namespace ep
