// How ranks meet. docs/protocol.md has the memory-ordering argument.
//
// Only one warp talks to peers. It leaves its verdict in `State`, which the others
// read after a grid sync or in the next kernel, so a whole grid always takes the same branch.
//
// A call's first wait can be long, so it comes at the end of a kernel, when the other blocks have
// left. Ranks that share a GPU would otherwise hold the multiprocessors that a late rank's GEMM
// needs for its clusters, and wait for it in vain.
#pragma once

#include "kernels/warp.h"

namespace ep {

EP_DEVICE bool is_fatal(Verdict verdict) { return verdict >= Verdict::kMismatch; }

template <class Blamed>
EP_DEVICE void record_failure(const Team& team, const Context& context, Verdict verdict,
                              Phase phase, Blamed blamed) {
  Mailbox& mailbox = *context.mailbox;
  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    mailbox.blamed[peer] = blamed(peer);
  }
  team.sync_warp();
  if (team.lane() == 0) {
    mailbox.failed_phase = phase;
    platform::store_release(mailbox.failure, uint64_t(verdict));
  }
}

// Waits until `arrived(peer)` holds for every peer, or the wait is hopeless.
template <class Arrived>
EP_DEVICE Verdict await_peers(const Team& team, const Context& context, Phase phase,
                              Arrived arrived) {
  Mailbox& mailbox = *context.mailbox;
  const auto missing = [&](int peer) { return !arrived(peer); };
  // In this order: a peer that arrived and then left is no fault.
  const auto lost = [&](int peer) {
    return platform::load_acquire(mailbox.gone[peer]) != 0 && !arrived(peer);
  };
  const auto any_peer = [&](auto condition) {
    bool found = false;
    for (int peer = team.lane(); peer < context.ranks && !found; peer += kLanes) {
      found = condition(peer);
    }
    return any_lane(team, found);
  };

  const uint64_t start = platform::ticks();
  for (uint32_t polls = 0; any_peer(missing); ++polls) {
    if (!team.pause(polls)) continue;
    if (any_lane(team, platform::load_acquire(mailbox.interrupted) != 0 || team.interrupted())) {
      record_failure(team, context, Verdict::kInterrupted, phase, missing);
      return Verdict::kInterrupted;
    }
    if (any_peer(lost)) {
      record_failure(team, context, Verdict::kLost, phase, lost);
      return Verdict::kLost;
    }
    if (any_lane(team, platform::ticks() - start > context.timeout_ticks) && any_peer(missing)) {
      record_failure(team, context, Verdict::kTimeout, phase, missing);
      return Verdict::kTimeout;
    }
  }
  team.sync_warp();
  return Verdict::kGo;
}

// Leaves a static call's refusal for the host to find.
EP_DEVICE Verdict defer(const Team& team, const Context& context, const Refusal& refusal) {
  if (team.lane() == 0) {
    uint64_t& count = context.state->refused_calls;
    context.mailbox->refusals[count % kKeptRefusals] = refusal;
    platform::store_release(context.mailbox->refused_calls, ++count);
  }
  return Verdict::kDeferred;
}

// Every rank reads the same headers, so every rank comes to the same verdict.
EP_DEVICE Verdict judge_headers(const Team& team, const Context& context, const Header& own) {
  const Flags flags = context.flags_of(context.rank);
  const auto header_of = [&](int peer) -> Header& { return flags.header(own.epoch, peer); };
  const auto other_phase = [&](int peer) { return header_of(peer).call.phase != own.call.phase; };
  const auto other_call = [&](int peer) {
    const Call call = header_of(peer).call;
    return call.phase != own.call.phase || call.layout != own.call.layout ||
           call.weighted != own.call.weighted || call.is_static != own.call.is_static ||
           call.payload != own.call.payload || call.route != own.call.route;
  };
  const auto any_peer = [&](auto condition) {
    return find_first(team, context.ranks, condition) < context.ranks;
  };

  Verdict verdict = Verdict::kGo;
  bool calls_differ = false;
  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    verdict = larger(verdict, header_of(peer).status);
    calls_differ |= other_call(peer);
  }
  if (!any_lane(team, calls_differ || verdict != Verdict::kGo)) return Verdict::kGo;
  verdict = highest(team, verdict);

  // A rank that refuses may not know the call's options.
  if (verdict == Verdict::kRefused ? any_peer(other_phase) : any_lane(team, calls_differ)) {
    for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
      context.mailbox->calls[peer] = header_of(peer).call;
    }
    record_failure(team, context, Verdict::kMismatch, own.call.phase, other_call);
    return Verdict::kMismatch;
  }
  if (!any_peer([&](int peer) { return header_of(peer).call.is_static; })) return verdict;
  // This host has raised already.
  if (own.status == Verdict::kRefused && own.refusal.cause == Cause::kArgument)
    return Verdict::kDeferred;
  const int culprit =
      find_first(team, context.ranks, [&](int peer) { return header_of(peer).status == verdict; });
  Refusal refusal = header_of(culprit).refusal;
  refusal.rank = culprit;
  return defer(team, context, refusal);
}

// What this rank says of a call. Its scratch is the copy that the coming epoch uses.
EP_DEVICE Header make_header(const Context& context, const TransferArgs& args, Phase phase) {
  const State& state = *context.state;
  const Scratch scratch = args.scratch.of_epoch(state.epoch + 1);
  const uint64_t route = phase == Phase::kPlan || args.plan == nullptr ? 0 : args.plan->id;
  // An error that this host has yet to raise stops the call on all ranks, so they stay in step.
  const bool owes_error = !args.is_static && state.refused_calls > context.reported_refusals;
  return {{phase, args.layout, args.weighted, args.is_static, args.payload, route},
          owes_error ? Verdict::kRefused : args.status,
          {},
          args.refusal,
          args.rows.address,
          scratch.staging.address,
          scratch.notes.address,
          state.epoch + 1};
}

// One warp only. Starts a new epoch: swaps headers with all ranks and fills `State`.
EP_DEVICE Verdict swap_headers(const Team& team, const Context& context, const TransferArgs& args,
                               const Header& own) {
  State& state = *context.state;
  if (is_fatal(state.verdict)) return state.verdict;

  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    Header& header = context.flags_of(peer).header(own.epoch, context.rank);
    header.call = own.call;
    header.status = own.status;
    header.room = own.room;
    header.refusal = own.refusal;
    header.rows = own.rows;
    header.staging = own.staging;
    header.notes = own.notes;
    platform::store_release(header.epoch, own.epoch);
  }
  const Flags flags = context.flags_of(context.rank);
  Verdict verdict = await_peers(team, context, own.call.phase, [&](int peer) {
    return platform::load_acquire(flags.header(own.epoch, peer).epoch) == own.epoch;
  });
  if (verdict == Verdict::kGo) verdict = judge_headers(team, context, own);

  bool visible = false;
  for (int peer = team.lane(); peer < context.ranks && verdict == Verdict::kGo; peer += kLanes) {
    const Header& header = flags.header(own.epoch, peer);
    visible |= header.rows != kNoAddress;
    state.peers[peer] = {
        peer == context.rank ? args.rows.pointer : context.resolve(peer, header.rows),
        context.resolve(peer, header.staging), context.resolve(peer, header.notes), header.room, 0};
  }
  visible = any_lane(team, visible);
  team.sync_warp();
  if (team.lane() == 0) {
    state.epoch = own.epoch;
    state.verdict = verdict;
    state.any_rows_visible = visible;
    state.taken = {};
  }
  return verdict;
}

// Writes to the host are slow, so they are left to the last warp, which has the least to do.
EP_DEVICE bool is_reporter(const Team& team, const TransferArgs& args) {
  return !args.is_static && team.warp() == team.warps() - 1;
}

EP_DEVICE void report_verdict(const Team& team, const Context& context, Verdict verdict) {
  team.sync_warp();
  if (team.lane() != 0) return;
  context.mailbox->verdict = verdict;
  platform::store_release(context.mailbox->ticket, context.ticket);
}

// What the call's first kernel found, for its second.
EP_DEVICE Verdict verdict_of(const Context& context, const TransferArgs& args) {
  return args.has_void_route() ? args.plan->verdict : context.state->verdict;
}

// Whole grid. True in one warp, once all others have come here.
EP_DEVICE bool is_last_warp(const Team& team, const Context& context) {
  return team.outlasts_others(context.state->finished_blocks) && team.warp_in_block() == 0;
}

// One warp only, after the rest of the grid. Says that this rank is done with its peers' memory.
EP_DEVICE void signal_done(const Team& team, const Context& context) {
  const uint64_t epoch = context.state->epoch;
  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    platform::store_release(context.flags_of(peer).done(context.rank), epoch);
  }
}

EP_DEVICE void await_done(const Team& team, const Context& context, Phase phase) {
  const uint64_t epoch = context.state->epoch;
  const Flags flags = context.flags_of(context.rank);
  const Verdict verdict = await_peers(team, context, phase, [&](int peer) {
    return platform::load_acquire(flags.done(peer)) >= epoch;
  });
  if (team.lane() == 0) context.state->verdict = verdict;
}

}  // namespace ep
