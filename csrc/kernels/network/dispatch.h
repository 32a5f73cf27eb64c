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
    if (args.is_static && !args.along_route && !context.in_chunk) {
      serve_inline();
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
    each_piece(context, team.warp_in_block(), team.block_warps(), packet.load().records, false,
               [&](Piece piece) {
                 const char* const row = packet.row(packet.token_meta(piece.index).end().first_row);
                 forward(packet.token(piece.index), piece, packet.extra(piece.index), near,
                         [&](const RowList& to) {
                           platform::copy_row<0>(team, row, to.rows, to.size, piece.range);
                         });
               });
    packet.send_back(0, 0);
    add_traffic(team, context.state->traffic.dispatched, near);
    return true;
  }

 private:
  // Of each block. They keep their tokens' metadata in its memory.
  static constexpr int kServingWarps = smaller(platform::kBlockWarps, 8);
  static constexpr int kMetaBytes = kMaxTopK * (sizeof(Slot) + sizeof(float)) + 16;
  static_assert(RowList::kBytes + kServingWarps * kMetaBytes <= kBlockBytes);

  // One warp. Stores a piece of a source's token on this node's ranks.
  template <class Store>
  EP_DEVICE void forward(const Token& token, Piece piece, const char* scales, int& near,
                         Store store) const {
    store(RowList(team, context, [&](int k) { return near_row(token, k, piece, near); }));
    if (!piece.is_first()) return;
    if (sends_metadata()) send_metadata<kScaled>(team, context, args, token);
    if (!kScaled) return;
    send_scales(
        team, args, reinterpret_cast<const float*>(scales),
        RowList(team, context, [&](int k) { return place_of_scales(context, args, token, k); }));
  }

  // The packets that came with the headers. Whole grid: each warp checks a token for itself, while
  // its piece of the row crosses the bus.
  EP_DEVICE void serve_inline() const {
    if (team.warp_in_block() >= kServingWarps) return;
    const Links links(team, context);
    const int warps = team.blocks() * smaller(team.block_warps(), kServingWarps);
    const int bytes = platform::EarlyCopy::most_bytes(context.row_bytes);
    const int pieces = ceil_div(context.row_bytes, bytes);
    int item = team.warp();
    int near = 0;
    EP_NO_UNROLL
    for (int link = links.outward(); link < links.all(); ++link) {
      if (links.cargo(link) == Cargo::kNone) continue;
      const PacketSize load = links.state(link).inline_load;
      if (!form.holds(load, context.network->staging_buffers.shape.bytes - form.inline_at())) {
        if (team.warp() == 0) reject_packet(team, context, Phase::kDispatchEnd, link);
        return;
      }
      const int way_back = links.link_to_gateway(context.network->peer[link]);
      Workspace* const kept = way_back >= 0 ? context.network->kept + way_back : nullptr;
      if (kept != nullptr && team.thread() == 0) {
        kept->route = args.plan->id;
        kept->load = load;
      }
      EP_NO_UNROLL
      for (; item < load.records * pieces; item += warps) {
        if (!serve_inline(link, load, piece_at(context, item, pieces, bytes), kept, near))
          return reject_packet(team, context, Phase::kDispatchEnd, link);
      }
      item -= load.records * pieces;
    }
    add_traffic(team, context.state->traffic.dispatched, near);
  }

  // False if the token's metadata is unsound. The combine finds it in `kept`.
  EP_DEVICE bool serve_inline(int link, PacketSize load, Piece piece, Workspace* kept,
                              int& near) const {
    const Links links(team, context);
    const int source = context.network->peer[link];
    const char* const packet =
        links.buffer(link, links.state(link).served_end - 1) + form.inline_at();
    const int meta_at = piece.index * form.token_meta_bytes();
    const int vectors = form.token_meta_bytes() / sizeof(FourWords);
    BufferLoads<FourWords, 1> loads(packet + PacketLayout::kTokenMetaAt + meta_at, vectors,
                                    team.lane(), kLanes);
    const platform::EarlyCopy row(team, packet + form.row_at(load, piece.index), piece.range);

    char* const memory = team.block_memory() + RowList::kBytes + team.warp_in_block() * kMetaBytes;
    auto* const copy = reinterpret_cast<FourWords*>(memory);
    team.sync_warp();  // the last one may still be in use
    loads.each([&](int index, FourWords four) { copy[index] = four; });
    team.sync_warp();
    const TokenMeta token_meta = form.token_meta(memory, 0);
    const TokenChecks checks{context, args, form};
    bool unsound = false;
    each_lane(team, context.top_k, [&](int k) {
      unsound |=
          !checks.finish(token_meta.slots[k], source) || !checks.is_sound(token_meta, k, load);
    });
    team.sync_warp();
    if (any_lane(team, unsound)) return false;
    forward({token_meta.slots, token_meta.weights(), token_meta.end().token, source}, piece,
            packet + form.extra_at(load, piece.index), near,
            [&](const RowList& to) { row.store(team, to.rows, to.size); });
    each_lane(team, piece.is_first() && kept != nullptr ? vectors : 0, [&](int index) {
      reinterpret_cast<FourWords*>(kept->token_metas + meta_at)[index] = copy[index];
    });
    return true;
  }

  // This rank's tokens, on its node's ranks. A block also stores them in its round's packets.
  // Without those it is for the whole grid, from the last warp on, which serves no packet.
  template <class Packets>
  EP_DEVICE void store_rows(const Team& team, Packets packets, int first, int tokens) const {
    constexpr bool kInPackets = !std::is_null_pointer_v<Packets>;
    const int warps = kInPackets ? team.block_warps() : team.warps();
    const int warp = kInPackets ? team.warp_in_block() : warps - 1 - team.warp();
    int near = 0;
    int far = 0;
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
        return row != nullptr ? row : near_row(token, k, piece, near);
      });
      if (rows.size == 0) return;
      if (piece.is_first() && sends_metadata()) send_metadata<kScaled>(team, context, args, token);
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

  EP_DEVICE bool sends_metadata() const { return !args.along_route || context.in_chunk; }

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
