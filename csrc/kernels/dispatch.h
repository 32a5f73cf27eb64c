// The planned protocol's second kernel. Its `Transfer` moves each token once to each destination
// rank. Where a rank has several experts for a token, that rank makes the other copies.
#pragma once

#include "kernels/plan.h"
#include "kernels/ready_counters.h"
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
    if (!context.spans_nodes && args.is_called_off()) return;
    if (context.spans_nodes) {
      prefetch_state(team, context);
      prefetch_network(team, context);
    }
    if (args.layout == Layout::kIndexed) reset_transfers(team, *context.state, args.counter_set);
    // Static calls come here only across nodes. Their plan's headers have named the buffers.
    const bool is_static = context.spans_nodes && args.is_static;
    // Along an old route the handshake has been made, by a kernel of one block.
    if (!args.along_route && (!is_static || args.fresh_plan) && !args.has_void_route()) {
      if (team.warp() == 0 && !is_static) offer_buffers(team, context, args);
      if (args.fresh_plan) finish_plan(team, context, launch);
      team.sync_grid();
    }
    const Status status = status_of(context, args);
    if (is_reporter(team, args)) report_status(team, context, status);
    if (status != Status::kOk) {
      if (is_static && !goes_ahead(status)) void_result(team, context, args);
      return;
    }
    if (context.masks && context.state->lacks_rows && !args.along_route) {
      if (team.warp() == 0) skip_masked_slots(team, context, args);
      team.sync_grid();
    }
    Receiver::prepare(team, context, args);
    Transfer{team, context, args}.run();
    zero_padding(team, context, args);
    team.sync_grid();
    if (team.warp() == 0) end_dispatch(team, context, args);
    team.sync_grid();
    if (is_static && team.warp() == team.warps() - 1)
      Links(team, context).return_inline([](Cargo cargo) { return cargo != Cargo::kNone; });
    if (context.state->status != Status::kOk) [[unlikely]] {
      // The call may have returned by now, and its ids and counts may be used as indices.
      void_result(team, context, args);
      return;
    }
    // These rows, and those that are to be weighted, stay in the scratch for a third kernel.
    if (context.masks && context.state->lacks_rows) return;
    if (!context.spans_nodes || !args.weighs_rows()) Receiver::run(team, context, args);
  }

 private:
  EP_DEVICE static void end_dispatch(const Team& team, const Context& context,
                                     const DispatchArgs& args) {
    end_transfer(team, context, Phase::kDispatchEnd);
    if (!context.masks) return;
    const bool lacks_rows = leave_out_masked(team, context, args, kSuspected - 1);
    if (team.lane() == 0) context.state->lacks_rows = lacks_rows;
  }

  EP_DEVICE static void offer_buffers(const Team& team, const Context& context,
                                      const DispatchArgs& args) {
    prefetch_segments(team, context);
    const Handshake handshake(team, context, args, Phase::kDispatchStart);
    if (handshake.is_off()) return;
    handshake.write_headers(status_on_route(args, context.spans_nodes), args.refusal);
    handshake.hold();
  }

  EP_DEVICE static void finish_plan(const Team& team, const Context& context,
                                    const Params& launch) {
    const DispatchArgs& args = launch.args;
    const Numbering numbering = Numbering::of_grid(context, launch);
    // Each block's first warp is left out where there are others: one of them makes the handshake.
    const int idle = platform::kBlockWarps > 1 ? team.blocks() : 0;
    if (team.warp() < idle) return;
    each((team.warp() - idle) * kLanes + team.lane(), args.tokens * context.top_k,
         (team.warps() - idle) * kLanes,
         [&](int index) { numbering.finish(context, args, index); });
  }
};

}  // namespace ep
