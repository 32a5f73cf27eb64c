// A round's packets, as its source writes them and as a gateway reads them. A token has metadata
// for each other node that it goes to. Each step is for a whole block.
#pragma once

#include "kernels/network/tasks.h"
#include "kernels/network/token_checks.h"

namespace ep {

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
    each(team_.warp_in_block(), links_.outward(), team_.block_warps(), [&](int link) {
      write_token_metas(link, slots, weights, [](int, Slot slot) { return slot; });
    });
    team_.sync_block();
  }

  // One warp, for one link. The gateway gets `as_sent(token, slot)`.
  template <class AsSent>
  EP_DEVICE PacketSize write_token_metas(int link, const Slot* slots, const float* weights,
                                         AsSent as_sent) const {
    const int top_k = context_.top_k, lane = team_.anew().lane(), node = network_.node_at(link);
    char* const packet = buffer(link);
    PacketSize load;
    each(run_.first, run_.first + run_.tokens, kLanes, [&](int first_token) {
      const int count = smaller(run_.first + run_.tokens - first_token, kLanes) * top_k;
      const int64_t first = int64_t{first_token} * top_k;
      const auto goes = [&](int index) {
        const int rank = index < count ? slots[first + index].rank : -1;
        return rank >= 0 && network_.node_of[rank] == node;
      };
      // A lane has a token here, and a slot within the loops.
      int there = 0;
      int last = -1;
      each(0, count, kLanes, [&](int at) {
        const LaneMask own = team_.ballot(goes(at + lane)) & ~lanes_below(lane * top_k - at) &
                             lanes_below((lane + 1) * top_k - at);
        there += platform::count_lanes(own);
        if (own != 0) last = at + platform::highest_lane(own);
      });
      const LaneMask going = team_.ballot(there > 0);
      const int record = load.records + count_before(team_, going);
      const bool has_row_for_each = form_.rows_each > 1;
      const int first_row =
          has_row_for_each ? load.rows + inclusive_sum(team_, there) - there : record;
      const auto meta_of = [&](int number) {
        return form_.token_meta(packet + PacketLayout::kTokenMetaAt, number);
      };
      if (there > 0) meta_of(record).end() = {first_token + lane, first_row};
      each(0, count, kLanes, [&](int at) {
        const int index = at + lane, holder = context_.by_top_k.divide(smaller(index, count - 1));
        const int token = first_token + holder, k = index - holder * top_k;
        const int its_record = team_.shuffle(record, holder),
                  its_last = team_.shuffle(last, holder);
        const bool is_there = goes(index);
        const LaneMask lanes = team_.ballot(is_there);
        const int row = has_row_for_each ? load.rows + count_before(team_, lanes) : its_record;
        load.rows += platform::count_lanes(lanes);
        if (index >= count || its_last < 0) return;
        const TokenMeta token_meta = meta_of(its_record);
        token_meta.slots[k] =
            is_there ? as_sent(token, slots[first + index]) : Slot{-1, -1, -1, -1, 0};
        if (weights != nullptr) token_meta.weights()[k] = weights[first + index];
        if (!is_there) return;
        packet_slot(token, k) = {int16_t(link), int16_t(its_record), int16_t(row),
                                 index == its_last};
      });
      load.records += platform::count_lanes(going);
      if (!has_row_for_each) load.rows = load.records;
    });
    if (lane == 0) {
      send_state_.loads[link] = *reinterpret_cast<PacketSize*>(packet) = load;
      send_state_.first_rows[link] = packet + form_.row_at(load, 0);
    }
    return load;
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
        at_(links_.cargo(link) != Cargo::kNone ? form.inline_at() : 0),
        buffer_(links_.buffer(link, round) + at_),
        link_(link),
        round_(round),
        workspace_(context.network->workspaces[team.block()]) {}

  // False unless all that it names lies within the packet, and within this node's buffers.
  EP_DEVICE bool open() const {
    const int64_t room = context_.network->staging_buffers.shape.bytes - at_;
    if (room < PacketLayout::kTokenMetaAt) return false;
    if (team_.thread_in_block() == 0)
      workspace_.load = *reinterpret_cast<const PacketSize*>(buffer_);
    team_.sync_block();
    if (!form_.holds(load(), room)) return false;
    BufferLoads<FourWords, 3>(buffer_ + PacketLayout::kTokenMetaAt,
                              load().records * form_.token_meta_bytes() / sizeof(FourWords),
                              team_.thread_in_block(), team_.block_threads())
        .each([&](int index, FourWords four) {
          reinterpret_cast<FourWords*>(workspace_.token_metas)[index] = four;
        });
    team_.sync_block();
    const TokenChecks checks{context_, args_, form_};
    bool unsound = false;
    each_in_block(team_, load().records * context_.top_k, [&](int index) {
      const int record = context_.by_top_k.divide(index), k = index - record * context_.top_k;
      unsound |= !checks.is_sound(token_meta(record), k, load());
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
