// What a small static combine sends with its header: its requests, and if it can, the sums that its
// sources are about to ask for. Two ranks that are each other's gateway, and have both sent those,
// need no answer.
#pragma once

#include "kernels/network/combine.h"

namespace ep {

// The part of a handshake that lies within the node, made ahead of the rest. One warp.
class NodeHandshake : Handshake {
 public:
  EP_DEVICE explicit NodeHandshake(const Handshake& handshake) : Handshake(handshake) {}

  // True if the neighbours' rows can be read. It gives up soon, since other nodes cannot tell which
  // rank is late while the others hold their headers back.
  EP_DEVICE bool hold() const {
    announce();
    const auto missing = [&](int peer) {
      return is_near(context_, peer) && !has_come(context_, epoch_, peer);
    };
    Wait wait(team_, context_, phase_);
    for (uint32_t polls = 0;; ++polls) {
      if (wait.has_lasted(context_.network->patience_nanoseconds)) return false;
      if (!any_peer(team_, context_, missing)) break;
      wait.rest(polls, missing);
    }
    team_.sync_warp();
    const auto objects = [&](int peer) {
      return is_near(context_, peer) &&
             (makes_other_call(peer) || header_of(peer).status != Status::kOk);
    };
    if (any_peer(team_, context_, objects)) return false;
    each_neighbour(team_, context_, [&](int peer) { note_buffers(peer); });
    return true;
  }
};

// For `NodeSum`: a source's tokens as its dispatch described them, and the place for their sums.
struct KeptPacket {
  static constexpr bool kIsAskedFor = false;

  const PacketLayout& form;
  Workspace& kept;
  int source;
  char* first_row;

  EP_DEVICE TokenMeta token_meta(int record) const {
    return form.token_meta(kept.token_metas, record);
  }
  EP_DEVICE Token token(int record) const {
    const TokenMeta found = token_meta(record);
    return {found.slots, nullptr, found.end().token, source};
  }
  EP_DEVICE char* row(int number) const { return first_row + int64_t{number} * form.row_bytes; }
};

// For `StageKernel`. Whole block, once this rank has staged its rows.
template <bool kMaySum>
struct InlineRequests {
  EP_DEVICE static void pack(const Team& team, const Context& context, const CombineArgs& args,
                             const Handshake& handshake) {
    prefetch_network(team, context);
    Network& network = *context.network;
    const Links links(team, context);
    const PacketLayout form = PacketLayout::of(context, args);
    const Run run{network.sent, 0, args.tokens, true};
    const OwnPackets packets(team, context, form, run);
    // If a staging buffer is still away, the header has to wait for it, and the requests follow in
    // a round of their own.
    bool is_away = false;
    each_from_last_warp(team, links.outward(), [&](int link) {
      is_away |= any_lane(team, !links.is_free_for(link, run.round));
      if (is_away) return;
      const PacketSize load = packets.write_token_metas(link, args.plan->slots(), nullptr,
                                                        [](int, Slot slot) { return slot; });
      if (team.lane() == 0)
        links.state(link).inline_end = form.inline_at() + int(packets.request_bytes()(load));
    });
    const int most = form.most_inline(context.max_tokens, network.staging_buffers.shape.bytes);
    const bool sums = kMaySum && team.warp_in_block() == 0 &&
                      knows_requests(team, context, args, most) && NodeHandshake(handshake).hold();
    if (team.any_in_block(is_away) || team.warp_in_block() != 0) return;
    if (sums) platform::admit_next_kernel();
    // Behind room for the longest request.
    const int sums_at = form.inline_at() + int(form.row_at({most, most}, 0));
    each_lane(team, sums ? links.outward() : 0, [&](int link) {
      links.state(link).inline_end = sums_at + network.kept[link].load.records * form.row_bytes;
    });
    if (team.lane() != 0) return;
    network.inline_epoch = handshake.epoch();
    network.cargo = sums ? Cargo::kTokensAndSums : Cargo::kTokens;
    network.sums_at = sums_at;
  }

 private:
  // Of every gateway, as a source. One warp.
  EP_DEVICE static bool knows_requests(const Team& team, const Context& context,
                                       const CombineArgs& args, int most) {
    return args.may_send_sums(context.exact) && Links(team, context).on_all_outward([&](int link) {
      const Workspace& kept = context.network->kept[link];
      return (kept.route == args.plan->id) & (kept.load.records <= most);
    });
  }
};

// Follows that `StageKernel`. No neighbour can end the call while it reads their rows: they lack
// the headers of this rank's sources, which it relays only afterwards.
template <class T>
struct InlineSumsKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<0>();
    const CombineArgs& args = launch.args;
    prefetch_state(team, context);
    prefetch_network(team, context);
    const Rounds rounds(team, context);
    const Handshake handshake(team, context, args, Phase::kCombineStart);
    if (args.has_void_route() || handshake.is_off()) return;
    if (Links(team, context).is_inline(handshake.epoch()) &&
        context.network->cargo == Cargo::kTokensAndSums) {
      add_sums(team, context, args, rounds);
    }
    if (is_last_warp(team, context)) handshake.hold();
  }

 private:
  // Each block takes a stretch of all links' tokens.
  EP_DEVICE static void add_sums(const Team& team, const Context& context, const CombineArgs& args,
                                 const Rounds& rounds) {
    const Network& network = *context.network;
    const Links links(team, context);
    const PacketLayout form = PacketLayout::of(context, args);
    int tokens = 0;
    each_lane(team, links.outward(), [&](int link) { tokens += network.kept[link].load.records; });
    const int share = ceil_div(warp_sum(team, tokens), team.blocks());
    int first = team.block() * share;
    each(0, links.outward(), 1, [&](int link) {
      const KeptPacket packet{form, network.kept[link], network.peer[link],
                              links.buffer(link, network.sent) + network.sums_at};
      const int records = packet.kept.load.records;
      const int begin = larger(first, 0), end = smaller(first + share, records);
      rounds.run_alone(begin, larger(end - begin, 0),
                       NodeSum<T, false, KeptPacket>{{team, context, args}, packet});
      first -= records;
    });
  }
};

}  // namespace ep
