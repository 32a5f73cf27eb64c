// A gateway's part in a dispatch whose tokens came with their headers. Each warp checks a token for
// itself, while its piece of the row crosses the bus.
#pragma once

#include "kernels/network/node_rows.h"
#include "kernels/network/tasks.h"
#include "kernels/network/token_checks.h"

namespace ep {

template <bool kScaled>
struct InlinePackets {
  const Team& team;
  const Context& context;
  const DispatchArgs& args;
  const PacketLayout& form;

  // Whole grid.
  EP_DEVICE void serve() const {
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
        if (!serve(link, load, piece_at(context, item, pieces, bytes), kept, near))
          return reject_packet(team, context, Phase::kDispatchEnd, link);
      }
      item -= load.records * pieces;
    }
    add_traffic(team, context.state->traffic.dispatched, near);
  }

 private:
  // Of each block. They keep their tokens' metadata in its memory.
  static constexpr int kServingWarps = smaller(platform::kBlockWarps, 8);
  static constexpr int kMetaBytes = kMaxTopK * (sizeof(Slot) + sizeof(float)) + 16;
  static_assert(RowList::kBytes + kServingWarps * kMetaBytes <= kBlockBytes);

  // False if the token's metadata is unsound. The combine finds it in `kept`.
  EP_DEVICE bool serve(int link, PacketSize load, Piece piece, Workspace* kept, int& near) const {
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
    NodeRows<kScaled>{team, context, args}.forward(
        {token_meta.slots, token_meta.weights(), token_meta.end().token, source}, piece,
        packet + form.extra_at(load, piece.index), near,
        [&](const RowList& to) { row.store(team, to.rows, to.size); });
    each_lane(team, piece.is_first() && kept != nullptr ? vectors : 0, [&](int index) {
      reinterpret_cast<FourWords*>(kept->token_metas + meta_at)[index] = copy[index];
    });
    return true;
  }
};

}  // namespace ep
