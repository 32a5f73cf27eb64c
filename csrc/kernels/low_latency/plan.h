// The low-latency form of the steps in plan.h and layout.h: one block has a thread for each slot,
// and a warp for each rank. It leaves the same numbers.
#pragma once

#include "kernels/post.h"

namespace ep::low_latency {

// Each step is for the whole block, and they come in this order.
class BlockPlanner {
 public:
  // Starts the loads, and clears the block's memory meanwhile.
  EP_DEVICE BlockPlanner(const Team& team, const Context& context, const DispatchArgs& args,
                         const Handshake& handshake, const Shares& shares)
      : team_(team),
        context_(context),
        args_(args),
        handshake_(handshake),
        tallies_{reinterpret_cast<int32_t*>(team.block_memory() + sizeof(RowCounts)), 1, 0,
                 context.columns()},
        has_slots_(team.warp_in_block() < shares.warps),
        rank_(team.block_warps() - 1 - team.warp_in_block()) {
    if (has_slots_) {
      const int in_warp = context.by_top_k.divide(team.lane());
      token_ = team.warp_in_block() * shares.tokens_per_warp.value + in_warp;
      first_lane_ = in_warp * context.top_k;
      if (in_warp < shares.tokens_per_warp.value && token_ < args.tokens) {
        index_ = token_ * context.top_k + team.lane() - first_lane_;
        id_ = args.id_at(index_);
        if (args.weighted) weight_ = args.weights[index_];
      }
      each_lane(team, context.columns(), [&](int column) { own_lanes()[column] = 0; });
    }
    if (team.is_among_last(kClearingWarps)) {
      const Team last = team.last(kClearingWarps);
      Planner::prefetch_tables(last, context, args);
      each_in_block(last, context.columns(), [&](int column) { tallies_.total()[column] = 0; });
    }
    team.sync_block();
  }

  EP_DEVICE const Tallies& tallies() const { return tallies_; }

  // True if some slot names no expert.
  EP_DEVICE bool number() {
    bool bad = false;
    if (has_slots_) {
      const bool avoids =
          any_peer(team_, context_, [&](int peer) { return is_avoided(context_, peer); });
      const ExpertLocation location = locate(context_, args_, index_, id_, avoids, bad);
      slot_ = {location.expert, -1, -1, int16_t(location.rank), 0};
      number_within_warp();
    }
    bad = team_.any_in_block(bad);
    if (slot_.rank >= 0) {
      each(0, team_.warp_in_block(), 1, [&](int warp) {
        slot_.row += platform::count_lanes(lanes_of(warp)[expert_column_]);
        if (slot_.arrival >= 0)
          slot_.arrival += platform::count_lanes(lanes_of(warp)[rank_column()]);
      });
    }
    return bad;
  }

  EP_DEVICE void send() {
    if (has_slots_) post_slot();
    if (rank_ > context_.ranks) return;
    first_column_ = context_.first_expert[rank_];
    columns_ = has_rank() ? context_.experts_on(rank_) : context_.ranks;
    if (!has_rank() || is_avoided(context_, rank_)) return;
    int32_t* const counts = context_.flags_of(rank_).counts(handshake_.epoch(), context_.rank);
    each_lane(team_, context_.columns(),
              [&](int column) { counts[column] = tallies_.total()[column]; });
  }

  // Once the peers have come. The warp after the ranks' takes the columns that count arrivals.
  // False if some rank lacks the capacity.
  EP_DEVICE bool lay_out() {
    if (rank_ > context_.ranks) return true;
    const int owner = has_rank() ? rank_ : smaller(team_.lane(), context_.ranks - 1);
    const Capacity capacity = context_.own_flags().header(handshake_.epoch(), owner).capacity;
    const bool padded = args_.layout == Layout::kPadded;
    bool fits = true;
    each(0, columns_, kLanes, [&](int first) {
      const int column = first_column_ + first + team_.lane();
      const bool is_real = first + team_.lane() < columns_;
      const Sums sums = is_real ? sum_over_sources(column) : Sums{};
      int offset = 0;
      if (has_rank()) {
        int size = capacity.align == 1 ? sums.total : round_up(sums.total, capacity.align);
        fits &= !padded || size <= capacity.expert_rows;
        if (padded && is_real) size = capacity.expert_rows;
        const int through = inclusive_sum(team_, size);
        offset = end_ + through - size;
        end_ += team_.shuffle(through, kLanes - 1);
      } else {
        fits = sums.total <= capacity.arrivals && (!args_.by_rank() || sums.total <= capacity.rows);
      }
      if (!is_real) return;
      tallies_.before_rank()[column] = offset + sums.before_rank;
      tallies_.total()[column] = sums.total;
      if (rank_ == context_.rank)
        describe_expert(context_, args_, first + team_.lane(), {offset, sums.total});
    });
    return fits && (args_.by_rank() || end_ <= capacity.rows);
  }

  // If `lay_out` has held on all ranks, and the block has synced.
  EP_DEVICE void describe() const {
    const auto arrivals_on = [&](int rank) { return tallies_.total()[context_.rank_column(rank)]; };
    if (rank_ == context_.ranks && team_.lane() < context_.ranks) {
      const Flags flags = context_.own_flags();
      const int source = team_.lane(), column = context_.rank_column(context_.rank);
      describe_source(context_, args_, source, flags.sums(source)[column],
                      flags.counts(handshake_.epoch(), source)[column]);
    }
    if (!has_rank()) return;
    const int rows = args_.by_rank() ? arrivals_on(rank_) : end_;
    if (args_.rank_load != nullptr && team_.lane() == 0) args_.rank_load[rank_] = rows;
    if (rank_ != context_.rank) return;
    if (team_.lane() == 0) {
      describe_rows(context_, args_, rows, arrivals_on(rank_), end_, args_.capacity.expert_rows);
      args_.plan->status = Status::kOk;
    }
    each_lane(team_, args_.expert_load != nullptr ? columns_ : 0, [&](int expert) {
      platform::atomic_count(args_.expert_load[expert], tallies_.total()[first_column_ + expert]);
    });
  }

  // After either layout.
  EP_DEVICE void finish() const {
    if (index_ < 0) return;
    Slot slot = slot_;
    if (slot.rank >= 0) {
      if (slot.arrival >= 0) slot.arrival += tallies_.before_rank()[rank_column()];
      slot.row = args_.by_rank() ? slot.arrival : slot.row + tallies_.before_rank()[expert_column_];
    }
    args_.plan->slots()[index_] = slot;
  }

 private:
  static constexpr int kClearingWarps = 4;

  EP_DEVICE bool has_rank() const { return rank_ < context_.ranks; }
  EP_DEVICE int rank_column() const { return context_.rank_column(slot_.rank); }

  // For each column, the warp's lanes that count in it.
  EP_DEVICE LaneMask* lanes_of(int warp) const {
    return reinterpret_cast<LaneMask*>(tallies_.of_block(0)) + warp * context_.columns();
  }
  EP_DEVICE LaneMask* own_lanes() const { return lanes_of(team_.warp_in_block()); }

  // These atomics commute, so the numbers do not depend on their order.
  EP_DEVICE void number_within_warp() {
    const bool is_routed = slot_.rank >= 0;
    if (is_routed) {
      expert_column_ = context_.expert_column(slot_);
      platform::atomic_or(own_lanes()[expert_column_], LaneMask{1} << team_.lane());
      platform::atomic_or(own_lanes()[rank_column()], LaneMask{1} << team_.lane());
      platform::atomic_take(tallies_.total()[expert_column_], 1);
    }
    team_.sync_warp();
    const LaneMask same_rank = is_routed ? own_lanes()[rank_column()] : 0;
    const LaneMask siblings = same_rank & ((LaneMask{1} << context_.top_k) - 1) << first_lane_;
    const bool is_last = siblings >> team_.lane() == 1;
    const LaneMask arriving = same_rank & team_.ballot(is_last);
    team_.sync_warp();
    if (!is_routed) return;
    slot_.row = count_before(team_, own_lanes()[expert_column_]);
    slot_.rows_on_rank = int16_t(args_.by_rank() ? 1 : platform::count_lanes(siblings));
    if (!is_last) return;
    slot_.arrival = count_before(team_, arriving);
    own_lanes()[rank_column()] = arriving;
    platform::atomic_take(tallies_.total()[rank_column()], 1);
  }

  EP_DEVICE void post_slot() const {
    const Address address = args_.scratch.of_epoch(handshake_.epoch()).metadata.address;
    const auto on = [&](int rank) {
      return PostedMetadata{context_, context_.resolve_visible(rank, address)};
    };
    const PostedSlot posted{slot_.rank, slot_.expert, larger(slot_.row, 0), weight_};
    const PostedMetadata receiver = on(larger<int>(slot_.rank, 0));
    const bool carries_token = slot_.arrival >= 0;
    if (carries_token) receiver.tokens_from(context_.rank)[slot_.arrival] = token_;
    if (!context_.masks && index_ >= 0) on(context_.rank).slots_of(0)[index_] = posted;
    const auto own = carries_token ? uint64_t(receiver.slots_of(context_.rank)) : 0;
    each(first_lane_, first_lane_ + (context_.masks ? context_.top_k : 0), 1, [&](int lane) {
      auto* const slots = reinterpret_cast<PostedSlot*>(shuffle_wide(team_, own, lane % kLanes));
      if (slots != nullptr && index_ >= 0) slots[index_] = posted;
    });
  }

  struct Sums {
    int before_rank = 0;
    int total = 0;
  };

  // Also fills the `sums` of the flags.
  EP_DEVICE Sums sum_over_sources(int column) const {
    constexpr int kBatch = 8;  // loads in flight
    const int32_t* const counts = context_.own_flags().counts(handshake_.epoch(), 0) + column;
    int32_t* const before = context_.own_flags().sums(0) + column;
    const uint32_t step = context_.most_columns;
    Sums sums;
    each(0, context_.ranks, kBatch, [&](int first) {
      int batch[kBatch];
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i)
        batch[i] = first + i < context_.ranks ? counts[(first + i) * step] : 0;
      EP_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < context_.ranks) before[(first + i) * step] = sums.total;
        if (first + i == context_.rank) sums.before_rank = sums.total;
        sums.total += batch[i];
      }
    });
    return sums;
  }

  const Team& team_;
  const Context& context_;
  const DispatchArgs& args_;
  const Handshake& handshake_;
  const Tallies tallies_;
  // This thread's slot, if `index_` is not -1.
  const bool has_slots_;
  int token_ = 0;
  int first_lane_ = 0;  // of that token
  int index_ = -1;
  int64_t id_ = -1;
  float weight_ = 0;
  Slot slot_{-1, -1, -1, -1, 0};
  int expert_column_ = 0;
  // This warp's rank, if there are so many. The last warps are the least likely to have slots.
  const int rank_;
  int first_column_ = 0;
  int columns_ = 0;
  int end_ = 0;  // of its experts' rows
};

}  // namespace ep::low_latency
