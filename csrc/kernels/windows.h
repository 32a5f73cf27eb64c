// A crowded call's last kernel. The scratch cannot hold all that arrives at some rank, so the
// tokens go in windows: the same few of every source, which fit whatever their routing. Each window
// is a transfer of its own, from a swap of headers to the done flags.
#pragma once

#include "kernels/combine.h"

namespace ep {

// Whole grid. Does nothing unless the call is crowded, and is false if a window failed. The `Work`
// has `begin(team)`, and these, which take a team and a window's context:
//   offer     before the swap of headers
//   transfer  between that and the done flags
//   receive   after them
template <class Work>
EP_DEVICE bool run_windows(const Team& team, const Context& context, const TransferArgs& args,
                           Phase start, Phase end, const Work& work) {
  if (verdict_of(context, args) != Verdict::kCrowded) return true;
  // Ranks take the smallest window that any has room for.
  const auto spare = [&](Space space) { return args.space.window - larger(space.window, 1); };
  const int tokens = most_of_any_rank(team, context, [](Space space) { return space.tokens; });
  const int size =
      smaller(args.space.window - most_of_any_rank(team, context, spare), larger(tokens, 1));
  const int windows = ceil_div(tokens, size);
  if (team.thread() == 0) platform::store_release(context.mailbox->windows, windows);
  work.begin(team);

  State& state = *context.state;
  const auto on_first_warp = [&](auto step) {
    team.sync_grid();
    if (team.warp() == 0) step(team.anew());
    team.sync_grid();
    return goes_ahead(state.verdict);
  };
  EP_NO_UNROLL
  for (int number = 0; number < windows; ++number) {
    const Context window = context.window(number * size, size);
    work.offer(team.anew(), window);
    const auto meet = [&](const Team& warp) {
      const Meeting meeting(warp, window, args, start);
      meeting.write_headers(Verdict::kGo, {});
      meeting.hold();
    };
    if (!on_first_warp(meet)) return false;
    work.transfer(team.anew(), window);
    const auto finish = [&](const Team& warp) {
      const bool goes_on = end_transfer(warp, window, end) == Verdict::kGo && number + 1 < windows;
      if (goes_on && warp.lane() == 0) state.verdict = Verdict::kCrowded;
    };
    if (!on_first_warp(finish)) return false;
    work.receive(team.anew(), window);
  }
  return true;
}

// A window's sums in an exact exchange of one node. A job is a token of the window.
template <class T>
struct NodeWindow : Sum<T, 8, true> {
  using Whole = Sum<T, 8, true>;
  static constexpr int kNodes = 1;

  EP_DEVICE static void run(const Team& team, const Context& window,
                            const Launch<CombineArgs>& launch, const Rounds& rounds) {
    const CombineArgs& args = launch.args;
    rounds.run(window.state->taken.crossing, args.sums_rows ? window.count_due(args.tokens) : 0,
               launch.shares.round_size, NodeWindow{{team, window, args}});
    if (args.returns_values) fetch_values(team, window, args);
  }

  EP_DEVICE typename Whole::Found find(int index) const {
    return Whole::find(this->context.first_token + index);
  }

  EP_DEVICE bool settle(const typename Whole::Found& found, Job& job) const {
    job.summary.index = found.token;
    return true;
  }
};

// `Staged` is the `T` of `Stage`, and `Sums` runs a window's transfer.
template <class Staged, class Sums>
struct CombineWindowsKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = true;

  const Params& launch;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<Sums::kNodes>();
    if (!run_windows(team, context, launch.args, Phase::kCombineStart, Phase::kCombineEnd,
                     CombineWindowsKernel{launch})) {
      fill_with_nan(team, context, launch.args, team.warp(), team.warps());
    }
  }

  EP_DEVICE void begin(const Team&) const {}

  EP_DEVICE void offer(const Team& team, const Context& window) const {
    const CombineArgs& args = launch.args;
    if (args.stages_values(window.exact)) stage_values(team, window, args, args.scratch);
    Rounds(team, window)
        .run(window.state->taken.staging, args.stages_rows(window.exact) ? args.plan->arrivals : 0,
             launch.shares.round_size, Stage<Staged, 0>{team, window, args, args.scratch});
  }

  EP_DEVICE void transfer(const Team& team, const Context& window) const {
    Sums::run(team, window, launch, Rounds(team, window));
  }

  EP_DEVICE void receive(const Team&, const Context&) const {}
};

}  // namespace ep
