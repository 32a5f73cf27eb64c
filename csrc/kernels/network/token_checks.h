// A gateway's checks of its copy of a token's metadata. Each is for one slot and one thread.
#pragma once

#include "kernels/network/links.h"
#include "kernels/token.h"

namespace ep {

struct TokenChecks {
  const Context& context;
  const TransferArgs& args;
  const PacketLayout& form;

  // An inline dispatch left before the counts were known, so its rows and arrivals are numbered
  // among the source's own. False if one lies beyond the source's count.
  EP_DEVICE bool finish(Slot& slot, int source) const {
    if (slot.rank == -1) return true;
    if (!below(slot.rank, context.ranks) || !below(slot.expert, context.experts_on(slot.rank)))
      return false;
    const Flags flags = context.own_flags();
    // Without branches, so that all loads are under way together.
    const auto place = [&](int32_t& number, int column) {
      const int count = flags.counts(context.state->epoch, source)[column];
      // The plan has left where this rank's own numbers begin.
      const int first = Tallies{context.tallies, 0, 0, 0}.before_rank()[column] -
                        flags.sums(context.rank)[column] + flags.sums(source)[column];
      const bool is_none = number == -1, is_counted = below(number, count);
      number += is_counted ? first : 0;
      return is_none | is_counted;
    };
    const int of_rank = context.rank_column(slot.rank);
    int32_t arrival = slot.arrival, row = slot.row;
    const bool has_arrival = place(arrival, of_rank);
    const bool has_row = place(row, args.by_rank() ? of_rank : context.expert_column(slot));
    slot.arrival = arrival;
    slot.row = row;
    return has_arrival && has_row;
  }

  // Of the token's other slots, which other threads may be finishing, it reads only the ranks.
  EP_DEVICE bool is_sound(const TokenMeta& token_meta, int k, PacketSize load) const {
    const Slot slot = token_meta.slots[k];
    int there = 0;
    int siblings = 0;
    int last = k;
    each(0, context.top_k, 1, [&](int other) {
      const int rank = token_meta.slots[other].rank;
      there += rank != -1;
      if (rank != slot.rank) return;
      ++siblings;
      last = other;
    });
    const auto [token, first_row] = token_meta.end();
    if (there == 0 || token < 0 || !context.is_due(token) || first_row < 0 ||
        first_row > load.rows - smaller(there, form.rows_each)) {
      return false;
    }
    if (slot.rank == -1) return slot.row == -1 && slot.arrival == -1;
    return slot.rows_on_rank == (args.by_rank() ? 1 : siblings) && fits(slot, last == k);
  }

 private:
  EP_DEVICE static bool below(int value, int end) { return value >= 0 && value < end; }

  EP_DEVICE bool fits(const Slot& slot, bool is_last) const {
    if (!below(slot.rank, context.ranks) || !is_near(context, slot.rank)) return false;
    const Header& header = context.own_flags().header(context.state->epoch, slot.rank);
    const Capacity capacity = header.capacity;
    const int arrivals = smaller(capacity.arrivals, header.space.arrivals);
    const bool has_row = is_last || !args.by_rank();
    return below(slot.expert, context.experts_on(slot.rank)) &&
           (has_row ? below(slot.row, capacity.rows) : slot.row == -1) &&
           (is_last ? below(slot.arrival, arrivals) : slot.arrival == -1);
  }
};

}  // namespace ep
