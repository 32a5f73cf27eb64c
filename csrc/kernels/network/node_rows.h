// Where a dispatch across nodes stores a token within this node, for its source or for a gateway.
#pragma once

#include "kernels/send.h"

namespace ep {

template <bool kScaled>
struct NodeRows {
  const Team& team;
  const Context& context;
  const DispatchArgs& args;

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

}  // namespace ep
