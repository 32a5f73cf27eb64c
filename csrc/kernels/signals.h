// How ranks meet. docs/protocol.md has the memory-ordering argument.
//
// Only the team's first warp talks to peers. It leaves its verdict in `State`, which the others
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

// Every rank reads the same headers, so every rank comes to the same verdict.
EP_DEVICE Verdict judge_headers(const Team& team, const Context& context, const Header& own) {
  const Flags flags = context.flags_of(context.rank);
  const auto call_of = [&](int peer) { return flags.header(own.epoch, peer).call; };
  const auto other_phase = [&](int peer) { return call_of(peer).phase != own.call.phase; };
  const auto other_call = [&](int peer) {
    const Call call = call_of(peer);
    return other_phase(peer) || call.layout != own.call.layout ||
           call.weighted != own.call.weighted || call.route != own.call.route;
  };

  Verdict verdict = Verdict::kGo;
  bool phases_differ = false;
  bool calls_differ = false;
  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    const Header& header = flags.header(own.epoch, peer);
    if (header.status > verdict) verdict = header.status;
    phases_differ |= other_phase(peer);
    calls_differ |= other_call(peer);
  }
  verdict = highest(team, verdict);
  // A rank that refuses may not know the call's options.
  if (!any_lane(team, verdict == Verdict::kRefused ? phases_differ : calls_differ)) return verdict;

  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    context.mailbox->calls[peer] = call_of(peer);
  }
  record_failure(team, context, Verdict::kMismatch, own.call.phase, other_call);
  return Verdict::kMismatch;
}

// First warp only. Starts a new epoch: swaps headers with all ranks and fills `State`.
EP_DEVICE Verdict swap_headers(const Team& team, const Context& context, Header own) {
  State& state = *context.state;
  if (is_fatal(state.verdict)) return state.verdict;
  own.epoch = state.epoch + 1;

  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    Header& header = context.flags_of(peer).header(own.epoch, context.rank);
    header.call = own.call;
    header.status = own.status;
    header.align = own.align;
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

  for (int peer = team.lane(); peer < context.ranks && verdict == Verdict::kGo; peer += kLanes) {
    const Header& header = flags.header(own.epoch, peer);
    state.peers[peer] = {context.resolve(peer, header.rows), context.resolve(peer, header.staging),
                         context.resolve(peer, header.notes), header.align};
  }
  team.sync_warp();
  if (team.lane() == 0) {
    state.epoch = own.epoch;
    state.verdict = verdict;
  }
  return verdict;
}

// Writes to the host are slow, so they are left to the last warp, which has the least to do.
EP_DEVICE bool is_reporter(const Team& team) { return team.warp() == team.warps() - 1; }

EP_DEVICE void report_verdict(const Team& team, const Context& context, Verdict verdict) {
  team.sync_warp();
  if (team.lane() != 0) return;
  context.mailbox->verdict = verdict;
  platform::store_release(context.mailbox->ticket, context.ticket);
}

// First warp only. Publishes this rank's buffers and learns the peers'.
EP_DEVICE void begin_transfer(const Team& team, const Context& context, const TransferArgs& args,
                              Phase phase, Verdict status) {
  const Call call{phase, args.layout, args.weighted, args.plan != nullptr ? args.plan->id : 0};
  swap_headers(team, context,
               {call, status, 1, args.rows.address, args.staging.address, args.notes.address, 0});
  team.sync_warp();
  if (team.lane() != 0) return;
  context.state->taken = {};
  context.state->peers[context.rank] = {args.rows.pointer, args.staging.pointer, args.notes.pointer,
                                        1};
}

// Whole grid. The first warp returns once every rank is done with its peers' memory.
EP_DEVICE void end_transfer(const Team& team, const Context& context, Phase phase) {
  team.sync_grid();
  if (team.warp() != 0) return;
  const uint64_t epoch = context.state->epoch;
  for (int peer = team.lane(); peer < context.ranks; peer += kLanes) {
    platform::store_release(context.flags_of(peer).done(context.rank), epoch);
  }
  const Flags flags = context.flags_of(context.rank);
  const Verdict verdict = await_peers(team, context, phase, [&](int peer) {
    return platform::load_acquire(flags.done(peer)) >= epoch;
  });
  if (team.lane() == 0) context.state->verdict = verdict;
}

}  // namespace ep
