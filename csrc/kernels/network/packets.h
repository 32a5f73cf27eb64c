// A round's packets, as its source writes them and as a gateway reads them. A token has metadata
// for each other node that it goes to. Each step is for a whole block.
#pragma once

#include "kernels/network/tasks.h"
#include "kernels/token.h"

namespace ep {

// Before the handshake, which posts the packets that `pack(Run)` fills. If a staging buffer is
// still away, the header has to wait for it, and the tokens follow in a round of their own.
template <class Pack>
EP_DEVICE void pack_inline(const Team& team, const Context& context, int tokens, Pack pack) {
  Network& network = *context.network;
  const Links links(team, context);
  const uint64_t round = network.sent;
  bool is_away = false;
  each_in_block(team, links.outward(),
                [&](int link) { is_away |= !links.is_free_for(link, round); });
  if (team.any_in_block(is_away)) return;
  if (team.thread_in_block() == 0) network.sent_inline = round + 1;
  pack(Run{round, 0, tokens, true});
}

// In a staging buffer, behind room for the longest request.
EP_DEVICE int inline_sums_at(const Context& context, const PacketLayout& form) {
  const int most =
      form.most_inline(context.max_tokens, context.network->staging_buffers.shape.bytes);
  return form.inline_at() + int(form.row_at({most, most}, 0));
}

// One for each outward link.
class OwnPackets {
 public:
  EP_DEVICE OwnPackets(const Team& team, const Context& context, const PacketLayout& form,
                       const Run& run)
      : team_(team),
        context_(context),
        network_(*context.network),
        links_(team, context),
        form_(form),
        run_(run),
        send_state_(network_.send_states[network_.staging_buffer_of(run.round)]) {}

  // Gives every slot on another node its packet slot. `weights` may be null.
  EP_DEVICE void write_token_metas(const Slot* slots, const float* weights) const {
    write_token_metas(slots, weights, [](int, Slot slot) { return slot; });
  }

  // The gateways get `as_sent(token, slot)`.
  template <class AsSent>
  EP_DEVICE void write_token_metas(const Slot* slots, const float* weights, AsSent as_sent) const {
    each(team_.warp_in_block(), links_.outward(), team_.block_warps(), [&](int link) {
      PacketSize load;
      each(0, run_.tokens, kLanes, [&](int first) {
        const int token = run_.first + first + team_.lane();
        const int top_k = first + team_.lane() < run_.tokens ? context_.top_k : 0;
        const Slot* const own = slots + int64_t{token} * top_k;
        int there = 0;
        each(0, top_k, 1, [&](int k) { there += goes_by(link, own[k]); });
        const int rows = smaller(there, form_.rows_each);
        const LaneMask going = team_.ballot(there > 0);
        const int through = inclusive_sum(team_, rows);
        if (there > 0) {
          write_token_meta(
              link, load.records + count_before(team_, going), {token, load.rows + through - rows},
              there, own, weights != nullptr ? weights + int64_t{token} * top_k : nullptr, as_sent);
        }
        load.records += platform::count_lanes(going);
        load.rows += team_.shuffle(through, kLanes - 1);
      });
      if (team_.lane() != 0) return;
      send_state_.loads[link] = *reinterpret_cast<PacketSize*>(buffer(link)) = load;
      send_state_.first_rows[link] = buffer(link) + form_.row_at(load, 0);
    });
    team_.sync_block();
  }

  // The first `bytes(load)` of each.
  template <class Bytes>
  EP_DEVICE void post(Bytes bytes) const {
    team_.sync_block();
    if (team_.warp_in_block() != 0) return;
    each_lane(team_, links_.outward(),
              [&](int link) { links_.post(link, run_.round, 0, bytes(send_state_.loads[link])); });
    links_.wake_proxy();
  }

  // The same for inline packets, which the handshake posts.
  template <class Bytes>
  EP_DEVICE void leave_for_header(Bytes bytes) const {
    each_in_block(team_, links_.outward(), [&](int link) {
      const int end = form_.inline_at() + int(bytes(send_state_.loads[link]));
      send_state_.inline_packets[link] = {Cargo::kTokens, end, -1};
    });
  }

  // All that a combine sends.
  EP_DEVICE auto request_bytes() const {
    return [this](PacketSize load) { return form_.extra_at(load, 0); };
  }

  // Before the answers are used. A rank that was masked before its answer came has none.
  EP_DEVICE void drop_unanswered() const {
    if (!context_.masks) return;
    each_in_block(team_, links_.outward(), [&](int link) {
      if (links_.has_landed(link, run_.round)) return;
      send_state_.loads[link] = {};
      if (context_.active != nullptr) context_.active[network_.peer[link]] = false;
    });
    team_.sync_block();
  }

  // Before the answers are used. Sums that came with a gateway's header take their place.
  EP_DEVICE void find_inline_sums() const {
    if (!run_.is_inline) return;
    each_inline_sum([&](int link, int from, uint64_t round) {
      send_state_.first_rows[link] = links_.buffer(from, round) + inline_sums_at(context_, form_);
    });
    team_.sync_block();
  }

  // After they have been added.
  EP_DEVICE void return_inline_sums() const {
    if (!run_.is_inline) return;
    team_.sync_block();
    each_inline_sum([&](int, int from, uint64_t round) {
      links_.post(from, round, 0, 0);
      platform::store_release(network_.served[from], round + 1);
    });
    if (team_.warp_in_block() == 0) links_.wake_proxy();
  }

  // Any thread.
  EP_DEVICE bool has_swapped_sums(int link) const {
    return run_.is_inline && send_state_.inline_packets[link].sums_link >= 0;
  }

  // Any thread, for a slot on another node.
  EP_DEVICE bool is_answered(const PacketSlot& packet_slot) const {
    return !context_.masks || send_state_.loads[packet_slot.link].records != 0;
  }
  EP_DEVICE PacketSlot& packet_slot(int token, int k) const {
    return send_state_.packet_slots[(token - run_.first) * context_.top_k + k];
  }
  EP_DEVICE char* row(const PacketSlot& packet_slot) const {
    return send_state_.first_rows[packet_slot.link] + int64_t{packet_slot.row} * form_.row_bytes;
  }
  EP_DEVICE char* extra(const PacketSlot& packet_slot) const {
    return buffer(packet_slot.link) +
           form_.extra_at(send_state_.loads[packet_slot.link], packet_slot.record);
  }

 private:
  EP_DEVICE char* buffer(int link) const {
    return links_.buffer(link, run_.round) + (run_.is_inline ? form_.inline_at() : 0);
  }

  // On the first warp.
  template <class Step>
  EP_DEVICE void each_inline_sum(Step step) const {
    each_lane(team_, team_.warp_in_block() == 0 ? links_.outward() : 0, [&](int link) {
      const int from = send_state_.inline_packets[link].sums_link;
      if (from >= 0) step(link, from, network_.served_end[from]);
    });
  }

  EP_DEVICE bool goes_by(int link, const Slot& slot) const {
    return slot.rank >= 0 && network_.node_of[slot.rank] == network_.node_at(link);
  }

  template <class AsSent>
  EP_DEVICE void write_token_meta(int link, int record, TokenMetaEnd end, int there,
                                  const Slot* slots, const float* weights, AsSent as_sent) const {
    const TokenMeta token_meta =
        form_.token_meta(buffer(link) + PacketLayout::kTokenMetaAt, record);
    int seen = 0;
    each(0, context_.top_k, 1, [&](int k) {
      const bool goes = goes_by(link, slots[k]);
      token_meta.slots[k] = goes ? as_sent(end.token, slots[k]) : Slot{-1, -1, -1, -1, 0};
      if (weights != nullptr) token_meta.weights()[k] = weights[k];
      if (!goes) return;
      const int row = end.first_row + smaller(seen, form_.rows_each - 1);
      packet_slot(end.token, k) = {int16_t(link), int16_t(record), int16_t(row), ++seen == there};
    });
    token_meta.end() = end;
  }

  const Team& team_;
  const Context& context_;
  Network& network_;
  const Links links_;
  const PacketLayout& form_;
  const Run& run_;
  SendState& send_state_;
};

class SourcePacket {
 public:
  static constexpr bool kIsAskedFor = true;

  EP_DEVICE SourcePacket(const Team& team, const Context& context, const TransferArgs& args,
                         const PacketLayout& form, int link, uint64_t round)
      : team_(team),
        context_(context),
        args_(args),
        links_(team, context),
        form_(form),
        at_(links_.is_inline(link, round) ? form.inline_at() : 0),
        buffer_(links_.buffer(link, round) + at_),
        link_(link),
        round_(round),
        workspace_(choose_workspace()) {}

  // False unless all that it names lies within the packet, and within this node's buffers.
  EP_DEVICE bool open() const {
    struct alignas(16) Piece {
      uint32_t words[4];
    };
    const int64_t room = context_.network->staging_buffers.shape.bytes - at_;
    if (room < PacketLayout::kTokenMetaAt) return false;
    if (team_.thread_in_block() == 0)
      workspace_.load = *reinterpret_cast<const PacketSize*>(buffer_);
    team_.sync_block();
    const auto [records, rows] = load();
    if (records < 0 || records > form_.most_records() || rows < records ||
        rows > records * form_.rows_each || form_.bytes(load()) > room) {
      return false;
    }
    read_from_buffer<Piece, 3>(
        buffer_ + PacketLayout::kTokenMetaAt, records * form_.token_meta_bytes() / sizeof(Piece),
        team_.thread_in_block(), team_.block_threads(), [&](int index, Piece piece) {
          reinterpret_cast<Piece*>(workspace_.token_metas)[index] = piece;
        });
    team_.sync_block();
    if (is_inline_dispatch() && team_.thread_in_block() == 0) workspace_.route = args_.plan->id;
    bool unsound = false;
    each_in_block(team_, records * context_.top_k, [&](int index) {
      const int record = context_.by_top_k.divide(index), k = index - record * context_.top_k;
      const TokenMeta found = token_meta(record);
      unsound |= (is_inline_dispatch() && !finish(found.slots[k])) || !is_sound(found, k);
    });
    return !team_.any_in_block(unsound);
  }

  // The bytes from `begin` to `end` go with it.
  EP_DEVICE void send_back(int64_t begin, int64_t end) const {
    team_.sync_block();
    if (team_.warp_in_block() != 0) return;
    if (team_.lane() == 0) links_.post(link_, round_, at_ + begin, at_ + end);
    links_.wake_proxy();
  }

  // Any thread.
  EP_DEVICE int source() const { return context_.network->peer[link_]; }
  EP_DEVICE PacketSize load() const { return workspace_.load; }
  EP_DEVICE TokenMeta token_meta(int record) const {
    return form_.token_meta(workspace_.token_metas, record);
  }
  EP_DEVICE Token token(int record) const {
    const TokenMeta found = token_meta(record);
    return {found.slots, found.weights(), found.end().token, source()};
  }
  EP_DEVICE char* extra(int record) const { return buffer_ + form_.extra_at(load(), record); }
  EP_DEVICE char* row(int number) const { return buffer_ + form_.row_at(load(), number); }

 private:
  EP_DEVICE bool is_inline_dispatch() const { return at_ != 0 && form_.columns != 0; }

  EP_DEVICE Workspace& choose_workspace() const {
    const int way_back = is_inline_dispatch() ? links_.link_to_gateway(source()) : -1;
    return way_back >= 0 ? context_.network->kept[way_back]
                         : context_.network->workspaces[team_.block()];
  }

  // An inline dispatch left before the counts were known, so its rows and arrivals are numbered
  // among the source's own. False if one lies beyond the source's count.
  EP_DEVICE bool finish(Slot& slot) const {
    if (slot.rank == -1) return true;
    if (!below(slot.rank, context_.ranks) || !below(slot.expert, context_.experts_on(slot.rank)))
      return false;
    const Flags flags = context_.own_flags();
    const auto place = [&](int32_t& number, int column) {
      if (number == -1) return true;
      if (!below(number, flags.counts(context_.state->epoch, source())[column])) return false;
      // The plan has left where this rank's own numbers begin.
      const int own_first = Tallies{context_.tallies, 0, 0, 0}.before_rank()[column];
      number += own_first - flags.sums(context_.rank)[column] + flags.sums(source())[column];
      return true;
    };
    const int of_rank = context_.rank_column(slot.rank);
    return place(slot.arrival, of_rank) &&
           place(slot.row, args_.by_rank() ? of_rank : context_.expert_column(slot));
  }

  EP_DEVICE static bool below(int value, int end) { return value >= 0 && value < end; }

  // Of the token's other slots, which other threads may be finishing, it reads only the ranks.
  EP_DEVICE bool is_sound(const TokenMeta& token_meta, int k) const {
    const Slot slot = token_meta.slots[k];
    int there = 0;
    int siblings = 0;
    int last = k;
    each(0, context_.top_k, 1, [&](int other) {
      const int rank = token_meta.slots[other].rank;
      there += rank != -1;
      if (rank != slot.rank) return;
      ++siblings;
      last = other;
    });
    const auto [token, first_row] = token_meta.end();
    if (there == 0 || token < 0 || !context_.is_due(token) || first_row < 0 ||
        first_row > load().rows - smaller(there, form_.rows_each)) {
      return false;
    }
    if (slot.rank == -1) return slot.row == -1 && slot.arrival == -1;
    return slot.rows_on_rank == (args_.by_rank() ? 1 : siblings) && fits(slot, last == k);
  }

  EP_DEVICE bool fits(const Slot& slot, bool is_last) const {
    if (!below(slot.rank, context_.ranks) || !is_near(context_, slot.rank)) return false;
    const Header& header = context_.own_flags().header(context_.state->epoch, slot.rank);
    const Capacity capacity = header.capacity;
    const int arrivals = smaller(capacity.arrivals, header.space.arrivals);
    const bool has_row = is_last || !args_.by_rank();
    return below(slot.expert, context_.experts_on(slot.rank)) &&
           (has_row ? below(slot.row, capacity.rows) : slot.row == -1) &&
           (is_last ? below(slot.arrival, arrivals) : slot.arrival == -1);
  }

  const Team& team_;
  const Context& context_;
  const TransferArgs& args_;
  const Links links_;
  const PacketLayout& form_;
  const int at_;
  char* const buffer_;
  const int link_;
  const uint64_t round_;
  Workspace& workspace_;
};

}  // namespace ep
