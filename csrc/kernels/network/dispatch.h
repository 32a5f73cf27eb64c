// A dispatch's transfer across nodes. A source reads each token once, and stores it on its own
// node's ranks and in one packet for each other node. A gateway stores it on that node's ranks.
#pragma once

#include "kernels/collect.h"
#include "kernels/network/packets.h"
#include "kernels/send.h"

namespace ep {

// `Source` is as in `NodeTransfer`.
template <int kNodes, class Source = void>
struct NetworkTransfer {
  static constexpr bool kScaled = !std::is_void_v<Source>;
  static constexpr int kRowBytes = 0;
  static constexpr bool kHasAnswers = false;

  const Team& team;
  const Context& context;
  const DispatchArgs& args;
  const PacketLayout form = PacketLayout::of(context, args);

  EP_DEVICE static Context specialize(const Context& context, const DispatchArgs& args) {
    return (kScaled ? context.carrying(args.scales) : context).template across<kNodes>();
  }

  EP_DEVICE void run() const {
    Tasks(team, context, Phase::kDispatchEnd).run(context.count_due(args.tokens), *this);
  }

  // For `PlanKernel`, once the slots are numbered. A gateway turns those numbers into rows.
  EP_DEVICE static void pack(const Team& team, const Launch<DispatchArgs>& launch,
                             const Numbering& numbering) {
    const Context context = specialize(launch.context, launch.args);
    const NetworkTransfer transfer{team, context, launch.args};
    pack_inline(team, context, launch.args.tokens, [&](const Run& run) {
      const OwnPackets packets(team, context, transfer.form, run);
      packets.write_token_metas(
          numbering.slots, transfer.sent_weights(), [&](int token, Slot slot) {
            if (slot.arrival >= 0)
              slot.arrival += numbering.before(token, context.rank_column(slot.rank));
            slot.row = launch.args.by_rank()
                           ? slot.arrival
                           : slot.row + numbering.before(token, context.expert_column(slot));
            return slot;
          });
      transfer.template store_rows<false>(packets, run, true);
      packets.leave_for_header([&](PacketSize load) { return transfer.form.bytes(load); });
    });
  }

  EP_DEVICE void send(const Run& run) const {
    const OwnPackets packets(team, context, form, run);
    if (!run.is_inline) packets.write_token_metas(args.plan->slots(), sent_weights());
    store_rows<true>(packets, run, !run.is_inline);
    if (!run.is_inline) packets.post([&](PacketSize load) { return form.bytes(load); });
  }

  EP_DEVICE bool serve(int link, uint64_t round) const {
    const SourcePacket packet(team, context, args, form, link, round);
    if (!packet.open()) return false;
    int near = 0;
    each_piece(packet.load().records, false, [&](Piece piece) {
      const TokenMeta token_meta = packet.token_meta(piece.index);
      const Token token = packet.token(piece.index);
      const RowList rows(team, context, [&](int k) { return near_row(token, k, piece, near); });
      if (piece.is_first() && sends_metadata()) send_metadata<kScaled>(team, context, args, token);
      platform::copy_row<0>(team, packet.row(token_meta.end().first_row), rows.rows, rows.size,
                            piece.range);
      if (!kScaled || !piece.is_first()) return;
      send_scales(team, context, args, reinterpret_cast<const float*>(packet.extra(piece.index)),
                  [&](int k) { return place_of_scales(context, args, token, k); });
    });
    packet.send_back(0, 0);
    add_traffic(team, context.state->traffic.dispatched, near);
    return true;
  }

 private:
  // On this node's ranks, in the packets, or both.
  template <bool kOnNode>
  EP_DEVICE void store_rows(const OwnPackets& packets, const Run& run, bool in_packets) const {
    const bool cast = kScaled && args.scales.cast;
    int near = 0;
    int far = 0;
    each_piece(run.tokens, cast, [&](Piece piece) {
      const Token token = Token::own(context, args, run.first + piece.index);
      // The token's place on another node, if slot k takes it there.
      const auto far_place = [&](int k, auto place) -> char* {
        if (!in_packets || token.slots[k].rank < 0 || is_near(context, token.slots[k].rank))
          return nullptr;
        const PacketSlot packet_slot = packets.packet_slot(token.number, k);
        return packet_slot.is_last ? place(packet_slot) : nullptr;
      };
      const RowList rows(team, context, [&](int k) {
        char* const row =
            far_place(k, [&](const PacketSlot& packet_slot) { return packets.row(packet_slot); });
        far += piece.is_first() && row != nullptr;
        return row != nullptr || !kOnNode ? row : near_row(token, k, piece, near);
      });
      if (rows.size == 0) return;
      if (kOnNode && piece.is_first() && sends_metadata())
        send_metadata<kScaled>(team, context, args, token);
      send_own_row<0, Source>(team, args, token, rows, piece.range);
      if (!kScaled || !piece.is_first()) return;
      send_scales(team, context, args, args.scales.of_token(token.number), [&](int k) {
        char* const place =
            far_place(k, [&](const PacketSlot& packet_slot) { return packets.extra(packet_slot); });
        return place != nullptr || !kOnNode ? place : place_of_scales(context, args, token, k);
      });
    });
    add_traffic(team, context.state->traffic.dispatched, near);
    add_traffic(team, context.state->traffic.dispatched_between_nodes, far);
  }

  EP_DEVICE const float* sent_weights() const {
    return args.weighted && !args.along_route ? args.weights : nullptr;
  }
  EP_DEVICE bool sends_metadata() const { return !args.along_route || context.in_chunk; }

  // Rows are cut up when a block's warps outnumber them.
  template <class Step>
  EP_DEVICE void each_piece(int count, bool whole, Step step) const {
    const int bytes = whole || count >= 2 * team.block_warps()
                          ? context.row_bytes
                          : platform::piece_bytes(context.row_bytes);
    const int pieces = ceil_div(context.row_bytes, bytes);
    each(team.warp_in_block(), count * pieces, team.block_warps(), [&](int item) {
      const int begin = item % pieces * bytes;
      step(Piece{item / pieces, {begin, smaller(begin + bytes, context.row_bytes)}});
    });
  }

  // As `destination`, but this rank too takes a token only once unless it is its own. Rows that
  // will be weighted all wait in the scratch, as do those of a chunk.
  EP_DEVICE char* near_row(const Token& token, int k, Piece piece, int& crossings) const {
    const Slot slot = token.slots[k];
    if (slot.row < 0 || !is_near(context, slot.rank)) return nullptr;
    crossings += piece.is_first() && slot.rank != context.rank && slot.arrival >= 0;
    if (context.in_chunk) {
      char* const staging = context.state->peers[slot.rank].staging;
      return slot.arrival >= 0 ? context.row(staging, token.place(context, slot)) : nullptr;
    }
    if (slot.rank == context.rank && (token.source != context.rank || args.weighs_rows())) {
      if (slot.arrival < 0) return nullptr;
      if (!args.rows.visible()) return context.row(context.self().staging, slot.arrival);
    }
    return destination(context, args, slot);
  }
};

// For `CollectKernel`: the arrivals of a weighted redispatch, once they are all in the scratch.
struct StagedArrivals : KnownArrivals {
  static constexpr bool kLieWithPeers = false;
  using KnownArrivals::KnownArrivals;

  EP_DEVICE Origin origin(int arrival) const {
    if (context.masks) {
      const int source = KnownArrivals::origin(arrival).source;
      if (context.state->peers[source].is_masked) return {arrival, source, 0};
    }
    return {arrival, context.rank, arrival};
  }
};

}  // namespace ep
