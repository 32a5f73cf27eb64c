// Works out from all ranks' counts where every rank's rows will lie. One block does it.
#pragma once

#include "kernels/handshake.h"

namespace ep {

// Replaces `rows` entries of a column by their exclusive prefix sums, and returns the total.
EP_DEVICE int scan_column(const Context& context, int32_t* first, int rows) {
  constexpr int kBatch = 8;  // loads in flight
  int sum = 0;
  each(0, rows, kBatch, [&](int start) {
    int counts[kBatch];
    for (int i = 0; i < kBatch; ++i) {
      counts[i] = start + i < rows ? first[(start + i) * context.columns()] : 0;
    }
    for (int i = 0; i < kBatch; ++i) {
      if (start + i < rows) first[(start + i) * context.columns()] = sum;
      sum += counts[i];
    }
  });
  return sum;
}

// These three describe this rank's result, each by one thread. A rank that refuses has none.
EP_DEVICE void describe_source(const Context& context, const DispatchArgs& args, int source,
                               int first, int count) {
  if (args.rank_counts == nullptr) return;
  args.rank_counts[source] = count;
  context.state->peers[source].first_arrival = first;
  if (source != context.rank) return;
  args.plan->first_own_arrival = first;
  args.plan->own_arrivals = count;
}

EP_DEVICE void describe_expert(const Context& context, const DispatchArgs& args, int expert,
                               Plan::Span span) {
  args.plan->spans(args.tokens * context.top_k)[expert] = span;
  args.counts[expert] = span.count;
  if (!args.by_rank()) args.offsets[expert] = span.first;
}

// The experts' rows reach up to `end`. In padded layout each has `expert_rows`.
EP_DEVICE void describe_rows(const Context& context, const DispatchArgs& args, int rows,
                             int arrivals, int end, int expert_rows) {
  const bool padded = args.layout == Layout::kPadded;
  Plan& plan = *args.plan;
  plan.spans(args.tokens * context.top_k)[context.local_experts] = {end, 0};
  if (!args.by_rank()) args.offsets[context.local_experts] = end;
  plan.rows = rows;
  plan.arrivals = arrivals;
  plan.matrix_rows = padded ? expert_rows : args.is_static ? args.capacity.rows : rows;
  plan.widest_padding = padded ? expert_rows : args.capacity.align - 1;
}

// Each step is for the whole block, which syncs between them. They leave the first warp free.
class RowLayout {
 public:
  EP_DEVICE RowLayout(const Team& team, const Context& context, const DispatchArgs& args,
                      const Handshake& handshake, const Tallies& tallies)
      : team_(team),
        context_(context),
        args_(args),
        handshake_(handshake),
        tallies_(tallies),
        received_(*reinterpret_cast<RowCounts*>(team.block_memory())) {}

  // Fills the `sums` of the flags.
  EP_DEVICE void sum_over_ranks() const {
    prefetch(team_, context_.first_expert, (context_.ranks + 1) * sizeof(int32_t));
    const int32_t* const counts = context_.own_flags().counts(handshake_.epoch(), 0);
    int32_t* const sums = context_.own_flags().sums(0);
    const int own_column = context_.rank_column(context_.rank);
    each_from_last_thread(team_, tallies_.columns, [&](int column) {
      constexpr int kBatch = 8;  // loads in flight
      int sum = 0;
      each(0, context_.ranks, kBatch, [&](int start) {
        int batch[kBatch];
        for (int i = 0; i < kBatch; ++i) {
          batch[i] =
              counts[smaller(start + i, context_.ranks - 1) * context_.most_columns + column];
        }
        for (int i = 0; i < kBatch && start + i < context_.ranks; ++i) {
          if (handshake_.leaves_out(start + i)) batch[i] = 0;
          sums[(start + i) * context_.most_columns + column] = sum;
          if (start + i == context_.rank) tallies_.before_rank()[column] = sum;
          if (column == own_column) describe_source(context_, args_, start + i, sum, batch[i]);
          sum += batch[i];
        }
      });
      tallies_.total()[column] = sum;
    });
  }

  EP_DEVICE void lay_out_ranks() const {
    each_from_last_warp(team_, context_.ranks, [&](int rank) { lay_out(rank); });
  }

  // One warp. All ranks know all capacities, so they find the same overflow without another
  // message.
  EP_DEVICE Status check_capacities() const {
    const int rank = find_first(team_, context_.ranks, [&](int peer) {
      const Capacity capacity = handshake_.header_of(peer).capacity;
      const bool is_full =
          (received_.rows[peer] > capacity.rows) | (arrivals_on(peer) > capacity.arrivals);
      return is_full && !handshake_.leaves_out(peer);
    });
    if (rank == context_.ranks) [[likely]]
      return context_.spans_nodes && overflows() ? Status::kOverflow : Status::kOk;
    const Capacity capacity = handshake_.header_of(rank).capacity;
    Refusal refusal{rank, Cause::kRows, received_.rows[rank], capacity.rows};
    if (received_.rows[rank] <= capacity.rows) {
      refusal = {rank, Cause::kArrivals, arrivals_on(rank), capacity.arrivals};
    } else if (args_.layout == Layout::kPadded) {
      refusal = {rank, Cause::kRows, common_rows(rank, capacity), capacity.expert_rows};
    }
    return defer(team_, context_, refusal);
  }

 private:
  EP_DEVICE int arrivals_on(int rank) const { return tallies_.total()[context_.rank_column(rank)]; }

  EP_DEVICE bool overflows() const {
    return any_peer(team_, context_, [&](int peer) {
      return arrivals_on(peer) > handshake_.header_of(peer).space.arrivals &&
             !handshake_.leaves_out(peer);
    });
  }

  // The rows that each expert of a rank gets in padded layout.
  EP_DEVICE int common_rows(int rank, const Capacity& capacity) const {
    const int32_t* const counts = tallies_.total() + context_.first_expert[rank];
    int most = 0;
    each_lane(team_, context_.experts_on(rank),
              [&](int expert) { most = larger(most, counts[expert]); });
    return larger(capacity.expert_rows, round_up(warp_max(team_, most), capacity.align));
  }

  // Puts one rank's experts one after another, each at a multiple of that rank's `align`.
  EP_DEVICE void lay_out(int rank) const {
    const Capacity capacity = handshake_.header_of(rank).capacity;
    const int first_column = context_.first_expert[rank];
    const int experts = context_.experts_on(rank);
    const bool padded = args_.layout == Layout::kPadded;
    int expert_rows = 0;
    if (padded) [[unlikely]]
      expert_rows = common_rows(rank, capacity);
    const bool too_many = int64_t{experts} * expert_rows >= INT32_MAX;
    int end = 0;
    each(0, too_many ? 0 : experts, kLanes, [&](int first) {
      const int expert = first + team_.lane();
      const int count = expert < experts ? tallies_.total()[first_column + expert] : 0;
      int size = count;
      if (capacity.align != 1) [[unlikely]]
        size = round_up(count, capacity.align);
      if (padded && expert < experts) size = expert_rows;
      const int through = inclusive_sum(team_, size);
      const int offset = end + through - size;
      end += team_.shuffle(through, kLanes - 1);
      if (expert >= experts) return;
      tallies_.before_rank()[first_column + expert] += offset;
      if (rank != context_.rank) return;
      describe_expert(context_, args_, expert, {offset, count});
      if (args_.expert_load != nullptr) platform::atomic_count(args_.expert_load[expert], count);
    });
    if (team_.lane() != 0) return;
    const int rows = too_many ? INT32_MAX : args_.by_rank() ? arrivals_on(rank) : end;
    received_.rows[rank] = rows;
    if (args_.rank_load != nullptr) args_.rank_load[rank] = rows;
    if (rank == context_.rank)
      describe_rows(context_, args_, rows, arrivals_on(rank), end, expert_rows);
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const Handshake& handshake_;
  const Tallies& tallies_;
  RowCounts& received_;
};

}  // namespace ep
