// A small static dispatch's first kernel across nodes. As within a node, the first block plans
// while the others move the rows: here into the packets that go with the header.
#pragma once

#include "kernels/network/packets.h"
#include "kernels/plan.h"
#include "kernels/send.h"

namespace ep {

// Where the tokens lie in those packets. Each block works that out for itself, so that it need not
// wait for the plan.
class InlineRecords {
 public:
  // Whole block.
  EP_DEVICE InlineRecords(const Team& team, const Context& context, const DispatchArgs& args)
      : words_(ceil_div(args.tokens, int{kMaskBits})),
        bits_(reinterpret_cast<LaneMask*>(team.block_memory() + RowList::kBytes)) {
    const Network& network = *context.network;
    each_in_block(team, (context.nodes - 1) * words_, [&](int word) { bits_[word] = 0; });
    team.sync_block();
    each_in_block(team, args.tokens * context.top_k, [&](int index) {
      const int64_t id = args.id_at(index);
      if (!names_expert(context, args, id)) return;
      bool bad = false;
      const int node = network.node_of[locate(context, args, index, id, false, bad).rank];
      if (node == network.node) return;
      const int token = context.by_top_k.divide(index);
      platform::atomic_or(bits_[network.link_to(node) * words_ + token / kMaskBits],
                          LaneMask{1} << token % kMaskBits);
    });
  }

  // The rest holds once the block has synced.
  EP_DEVICE bool has(int link, int token) const {
    return (bits_[link * words_ + token / kMaskBits] >> token % kMaskBits & 1) != 0;
  }
  EP_DEVICE int before(int link, int token) const {
    int count = 0;
    each(0, words_, 1, [&](int word) {
      const LaneMask wanted = lanes_below(token - word * kMaskBits);
      count += platform::count_lanes(bits_[link * words_ + word] & wanted);
    });
    return count;
  }

 private:
  static_assert(RowList::kBytes + kMaxRanks * kRoundJobs / 8 <= kBlockBytes);

  const int words_;  // of a link
  LaneMask* const bits_;
};

// `Source` is as in `NodeTransfer`.
template <class Source = void>
struct InlineTokensKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;
  static constexpr bool kScaled = !std::is_void_v<Source>;

  const Team& team;
  const Context& context;
  const DispatchArgs& args;
  const Handshake& handshake;
  const PacketLayout form = PacketLayout::of(context, args);

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Context context =
        (kScaled ? launch.context.carrying(args.scales) : launch.context).template across<0>();
    const int64_t slots = args.tokens * context.top_k;
    prefetch(team, args.ids, slots * (args.wide_ids ? 8 : 4));
    prefetch(team, args.weights, args.weighted ? slots * sizeof(float) : 0);
    Planner::prefetch_tables(team, context, args);
    prefetch_network(team, context);
    const Handshake handshake(team, context, args, Phase::kPlan);
    if (handshake.is_off()) [[unlikely]] {
      if (team.thread() == 0) args.plan->status = handshake.previous_status();
      return;
    }
    const InlineTokensKernel kernel{team, context, args, handshake};
    const int first_packer = team.blocks() >= kBlocksToSpareAPlanner ? 1 : 0;
    if (team.block() >= first_packer) kernel.pack_rows(first_packer);
    if (team.block() == 0) return kernel.plan(Numbering::of_block(team, context, launch));
    team.outlasts_others(context.state->finished_blocks);
  }

  // If a staging buffer is still away, the header has to wait for it, and the tokens follow in a
  // round of their own. This is for the last warps, and true in some thread if so.
  EP_DEVICE bool finds_buffer_away() const {
    const Links links(team, context);
    bool is_away = false;
    each_from_last_thread(team, links.outward(), [&](int link) {
      is_away |= !links.is_free_for(link, context.network->sent);
    });
    if (is_away) platform::atomic_max(context.network->busy_epoch, handshake.epoch());
    return is_away;
  }

  // The blocks from `first_block` on.
  EP_DEVICE void pack_rows(int first_block) const {
    const InlineRecords records(team, context, args);
    if (team.any_in_block(finds_buffer_away())) return;
    const Links links(team, context);
    const int blocks = team.blocks() - first_block;
    const int warp = team.warp_in_block() * blocks + team.block() - first_block;
    const bool casts = kScaled && args.scales.cast;
    each_piece(context, warp, blocks * team.block_warps(), args.tokens, casts, [&](Piece piece) {
      const int token = piece.index;
      const auto places = [&](bool of_row) {
        return RowList(team, context, links.outward(), [&](int link) -> char* {
          if (!records.has(link, token)) return nullptr;
          const int count = records.before(link, args.tokens), record = records.before(link, token);
          return links.buffer(link, context.network->sent) + form.inline_at() +
                 (of_row ? form.row_at({count, count}, record)
                         : form.extra_at({count, count}, record));
        });
      };
      const RowList rows = places(true);
      if (rows.size == 0) return;
      send_own_row<0, Source>(team, args, token, rows, piece.range);
      if (kScaled && piece.is_first())
        send_scales(team, args, args.scales.of_token(token), places(false));
    });
    team.sync_block();  // the plan needs this memory
  }

  EP_DEVICE void plan(const Numbering& numbering) const {
    Network& network = *context.network;
    const Planner planner(team, context, args, handshake, numbering);
    const bool finds_away = finds_buffer_away();
    const bool suspect = planner.number();
    planner.send_counts();
    const bool is_away = team.any_in_block(finds_away);
    if (team.warp_in_block() == 0) planner.write_headers(suspect);
    const int tokens = is_away ? 0 : write_token_metas(numbering);
    team.outlasts_others(context.state->finished_blocks);
    if (network.busy_epoch != handshake.epoch()) {
      if (team.lane() == 0 && tokens != 0)
        platform::atomic_count(context.state->traffic.dispatched_between_nodes, tokens);
      if (team.thread_in_block() == 0) {
        network.inline_epoch = handshake.epoch();
        network.cargo = Cargo::kTokens;
      }
    }

    const Status status = planner.agree();
    if (team.warp_in_block() == 0) {
      if (team.lane() == 0) args.plan->status = goes_ahead(status) ? Status::kOk : status;
      handshake.conclude(status);
    }
    if (!goes_ahead(status)) return;
    numbering.finish_in_block(team, context, args);
    // For the tokens that have come from the sources.
    each_from_last_thread(team, context.columns(), [&](int column) {
      context.tallies[column] = numbering.tallies.before_rank()[column];
    });
  }

  // Numbered among this rank's own. Gives the tokens in the packets that this warp has described.
  EP_DEVICE int write_token_metas(const Numbering& numbering) const {
    const Links links(team, context);
    const Run run{context.network->sent, 0, args.tokens, true};
    const OwnPackets packets(team, context, form, run);
    const auto as_sent = [&](int token, Slot slot) {
      if (slot.arrival >= 0)
        slot.arrival += numbering.before(token, context.rank_column(slot.rank));
      slot.row = args.by_rank() ? slot.arrival
                                : slot.row + numbering.before(token, context.expert_column(slot));
      return slot;
    };
    int tokens = 0;
    each_from_last_warp(team, links.outward(), [&](int link) {
      const PacketSize load =
          packets.write_token_metas(link, numbering.slots, args.sent_weights(), as_sent);
      if (team.lane() == 0) links.state(link).inline_end = form.inline_at() + int(form.bytes(load));
      tokens += load.records;
    });
    return tokens;
  }
};

}  // namespace ep
