// Waits for peers, none of which is for ever. Each function is for one warp.
#pragma once

#include "kernels/host_copy.h"
#include "kernels/masks.h"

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

// One wait. `late` are those of the `missing` peers that nobody else holds up.
class Wait {
 public:
  EP_DEVICE Wait(const Team& team, const Context& context, Phase phase)
      : team_(team),
        context_(context),
        phase_(phase),
        start_(platform::ticks()),
        counted_(start_) {}
  Wait(const Wait&) = delete;
  EP_DEVICE ~Wait() { withdraw(); }

  // After progress.
  EP_DEVICE void restart() {
    withdraw();
    start_ = platform::ticks();
  }

  // Between two polls. Records and gives the reason to end the wait, or kOk if there is none.
  template <class Missing, class Late>
  EP_DEVICE Status pause(uint32_t polls, Missing missing, Late late) {
    return rest(polls, late) ? find_trouble(missing, late) : Status::kOk;
  }

  // The same without a look for trouble. True when one would be due.
  template <class Late>
  EP_DEVICE bool rest(uint32_t polls, Late late) {
    constexpr uint32_t kPollsPerCount = 8;  // so that the end of a wait is seen almost as soon
    const bool is_long = team_.pause(polls);
    if ((polls + 1) % kPollsPerCount == 0 && context_.waited != nullptr) count(late);
    return is_long;
  }

  EP_DEVICE bool has_lasted(uint64_t nanoseconds) const {
    return any_lane(team_, (platform::ticks() - start_) * context_.tick_nanoseconds >= nanoseconds);
  }

  template <class Missing, class Late>
  EP_DEVICE Status find_trouble(Missing missing, Late late) {
    Mailbox& mailbox = *context_.mailbox;
    if (context_.masks) tell_host(missing);
    // In this order: a peer that arrived and then left is no fault.
    const auto lost = [&](int peer) {
      return !context_.masks && platform::load_acquire(mailbox.gone[peer]) != 0 && missing(peer);
    };
    Status status = Status::kTimeout;
    if (any_lane(team_, platform::load_acquire(mailbox.interrupted) != 0 || team_.interrupted())) {
      status = Status::kInterrupted;
    } else if (any_peer(team_, context_, lost)) {
      status = Status::kLost;
    } else if (!any_lane(team_, platform::ticks() - start_ > context_.timeout_ticks) ||
               !any_peer(team_, context_, late)) {
      return Status::kOk;
    }
    return record_failure(team_, context_, status, phase_, [&](int peer) {
      if (!missing(peer)) return Presence::kArrived;
      return (status == Status::kLost ? lost(peer) : late(peer)) ? Presence::kBlamed
                                                                 : Presence::kMissing;
    });
  }

 private:
  template <class Late>
  EP_DEVICE void count(Late late) {
    const uint64_t now = platform::ticks();
    each_lane(team_, context_.ranks, [&](int peer) {
      if (late(peer))
        platform::atomic_count(context_.waited[peer], (now - counted_) * context_.tick_nanoseconds);
    });
    counted_ = now;
  }

  // The hosts mask a rank that is lost or late, which ends the wait for it.
  template <class Missing>
  EP_DEVICE void tell_host(Missing missing) {
    Mailbox& mailbox = *context_.mailbox;
    each_lane(team_, context_.ranks,
              [&](int peer) { platform::store_release(mailbox.awaited[peer], missing(peer)); });
    team_.sync_warp();
    if (team_.lane() == 0) platform::store_release(mailbox.waiting_since, start_ | 1);
    is_told_ = true;
    serve_host(team_, mailbox.copy);
  }

  EP_DEVICE void withdraw() {
    if (is_told_ && team_.lane() == 0) platform::store_release(context_.mailbox->waiting_since, 0);
    is_told_ = false;
  }

  const Team& team_;
  const Context& context_;
  const Phase phase_;
  uint64_t start_;
  uint64_t counted_;
  bool is_told_ = false;
};

// Waits until `arrived(peer)` holds for every peer, or the wait is hopeless.
template <class Arrived>
EP_DEVICE Status await_peers(const Team& team, const Context& context, Phase phase,
                             Arrived arrived) {
  const auto missing = [&](int peer) { return !arrived(peer); };
  Wait wait(team, context, phase);
  for (uint32_t polls = 0; any_peer(team, context, missing); ++polls) {
    if (const Status status = wait.pause(polls, missing, missing); status != Status::kOk)
      return status;
  }
  team.sync_warp();
  return Status::kOk;
}

}  // namespace ep
