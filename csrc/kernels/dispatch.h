// The planned protocol's second kernel. Its `Transfer` moves each token once to each destination
// rank. Where a rank has several experts for a token, that rank makes the other copies.
#pragma once

#include "kernels/plan.h"
#include "kernels/unpack.h"

namespace ep {

template <class Transfer>
struct DispatchKernel {
  using Params = Launch<DispatchArgs>;
  static constexpr bool kSyncsGrid = true;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    using Receiver = Unpacker<Transfer::kRowBytes, Transfer::kScaled>;
    const DispatchArgs& args = launch.args;
    const Context context = Transfer::specialize(launch.context, args);
    // Static calls come here only across nodes. Their plan's headers have named the buffers.
    const bool is_static = context.spans_nodes && args.is_static;
    // Along an old route the headers have been swapped, by a kernel of one block.
    if (!args.along_route && !args.has_void_route()) {
      if (team.warp() == 0 && !is_static) offer_buffers(team, context, args);
      if (args.fresh_plan) finish_plan(team, context, launch);
      team.sync_grid();
    }
    const Verdict verdict = verdict_of(context, args);
    if (is_reporter(team, args)) report(team, context, args, verdict);
    if (verdict != Verdict::kGo) {
      if (is_static && !goes_ahead(verdict)) void_result(team, context, args);
      return;
    }
    Receiver::prepare(team, context, args);
    Transfer{team, context, args}.run();
    zero_padding(team, context, args);
    team.sync_grid();
    if (team.warp() == 0) end_transfer(team, context, Phase::kDispatchEnd);
    team.sync_grid();
    if (context.state->verdict != Verdict::kGo) [[unlikely]] {
      // The call may have returned by now, and its ids and counts may be used as indices.
      void_result(team, context, args);
      return;
    }
    // Rows that are to be weighted stay in the scratch, for a third kernel.
    if (!context.spans_nodes || !args.weighs_rows()) Receiver::run(team, context, args);
  }

 private:
  EP_DEVICE static void offer_buffers(const Team& team, const Context& context,
                                      const DispatchArgs& args) {
    prefetch_segments(team, context);
    const Plan& plan = *args.plan;
    const bool fits = plan.rows >= args.min_rows && plan.rows <= args.room.rows &&
                      plan.arrivals <= args.room.arrivals;
    const Meeting meeting(team, context, args, Phase::kDispatchStart);
    if (meeting.is_off()) return;
    const Verdict status = status_on_route(args, context.spans_nodes);
    meeting.write_headers(goes_ahead(status) && !fits ? Verdict::kResize : status, args.refusal);
    meeting.hold();
  }

  EP_DEVICE static void finish_plan(const Team& team, const Context& context,
                                    const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Numbering numbering = Numbering::of_grid(context, launch);
    // Each block's first warp is left out where there are others: one of them is swapping headers.
    const int idle = platform::kBlockWarps > 1 ? team.blocks() : 0;
    if (team.warp() < idle) return;
    each((team.warp() - idle) * kLanes + team.lane(), args.tokens * context.top_k,
         (team.warps() - idle) * kLanes,
         [&](int index) { numbering.finish(context, args, index); });
  }

  EP_DEVICE static void report(const Team& team, const Context& context, const DispatchArgs& args,
                               Verdict verdict) {
    Mailbox& mailbox = *context.mailbox;
    if (!args.along_route) {
      if (team.lane() == 0) mailbox.plan = *args.plan;
      each_lane(team, goes_ahead(verdict) ? context.local_experts : 0,
                [&](int expert) { mailbox.counts()[expert] = args.counts[expert]; });
      if (context.can_be_crowded() && !is_fatal(verdict)) {
        const int most = most_of_any_rank(team, context, [](Space space) { return space.tokens; });
        if (team.lane() == 0) mailbox.most_tokens = most;
      }
    }
    report_verdict(team, context, verdict);
  }
};

}  // namespace ep
