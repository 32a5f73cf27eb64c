// What a small static combine sends with its header: its requests, and if it can, the sums that its
// sources are about to ask for. Two ranks that are each other's gateway, and have both sent those,
// need no answer. Each step is for a whole block.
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

// For `StageKernel`, whose `T` this takes.
template <class T>
struct InlineCombine {
  EP_DEVICE static void pack(const Team& team, const Context& context, const CombineArgs& args) {
    const PacketLayout form = PacketLayout::of(context, args);
    pack_inline(team, context, args.tokens, [&](const Run& run) {
      const OwnPackets packets(team, context, form, run);
      packets.write_token_metas(args.plan->slots(), nullptr);
      packets.leave_for_header(packets.request_bytes());
    });
  }

  // Once this rank has staged its rows. No neighbour can end the call meanwhile: it lacks the
  // headers of these sources, which this rank relays only afterwards.
  EP_DEVICE static void add_sums(const Team& team, const Context& context, const CombineArgs& args,
                                 const Handshake& handshake) {
    if constexpr (!std::is_void_v<T>) {
      const Network& network = *context.network;
      const Links links(team, context);
      const uint64_t round = network.sent;
      const PacketLayout form = PacketLayout::of(context, args);
      if (!links.is_inline(round) || !knows_requests(context, args, form)) return;
      const bool is_ready = team.warp_in_block() == 0 && NodeHandshake(handshake).hold();
      if (!team.any_in_block(is_ready)) return;

      SendState& packed = network.send_states[network.staging_buffer_of(round)];
      const int sums_at = inline_sums_at(context, form);
      const Rounds rounds(team, context);
      each(0, links.outward(), 1, [&](int link) {
        const KeptPacket packet{form, network.kept[link], network.peer[link],
                                links.buffer(link, round) + sums_at};
        const int records = packet.kept.load.records;
        rounds.run_alone(0, records, NodeSum<T, false, KeptPacket>{{team, context, args}, packet});
        if (team.thread_in_block() != 0) return;
        packed.inline_packets[link].cargo = Cargo::kTokensAndSums;
        packed.inline_packets[link].end = sums_at + records * form.row_bytes;
      });
      team.sync_block();
    }
  }

 private:
  // Of every gateway, as a source. They must also be few enough for one block.
  EP_DEVICE static bool knows_requests(const Context& context, const CombineArgs& args,
                                       const PacketLayout& form) {
    const Network& network = *context.network;
    const int most = form.most_inline(context.max_tokens, network.staging_buffers.shape.bytes);
    bool knows = args.sums_rows && form.extra_bytes == 0;
    int64_t records = 0;
    each(0, context.nodes - 1, 1, [&](int link) {
      const Workspace& kept = network.kept[link];
      knows &= kept.route == args.plan->id && kept.load.records <= most;
      records += kept.load.records;
    });
    return knows && records * form.row_bytes <= kMostInlineBytes;
  }
};

}  // namespace ep
