// Swaps the counts of a dispatch, and works out from them where every rank's rows will lie.
// Both protocols end their first kernel with this, in one block.
#pragma once

#include "kernels/signals.h"

namespace ep {

EP_DEVICE Tallies tallies_of(const Context& context) {
  return {context.tallies, context.tally_warps, context.columns()};
}

EP_DEVICE int64_t id_at(const DispatchArgs& args, int slot) {
  return args.wide_ids ? static_cast<const int64_t*>(args.ids)[slot]
                       : static_cast<const int32_t*>(args.ids)[slot];
}

// Rank -1 for a skipped slot, and for a bad one, which it records.
EP_DEVICE Home find_home(const Context& context, int64_t id, int slot) {
  if (id >= 0 && id < context.experts) return context.homes[id];
  if (id != -1) platform::atomic_max(context.state->bad_slot_key, kNoBadSlot - slot);
  return {-1, -1};
}

// The slots of one token on one rank.
struct Siblings {
  int count = 0;
  int last = -1;
};

EP_DEVICE Siblings find_siblings(const Context& context, const Slot* slots, int index) {
  Siblings siblings;
  const int first = index - index % context.top_k;
  for (int other = first; other < first + context.top_k; ++other) {
    if (slots[other].rank == slots[index].rank) siblings = {siblings.count + 1, other};
  }
  return siblings;
}

// Replaces `rows` entries of a column by their exclusive prefix sums, and returns the total.
EP_DEVICE int scan_column(const Context& context, int32_t* first, int rows) {
  constexpr int kBatch = 16;  // loads in flight
  int sum = 0;
  for (int start = 0; start < rows; start += kBatch) {
    int counts[kBatch];
    for (int i = 0; i < kBatch; ++i) {
      counts[i] = start + i < rows ? first[(start + i) * context.columns()] : 0;
    }
    for (int i = 0; i < kBatch; ++i) {
      if (start + i < rows) first[(start + i) * context.columns()] = sum;
      sum += counts[i];
    }
  }
  return sum;
}

// Leaves each source's counts in `Flags` replaced by the sums of the sources before it.
class Surveyor {
 public:
  EP_DEVICE Surveyor(const Team& team, const Context& context, const DispatchArgs& args)
      : team_(team),
        context_(context),
        args_(args),
        tallies_(tallies_of(context)),
        counts_(context.flags_of(context.rank).counts(context.state->epoch, 0)) {}

  EP_DEVICE void run() const {
    for (int column = team_.thread_in_block(); column < tallies_.columns;
         column += Team::kBlockThreads) {
      tallies_.total()[column] = scan_column(context_, counts_ + column, context_.ranks);
      tallies_.before_rank()[column] = before(context_.rank, column);
    }
    team_.sync_block();
    for (int rank = team_.warp_in_block(); rank < context_.ranks; rank += platform::kBlockWarps) {
      lay_out(rank);
    }
    if (team_.warp_in_block() == platform::kBlockWarps - 1) count_own_arrivals();
    if (!args_.is_static) return;
    team_.sync_block();
    if (team_.warp_in_block() == 0) check_rooms();
  }

 private:
  EP_DEVICE int before(int source, int column) const {
    return source < context_.ranks ? counts_[source * tallies_.columns + column]
                                   : tallies_.total()[column];
  }

  EP_DEVICE int arrivals_on(int rank) const { return tallies_.total()[context_.rank_column(rank)]; }

  // The rows that each expert of a rank gets in padded layout.
  EP_DEVICE int common_rows(int rank, const Room& room) const {
    const int32_t* const counts = tallies_.total() + context_.first_expert[rank];
    int most = 0;
    for (int expert = team_.lane(); expert < context_.experts_on(rank); expert += kLanes) {
      most = larger(most, counts[expert]);
    }
    return larger(room.expert_rows, round_up(warp_max(team_, most), room.align));
  }

  // Puts one rank's experts one after another, each at a multiple of that rank's `align`.
  EP_DEVICE void lay_out(int rank) const {
    Peer& peer = context_.state->peers[rank];
    const Room room = peer.room;
    const int first_column = context_.first_expert[rank];
    const int experts = context_.experts_on(rank);
    const bool padded = args_.layout == Layout::kPadded;
    const int expert_rows = padded ? common_rows(rank, room) : 0;
    const bool too_many = int64_t{experts} * expert_rows >= INT32_MAX;
    int end = 0;
    for (int first = 0; first < experts && !too_many; first += kLanes) {
      const int expert = first + team_.lane();
      const int count = expert < experts ? tallies_.total()[first_column + expert] : 0;
      const int size = padded && expert < experts ? expert_rows : round_up(count, room.align);
      const int through = inclusive_sum(team_, size);
      const int offset = end + through - size;
      end += team_.shuffle(through, kLanes - 1);
      if (expert >= experts) continue;
      tallies_.before_rank()[first_column + expert] += offset;
      if (rank != context_.rank) continue;
      args_.plan->spans()[expert] = {offset, count};
      args_.counts[expert] = count;
      if (!args_.by_rank()) args_.offsets[expert] = offset;
    }
    if (team_.lane() != 0) return;
    const int rows = too_many ? INT32_MAX : args_.by_rank() ? arrivals_on(rank) : end;
    peer.rows_needed = rows;
    if (rank != context_.rank) return;
    Plan& plan = *args_.plan;
    plan.spans()[experts] = {end, 0};
    if (!args_.by_rank()) args_.offsets[experts] = end;
    plan.rows = rows;
    plan.matrix_rows = padded ? expert_rows : args_.is_static ? room.rows : rows;
    plan.widest_padding = padded ? expert_rows : room.align - 1;
  }

  EP_DEVICE void count_own_arrivals() const {
    const int column = context_.rank_column(context_.rank);
    for (int source = team_.lane(); source < context_.ranks; source += kLanes) {
      const int first = before(source, column);
      const int count = before(source + 1, column) - first;
      args_.rank_counts[source] = count;
      if (source != context_.rank) continue;
      args_.plan->arrivals = arrivals_on(source);
      args_.plan->first_own_arrival = first;
      args_.plan->own_arrivals = count;
    }
  }

  // All ranks know all rooms, so they find the same overflow without another message.
  EP_DEVICE void check_rooms() const {
    const Peer* const peers = context_.state->peers;
    const int rank = find_first(team_, context_.ranks, [&](int peer) {
      return (peers[peer].rows_needed > peers[peer].room.rows) |
             (arrivals_on(peer) > peers[peer].room.arrivals);
    });
    if (rank == context_.ranks) return;
    const Room room = peers[rank].room;
    Refusal refusal{rank, Cause::kRows, peers[rank].rows_needed, room.rows};
    if (peers[rank].rows_needed <= room.rows) {
      refusal = {rank, Cause::kArrivals, arrivals_on(rank), room.arrivals};
    } else if (args_.layout == Layout::kPadded) {
      refusal = {rank, Cause::kRows, common_rows(rank, room), room.expert_rows};
    }
    const Verdict verdict = defer(team_, context_, refusal);
    if (team_.lane() == 0) args_.plan->verdict = context_.state->verdict = verdict;
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const Tallies tallies_;
  int32_t* const counts_;
};

// One block, once this rank's counts are with its peers.
EP_DEVICE void agree_on_layout(const Team& team, const Context& context, const DispatchArgs& args,
                               int tokens_per_warp) {
  State& state = *context.state;
  if (team.warp_in_block() == 0) {
    const int bad_slot = kNoBadSlot - state.bad_slot_key;
    Header header = make_header(context, args, Phase::kPlan);
    header.room = args.room;
    if (bad_slot != kNoBadSlot) {
      header.status = Verdict::kRefused;
      header.refusal = {context.rank, Cause::kExpert, id_at(args, bad_slot), bad_slot};
    }
    const Verdict verdict = swap_headers(team, context, args, header);
    if (team.lane() == 0) {
      Plan plan{};
      plan.id = header.epoch;
      plan.verdict = verdict;
      plan.bad_slot = bad_slot;
      plan.tokens_per_warp = tokens_per_warp;
      plan.slot_count = args.tokens * context.top_k;
      *args.plan = plan;
      state.bad_slot_key = 0;
    }
  }
  team.sync_block();
  if (state.verdict == Verdict::kGo) Surveyor(team, context, args).run();
}

}  // namespace ep
