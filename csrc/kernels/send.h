// The planned protocol's stores: a token goes once to each destination rank, at its final row, with
// metadata that describe it.
#pragma once

#include <type_traits>

#include "kernels/network/links.h"
#include "kernels/token.h"
#include "kernels/work.h"

namespace ep {

template <bool kScaled>
EP_DEVICE MetadataField* metadata_of(const Context& context, const DispatchArgs& args,
                                     char* metadata, int64_t place) {
  const int bytes = metadata_bytes(context.top_k, kScaled ? args.scales.words : 0);
  return reinterpret_cast<MetadataField*>(metadata + place * bytes);
}

EP_DEVICE char* scales_of(const Context& context, const DispatchArgs& args, char* metadata,
                          int place) {
  return reinterpret_cast<char*>(metadata_of<true>(context, args, metadata, place) +
                                 metadata_fields(context.top_k));
}

// Null when the slot needs no store from the sender.
EP_DEVICE char* destination(const Context& context, const DispatchArgs& args, const Slot& slot) {
  const int row = args.layout == Layout::kIndexed ? slot.arrival : slot.row;
  if (row < 0 || (slot.arrival < 0 && slot.rank != context.rank)) return nullptr;
  const Peer& peer = context.state->peers[slot.rank];
  return peer.rows != nullptr ? context.row(peer.rows, row)
                              : context.row(peer.staging, slot.arrival);
}

EP_DEVICE char* place_of_scales(const Context& context, const DispatchArgs& args,
                                const Token& token, int k) {
  const Slot slot = token.slots[k];
  if (slot.arrival < 0 || !is_near(context, slot.rank)) return nullptr;
  const Peer& peer = context.state->peers[slot.rank];
  if (peer.scales == kNoAddress)
    return scales_of(context, args, peer.metadata, token.place(context, slot));
  return context.resolve(slot.rank, peer.scales) +
         int64_t{slot.arrival} * args.scales.words * sizeof(float);
}

// The three that follow are for one warp. In a chunk the metadata's place tells its token, so it
// names the arrival instead.
template <bool kScaled>
EP_DEVICE void send_metadata(const Team& team, const Context& context, const DispatchArgs& args,
                             const Token& token) {
  const Slot* const slots = token.slots;
  const int width = metadata_fields(context.top_k);
  for (int index = team.lane(); index < context.top_k * width; index += kLanes) {
    const Slot last_slot = slots[index / width];
    if (last_slot.arrival < 0 || !is_near(context, last_slot.rank)) continue;
    const int k = index % width;
    const int number = context.in_chunk ? last_slot.arrival : token.number;
    MetadataField field{k < context.top_k ? -1 : k == context.top_k ? number : token.source, 0.0f};
    if (k < context.top_k && slots[k].rank == last_slot.rank) {
      field.value = args.by_rank() ? slots[k].expert : slots[k].row;
      if (args.weighted && !(context.in_chunk && args.along_route)) field.weight = token.weights[k];
    }
    char* const metadata = context.state->peers[last_slot.rank].metadata;
    metadata_of<kScaled>(context, args, metadata, token.place(context, last_slot))[k] = field;
  }
}

template <int kRowBytes, class Source>
EP_DEVICE void send_own_row(const Team& team, const DispatchArgs& args, int token,
                            const RowList& to, Range range) {
  const char* const source = args.x + token * args.x_stride;
  if (std::is_void_v<Source> || !args.scales.cast) {
    platform::copy_row<kRowBytes>(team, source, to.rows, to.size, range);
  } else if constexpr (!std::is_void_v<Source>) {
    platform::cast_row<Source>(team, source, to.rows, to.size, range, args.scales.scaling,
                               args.scales.of_token(token));
  }
}

// Making the list has also waited for the cast's stores.
EP_DEVICE void send_scales(const Team& team, const DispatchArgs& args, const float* scales,
                           const RowList& places) {
  each_lane(team, args.scales.words, [&](int word) {
    const float scale = scales[word];
    each(0, places.size, 1, [&](int i) { reinterpret_cast<float*>(places.rows[i])[word] = scale; });
  });
}

// The transfer within one node. `Source` is void for rows that travel as they are. Otherwise they
// travel as FP8 with scales, and it is the type that they may be cast from.
template <int kRanks, int kKnownRowBytes, class Source = void>
struct NodeTransfer {
  static constexpr bool kScaled = !std::is_void_v<Source>;
  static constexpr int kRowBytes = kKnownRowBytes;
  // Stores do not wait, so a few warps fill the memory system, and more only scatter its traffic.
  static constexpr int kRowWarps = ceil_div(platform::kBlockWarps * 3, 8);
  static constexpr int kCastWarps = ceil_div(platform::kBlockWarps * 9, 16);

  const Team& team;
  const Context& context;
  const DispatchArgs& args;

  EP_DEVICE static Context specialize(const Context& context, const DispatchArgs& args) {
    return kScaled ? context.carrying(args.scales) : context.specialized<kRanks, kRowBytes>();
  }

  EP_DEVICE void run() const {
    int crossings = 0;
    const auto send = [&](Piece piece) {
      const Team warp = kScaled ? team.anew() : team;
      const Token token = Token::own(context, args, piece.index);
      const RowList rows(warp, context, [&](int k) {
        char* const row = destination(context, args, token.slots[k]);
        crossings += piece.is_first() && row != nullptr && token.slots[k].rank != context.rank;
        return row;
      });
      if (rows.size == 0) return;
      if (piece.is_first() && !args.along_route) send_metadata<kScaled>(warp, context, args, token);
      send_own_row<kRowBytes, Source>(warp, args, token.number, rows, piece.range);
      if (!kScaled || !piece.is_first()) return;
      send_scales(
          warp, args, args.scales.of_token(token.number),
          RowList(warp, context, [&](int k) { return place_of_scales(context, args, token, k); }));
    };
    uint32_t& taken = context.state->taken.crossing;
    if constexpr (kScaled) {  // FP8 rows go whole: a cast needs that, and has no register to spare
      for_each_item(team, taken, args.tokens, args.scales.cast ? kCastWarps : kRowWarps,
                    [&](int token) { send(Piece{token, {0, context.row_bytes}}); });
    } else {
      for_each_piece(team, context, taken, args.tokens,
                     usual_piece_bytes(team, context, args.tokens), kRowWarps, send);
    }
    add_traffic(team, context.state->traffic.dispatched, crossings);
  }
};

}  // namespace ep
