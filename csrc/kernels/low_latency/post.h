// The low-latency form of the kernel in post.h.
#pragma once

#include "kernels/low_latency/handshake.h"
#include "kernels/low_latency/pieces.h"
#include "kernels/low_latency/plan.h"

namespace ep::low_latency {

// The first block plans, and the others post the rows.
template <int kRanks, class Source = void>
struct PostKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const DispatchArgs args = of_static_call(launch.args);
    const Context context = std::is_void_v<Source> ? launch.context.specialized<kRanks>()
                                                   : launch.context.carrying(args.scales);
    UsualHandshake handshake(team, context, args, Phase::kPlan);
    if (team.block() == 0) return plan(team, context, args, launch.shares, handshake);
    if (team.warp() >= team.warps() - 2 && !handshake.is_off()) {
      handshake.prepare();
      if (team.warp() == team.warps() - 2 && team.lane() == 0)
        name_plan(*args.plan, handshake.epoch(), kNoBadSlot);
    }
    if constexpr (std::is_void_v<Source>) {
      post_pieces(team, context, args, launch.shares, handshake);
    } else if (!handshake.is_off()) {
      post_rows<Source>(team, context, args, handshake.scratch().staging.pointer, 1);
    }
    if (!handshake.is_off()) team.outlasts_others(context.state->finished_blocks);
  }

 private:
  EP_DEVICE static void post_pieces(const Team& team, const Context& context,
                                    const DispatchArgs& args, const Shares& shares,
                                    const Handshake& handshake) {
    const int blocks = team.blocks() - 1;
    if (team.thread_in_block() == 0)
      platform::touch(context.segments + context.rank * kMaxSegments);
    each(team.warp_in_block() * blocks + team.block() - 1, shares.most_pieces,
         blocks * team.block_warps(), [&](int number) {
           const Piece piece = piece_at(context, shares, number);
           const platform::RowPiece<Passing::kSource> loaded(
               team, args.x + piece.index * args.x_stride, piece.range);
           if (handshake.is_off()) return;
           const Address staging = args.scratch.of_epoch(handshake.epoch()).staging.address;
           loaded.store(context.row(context.resolve_visible(context.rank, staging), piece.index));
         });
  }

  EP_DEVICE static void plan(const Team& team, const Context& context, const DispatchArgs& args,
                             const Shares& shares, UsualHandshake& handshake) {
    BlockPlanner block(team, context, args, handshake, shares);
    if (handshake.is_off()) [[unlikely]] {
      if (team.thread() == 0) args.plan->status = handshake.previous_status();
      return;
    }
    const bool leads = team.warp_in_block() == team.block_warps() / 2 - 1;
    const bool has_bad_slot = block.number();
    block.send();
    if (leads) {
      handshake.find_flags();
      if (team.lane() == 0) team.await_other_blocks(context.state->finished_blocks);
    }
    team.sync_block();
    if (!has_bad_slot && !team.any_in_block(leads && !handshake.meet_at_once())) [[likely]] {
      platform::admit_next_kernel();
      const bool agrees = !leads || handshake.all_agree();
      if (!team.any_in_block(!block.lay_out() || !agrees)) [[likely]] {
        block.describe();
        block.finish();
        if (leads) handshake.conclude_as_usual();
        return;
      }
    }

    const Numbering numbering{block.tallies(), nullptr, {}};
    const Planner planner(team, context, args, handshake, numbering);
    if (has_bad_slot && team.warp_in_block() == 0) planner.write_headers(true);
    team.sync_block();
    const Status status = planner.agree();
    if (team.warp_in_block() == 0) {
      if (team.lane() == 0) args.plan->status = status;
      handshake.conclude(status);
    }
    if (!team.any_in_block(status != Status::kOk)) block.finish();
  }
};

}  // namespace ep::low_latency
