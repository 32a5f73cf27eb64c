// A dispatch's transfer across nodes. A source reads each token once, and stores it on its own
// node's ranks and in one packet for each other node. A gateway stores it on that node's ranks.
#pragma once

#include "kernels/collect.h"
#include "kernels/network/inline_packets.h"
#include "kernels/network/packets.h"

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
    if (args.is_static && !args.along_route && !context.in_chunk) {
      InlinePackets<kScaled>{team, context, args, form}.serve();
      if (Links(team, context).is_inline(context.state->epoch))
        store_rows(team.anew(), nullptr, 0, args.tokens);
    }
    Tasks(team, context, Phase::kDispatchEnd).run(context.count_due(args.tokens), *this);
  }

  EP_DEVICE void send(const Run& run) const {
    const OwnPackets packets(team, context, form, run);
    packets.write_token_metas(args.plan->slots(), args.sent_weights());
    store_rows(team, &packets, run.first, run.tokens);
    packets.post([&](PacketSize load) { return form.bytes(load); });
  }

  EP_DEVICE bool serve(int link, uint64_t round) const {
    const SourcePacket packet(team, context, args, form, link, round);
    if (!packet.open()) return false;
    int near = 0;
    const NodeRows<kScaled> node{team, context, args};
    const auto forward = [&](Piece piece) {
      const char* const row = packet.row(packet.token_meta(piece.index).end().first_row);
      node.forward(packet.token(piece.index), piece, packet.extra(piece.index), near,
                   [&](const RowList& to) {
                     platform::copy_row<0>(team, row, to.rows, to.size, piece.range);
                   });
    };
    each_piece(context, team.warp_in_block(), team.block_warps(), packet.load().records, false,
               forward);
    packet.send_back(0, 0);
    add_traffic(team, context.state->traffic.dispatched, near);
    return true;
  }

 private:
  // This rank's tokens, on its node's ranks. A block also stores them in its round's packets.
  // Without those it is for the whole grid, from the last warp on, which serves no packet.
  template <class Packets>
  EP_DEVICE void store_rows(const Team& team, Packets packets, int first, int tokens) const {
    constexpr bool kInPackets = !std::is_null_pointer_v<Packets>;
    const int warps = kInPackets ? team.block_warps() : team.warps();
    const int warp = kInPackets ? team.warp_in_block() : warps - 1 - team.warp();
    int near = 0;
    int far = 0;
    const NodeRows<kScaled> node{team, context, args};
    each_piece(context, warp, warps, tokens, kScaled && args.scales.cast, [&](Piece piece) {
      const Token token = Token::own(context, args, first + piece.index);
      // The token's row or scales on another node, if slot k takes it there.
      const auto far_place = [&](int k, bool of_row) -> char* {
        if constexpr (kInPackets) {
          if (token.slots[k].rank < 0 || is_near(context, token.slots[k].rank)) return nullptr;
          const PacketSlot packet_slot = packets->packet_slot(token.number, k);
          if (packet_slot.is_last)
            return of_row ? packets->row(packet_slot) : packets->extra(packet_slot);
        }
        return nullptr;
      };
      const RowList rows(team, context, [&](int k) {
        char* const row = far_place(k, true);
        far += piece.is_first() && row != nullptr;
        return row != nullptr ? row : node.near_row(token, k, piece, near);
      });
      if (rows.size == 0) return;
      if (piece.is_first() && node.sends_metadata())
        send_metadata<kScaled>(team, context, args, token);
      send_own_row<0, Source>(team, args, token.number, rows, piece.range);
      if (!kScaled || !piece.is_first()) return;
      send_scales(team, args, args.scales.of_token(token.number),
                  RowList(team, context, [&](int k) {
                    char* const place = far_place(k, false);
                    return place != nullptr ? place : place_of_scales(context, args, token, k);
                  }));
    });
    add_traffic(team, context.state->traffic.dispatched, near);
    if (kInPackets) add_traffic(team, context.state->traffic.dispatched_between_nodes, far);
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
