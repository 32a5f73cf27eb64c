// Waits for peers, none of which is for ever. Each function is for one warp.
#pragma once

#include "kernels/warp.h"

namespace ep {

template <class Condition>
EP_DEVICE bool any_peer(const Team& team, const Context& context, Condition condition) {
  bool found = false;
  each_lane(team, context.ranks, [&](int peer) { found |= condition(peer); });
  return any_lane(team, found);
}

// A call keeps its number when it is launched again, and from chunk to chunk.
EP_DEVICE bool opens_call(Phase phase, Status last_status) {
  return (phase == Phase::kPlan || phase == Phase::kRedispatch || phase == Phase::kCombineStart) &&
         last_status != Status::kShare && last_status != Status::kOverflow;
}

// `presence` gives a Presence, or whether the peer is blamed.
template <class PresenceOf>
EP_DEVICE Status record_failure(const Team& team, const Context& context, Status status,
                                Phase phase, PresenceOf presence) {
  Mailbox& mailbox = *context.mailbox;
  each_lane(team, context.ranks,
            [&](int peer) { mailbox.presence[peer] = Presence(presence(peer)); });
  team.sync_warp();
  if (team.lane() == 0) {
    const State& state = *context.state;
    mailbox.last_handshake = state.last_handshake;
    mailbox.failed_at = {state.last_handshake.call + opens_call(phase, state.status), phase};
    platform::store_release(mailbox.failure, uint64_t(status));
  }
  return status;
}

// Records and gives the reason to end a wait that began at `start`, or kOk if there is none.
// `late` are those of the `missing` peers that nobody else holds up.
template <class Missing, class Late>
EP_DEVICE Status find_trouble(const Team& team, const Context& context, Phase phase, uint64_t start,
                              Missing missing, Late late) {
  Mailbox& mailbox = *context.mailbox;
  // In this order: a peer that arrived and then left is no fault.
  const auto lost = [&](int peer) {
    return platform::load_acquire(mailbox.gone[peer]) != 0 && missing(peer);
  };
  Status status = Status::kTimeout;
  if (any_lane(team, platform::load_acquire(mailbox.interrupted) != 0 || team.interrupted())) {
    status = Status::kInterrupted;
  } else if (any_peer(team, context, lost)) {
    status = Status::kLost;
  } else if (!any_lane(team, platform::ticks() - start > context.timeout_ticks) ||
             !any_peer(team, context, late)) {
    return Status::kOk;
  }
  return record_failure(team, context, status, phase, [&](int peer) {
    if (!missing(peer)) return Presence::kArrived;
    return (status == Status::kLost ? lost(peer) : late(peer)) ? Presence::kBlamed
                                                               : Presence::kMissing;
  });
}

// Waits until `arrived(peer)` holds for every peer, or the wait is hopeless.
template <class Arrived>
EP_DEVICE Status await_peers(const Team& team, const Context& context, Phase phase,
                             Arrived arrived) {
  const auto missing = [&](int peer) { return !arrived(peer); };
  const uint64_t start = platform::ticks();
  for (uint32_t polls = 0; any_peer(team, context, missing); ++polls) {
    if (!team.pause(polls)) continue;
    const Status status = find_trouble(team, context, phase, start, missing, missing);
    if (status != Status::kOk) return status;
  }
  team.sync_warp();
  return Status::kOk;
}

}  // namespace ep
