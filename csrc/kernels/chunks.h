// The last kernel of a call that overflows. The scratch cannot hold all that arrives at some rank,
// so the tokens go in chunks: the same few of every source, which fit whatever their routing. Each
// chunk is a transfer of its own, from a handshake to the done flags.
#pragma once

#include "kernels/combine.h"

namespace ep {

// Whole grid. Does nothing unless the call overflows, and is false if a chunk failed. The `Work`
// has `begin(team)`, and these, which take a team and a chunk's context:
//   offer     before the handshake
//   transfer  between that and the done flags
//   receive   after them
template <class Work>
EP_DEVICE bool run_chunks(const Team& team, const Context& context, const TransferArgs& args,
                          Phase start, Phase end, const Work& work) {
  if (status_of(context, args) != Status::kOverflow) return true;
  // Ranks take the smallest chunk that any has room for.
  const auto spare = [&](Space space) { return args.space.chunk - larger(space.chunk, 1); };
  const int tokens = most_of_any_rank(team, context, [](Space space) { return space.tokens; });
  const int size =
      smaller(args.space.chunk - most_of_any_rank(team, context, spare), larger(tokens, 1));
  const int chunks = ceil_div(tokens, size);
  if (team.thread() == 0) platform::store_release(context.mailbox->chunks, chunks);
  work.begin(team);

  State& state = *context.state;
  const auto on_first_warp = [&](auto step) {
    team.sync_grid();
    if (team.warp() == 0) step(team.anew());
    team.sync_grid();
    return goes_ahead(state.status);
  };
  EP_NO_UNROLL
  for (int number = 0; number < chunks; ++number) {
    const Context chunk = context.chunk(number * size, size);
    work.offer(team.anew(), chunk);
    const auto meet = [&](const Team& warp) {
      const Handshake handshake(warp, chunk, args, start);
      handshake.write_headers(Status::kOk, {});
      handshake.hold();
    };
    if (!on_first_warp(meet)) return false;
    work.transfer(team.anew(), chunk);
    const auto finish = [&](const Team& warp) {
      const bool goes_on = end_transfer(warp, chunk, end) == Status::kOk && number + 1 < chunks;
      if (goes_on && warp.lane() == 0) state.status = Status::kOverflow;
    };
    if (!on_first_warp(finish)) return false;
    work.receive(team.anew(), chunk);
  }
  return true;
}

// A chunk's sums in an exact exchange of one node. A job is a token of the chunk.
template <class T>
struct NodeChunk : Sum<T, 8, true> {
  using Whole = Sum<T, 8, true>;
  static constexpr int kNodes = 1;

  EP_DEVICE static void run(const Team& team, const Context& chunk,
                            const Launch<CombineArgs>& launch, const Rounds& rounds) {
    const CombineArgs& args = launch.args;
    rounds.run(chunk.state->taken.crossing, args.sums_rows ? chunk.count_due(args.tokens) : 0,
               launch.shares.round_size, NodeChunk{{team, chunk, args}});
    if (args.returns_values) fetch_values(team, chunk, args);
  }

  EP_DEVICE typename Whole::Found find(int index) const {
    return Whole::find(this->context.first_token + index);
  }

  EP_DEVICE bool settle(const typename Whole::Found& found, Job& job) const {
    job.summary.index = found.token;
    return true;
  }
};

// `Staged` is the `T` of `Stage`, and `Sums` runs a chunk's transfer.
template <class Staged, class Sums>
struct CombineChunksKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = true;

  const Params& launch;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<Sums::kNodes>();
    if (!run_chunks(team, context, launch.args, Phase::kCombineStart, Phase::kCombineEnd,
                    CombineChunksKernel{launch})) {
      fill_with_nan(team, context, launch.args, team.warp(), team.warps());
    }
  }

  EP_DEVICE void begin(const Team&) const {}

  EP_DEVICE void offer(const Team& team, const Context& chunk) const {
    const CombineArgs& args = launch.args;
    const Scratch scratch = chunk.resolve(args.scratch);
    if (args.stages_values(chunk.exact)) stage_values(team, chunk, args, scratch);
    Rounds(team, chunk)
        .run(chunk.state->taken.staging, args.stages_rows(chunk.exact) ? args.plan->arrivals : 0,
             launch.shares.round_size, Stage<Staged, 0>{team, chunk, args, scratch, kNoAddress});
  }

  EP_DEVICE void transfer(const Team& team, const Context& chunk) const {
    Sums::run(team, chunk, launch, Rounds(team, chunk));
  }

  EP_DEVICE void receive(const Team&, const Context&) const {}
};

}  // namespace ep
