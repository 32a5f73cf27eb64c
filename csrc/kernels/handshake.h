// The handshake. docs/maintainers/protocol.md has the memory-ordering argument.
//
// Only one warp talks to peers. It leaves its status in `State`, which the others read after a
// grid sync or in the next kernel, so a whole grid always takes the same branch.
//
// A call's first wait can be long, so it comes at the end of a kernel, when the other blocks have
// left. Ranks that share a GPU would otherwise hold the SMs that a late rank's GEMM
// needs for its clusters, and wait for it in vain.
#pragma once

#include "kernels/network/headers.h"
#include "kernels/waiting.h"

namespace ep {

EP_DEVICE bool is_fatal(Status status) { return status >= Status::kMismatch; }
// Whether the call's rows move, at once or in chunks.
EP_DEVICE bool goes_ahead(Status status) { return status <= Status::kOverflow; }

// This rank's status, once it knows how many tokens arrive.
EP_DEVICE Status status_on_route(const TransferArgs& args, bool may_be_rationed) {
  const bool overflows =
      may_be_rationed && args.status == Status::kOk && args.plan->arrivals > args.space.arrivals;
  return overflows ? Status::kOverflow : args.status;
}

// Whole block.
EP_DEVICE void prefetch_state(const Team& team, const Context& context) {
  prefetch(team, context.state, offsetof(State, peers) + context.ranks * sizeof(Peer));
}

// Leaves a static call's refusal for the host to find.
EP_DEVICE Status defer(const Team& team, const Context& context, const Refusal& refusal) {
  if (team.lane() == 0) {
    uint64_t& count = context.state->refused_calls;
    context.mailbox->refusals[count % kKeptRefusals] = {refusal, context.layer};
    platform::store_release(context.mailbox->refused_calls, ++count);
  }
  return Status::kDeferred;
}

// One handshake. Each step is for one warp, and they come in this order.
class Handshake {
 public:
  EP_DEVICE Handshake(const Team& team, const Context& context, const TransferArgs& args,
                      Phase phase)
      : team_(team),
        context_(context),
        args_(args),
        phase_(phase),
        epoch_(context.state->epoch + 1),
        previous_(context.state->status) {}

  EP_DEVICE uint64_t epoch() const { return epoch_; }
  // After a failure no step may be taken, and the old status stands.
  EP_DEVICE bool is_off() const {
    return is_fatal(previous_) ||
           (phase_ == Phase::kPlan && args_.follows_balancing && previous_ != Status::kOk);
  }
  EP_DEVICE Status previous_status() const { return previous_; }
  EP_DEVICE Scratch scratch() const { return context_.resolve(args_.scratch.of_epoch(epoch_)); }
  // Of this call's sums. An overlapped dispatch names that of its combine, in the next epoch.
  EP_DEVICE Address landing() const { return args_.scratch.landing(epoch_ + names_landing()); }
  // The two that follow hold once the peers have met.
  EP_DEVICE bool leaves_out(int peer) const { return is_masked(mask_of(context_, peer), epoch_); }
  EP_DEVICE Header& header_of(int peer) const { return header_in(context_, epoch_, peer); }

  // Peers do not look until `meet`, so this can come early, while rows move.
  EP_DEVICE void write_headers(Status status, const Refusal& refusal) const {
    const uint64_t route = phase_ == Phase::kPlan || args_.plan == nullptr ? 0 : args_.plan->id;
    // An error that this host has yet to raise stops the call on all ranks, so they stay in step.
    const bool owes_error =
        !args_.is_static && context_.state->refused_calls > context_.reported_refusals;
    if (context_.masks && !args_.is_static && status == Status::kOk &&
        platform::load_relaxed(context_.own_flags().masked_ranks()) > uint64_t(args_.fenced_ranks))
      status = Status::kShare;
    const Scratch scratch = args_.scratch.of_epoch(epoch_);
    each_neighbour(team_, context_, [&](int peer) {
      Header& header = context_.flags_of(peer).header(epoch_, context_.rank);
      header.call = {phase_,
                     args_.layout,
                     args_.weighted,
                     args_.is_static,
                     args_.layer,
                     args_.payload,
                     route | uint64_t{args_.signature} << 48};
      header.status = owes_error ? Status::kRefused : status;
      header.capacity = args_.capacity;
      if (context_.can_overflow()) header.space = args_.space;
      header.refusal = refusal;
      header.rows = names_landing() ? landing() : args_.rows.address;
      header.scales = args_.result_scales;
      header.staging = scratch.staging.address;
      header.metadata = scratch.metadata.address;
    });
  }

  EP_DEVICE Status meet() const {
    Status status;
    if (context_.spans_nodes) {
      status =
          HeaderRelay(team_, context_, phase_, epoch_).run(context_.count_due(args_.tokens), [&] {
            announce();
          });
    } else {
      announce();
      status = await_peers(team_, context_, phase_,
                           [&](int peer) { return has_come(context_, epoch_, peer); });
    }
    platform::admit_next_kernel();  // no peer needs the room any more
    // The acquire has emptied L1.
    each_lane(team_, context_.ranks, [&](int peer) {
      platform::touch(context_.segments + peer * kMaxSegments);
      for (int at = 0; at < int(offsetof(Header, epoch)); at += 32) {
        platform::touch(reinterpret_cast<char*>(&context_.own_flags().header(epoch_, peer)) + at);
      }
    });
    return status;
  }

  // Every rank reads the same headers, so every rank comes to the same status.
  EP_DEVICE Status judge() const {
    const bool objects = any_peer(team_, context_, [&](int peer) {
      const bool other_call = makes_other_call(peer);
      return other_call || header_of(peer).status != Status::kOk;
    });
    if (objects) [[unlikely]]
      return judge_objections();
    return Status::kOk;
  }

  // Starts the new epoch. No other block may still be reading `State`.
  EP_DEVICE void conclude(Status status) const {
    if (context_.spans_nodes && status != Status::kOk) {  // inline packets go back unread
      team_.sync_warp();
      Links(team_, context_).return_inline([](Cargo cargo) { return cargo != Cargo::kNone; });
    }
    const bool visible = status == Status::kOk &&
                         any_peer(team_, context_, [&](int peer) { return note_buffers(peer); });
    team_.sync_warp();
    const bool lacks_rows = context_.masks && status == Status::kOk && apply_masks();
    if (team_.lane() != 0) return;
    note_landing();
    start_epoch(status, visible, lacks_rows);
  }

  // The last three steps.
  EP_DEVICE void hold() const {
    const Status status = meet();
    conclude(status == Status::kOk ? judge() : status);
  }

 protected:
  // Lets this node's ranks read this one's header.
  EP_DEVICE void announce() const {
    // A host that masks this rank may read what other lanes have written.
    if (context_.masks) team_.sync_warp();
    each_neighbour(team_, context_, [&](int peer) {
      if (await_mask(context_, peer) != kActive) return;  // it may have got no header
      platform::store_release(context_.flags_of(peer).header(epoch_, context_.rank).epoch, epoch_);
    });
  }

  // One thread. True if that peer's rows are visible.
  EP_DEVICE bool note_buffers(int peer) const {
    State& state = *context_.state;
    const Header& header = header_of(peer);
    char* const rows = context_.resolve(peer, header.rows);
    char* const staging = context_.resolve(peer, header.staging);
    char* const metadata = context_.resolve(peer, header.metadata);
    state.peers[peer].rows = rows_of(peer, rows);
    state.peers[peer].staging = staging;
    state.peers[peer].metadata = metadata;
    state.peers[peer].scales = header.scales;
    return rows != nullptr;
  }

  EP_DEVICE bool names_landing() const { return args_.overlaps && phase_ != Phase::kCombineStart; }

  // These two are for one thread.
  EP_DEVICE void note_landing() const {
    if (names_landing() || (phase_ == Phase::kCombineStart && !args_.overlaps))
      context_.state->landed = context_.resolve(context_.rank, landing());
  }
  EP_DEVICE void start_epoch(Status status, bool any_rows_visible, bool lacks_rows) const {
    State& state = *context_.state;
    state.lacks_rows = lacks_rows;
    state.epoch = epoch_;
    state.status = status;
    state.any_rows_visible = any_rows_visible;
    state.taken = {};
    state.last_handshake.phase = phase_;
    // Unlike a load and a store, this does not wait for memory.
    if (opens_call(phase_, previous_)) platform::atomic_count(state.last_handshake.call, 1);
  }

  // Where this rank finds the rows that a peer's header names.
  EP_DEVICE char* rows_of(int peer, char* resolved) const {
    return peer == context_.rank && !args_.overlaps ? args_.rows.pointer : resolved;
  }

  // True if a masked rank has a part in an old route. A new one has yet to be finished.
  EP_DEVICE bool apply_masks() const {
    each_lane(team_, context_.active != nullptr ? context_.ranks : 0, [&](int peer) {
      if (leaves_out(peer)) context_.active[peer] = false;
    });
    if (!leave_out_masked(team_, context_, args_, epoch_) || phase_ == Phase::kPlan) return false;
    if (phase_ == Phase::kDispatchStart) return true;
    skip_masked_slots(team_, context_, args_);
    merge_masked_arrivals(team_, context_, args_);
    return true;
  }

  EP_DEVICE bool makes_other_call(int peer) const {
    return header_of(peer).call.differs_from(header_of(context_.rank).call);
  }

  EP_DEVICE Status judge_objections() const {
    Status status = Status::kOk;
    each_lane(team_, context_.ranks,
              [&](int peer) { status = larger(status, header_of(peer).status); });
    status = highest(team_, status);

    const auto other_call = [&](int peer) { return makes_other_call(peer); };
    const auto other_phase = [&](int peer) {
      return header_of(peer).call.phase != phase_ && args_.refusal.cause != Cause::kMemory &&
             header_of(peer).refusal.cause != Cause::kMemory;
    };
    // A rank that refuses may not know the call's options.
    if (any_peer(team_, context_, [&](int peer) {
          return status == Status::kRefused ? other_phase(peer) : other_call(peer);
        })) {
      each_lane(team_, context_.ranks,
                [&](int peer) { context_.mailbox->calls[peer] = header_of(peer).call; });
      return record_failure(team_, context_, Status::kMismatch, phase_, other_call);
    }
    if (goes_ahead(status) ||
        !any_peer(team_, context_, [&](int peer) { return header_of(peer).call.is_static; })) {
      return status;
    }
    const Header& own = header_of(context_.rank);
    if (own.status == Status::kRefused && own.refusal.cause <= Cause::kMemory) {
      return Status::kDeferred;  // this host raises at once
    }
    const int culprit = find_first(team_, context_.ranks, [&](int peer) {
      return header_of(peer).status == status && !leaves_out(peer);
    });
    Refusal refusal = header_of(culprit).refusal;
    refusal.rank = culprit;
    return defer(team_, context_, refusal);
  }

  const Team& team_;
  const Context& context_;
  const TransferArgs& args_;
  const Phase phase_;
  const uint64_t epoch_;
  const Status previous_;
};

// One warp. The most that `of_space` gives for any rank at the last handshake, and at least 0.
template <class OfSpace>
EP_DEVICE int most_of_any_rank(const Team& team, const Context& context, OfSpace of_space) {
  int most = 0;
  each_lane(team, context.ranks, [&](int peer) {
    most = larger(most, of_space(header_in(context, context.state->epoch, peer).space));
  });
  return warp_max(team, most);
}

// Writes to the host are slow, so they are left to the last warp, which has the least to do.
EP_DEVICE bool is_reporter(const Team& team, const TransferArgs& args) {
  return !args.is_static && team.warp() == team.warps() - 1;
}

EP_DEVICE void report_status(const Team& team, const Context& context, Status status) {
  team.sync_warp();
  if (team.lane() != 0) return;
  context.mailbox->status = status;
  platform::store_release(context.mailbox->sequence, context.sequence);
}

// What the call's first kernel found, for its second.
EP_DEVICE Status status_of(const Context& context, const TransferArgs& args) {
  const Status of_call = context.state->status;
  return args.has_void_route() ? args.plan->status : of_call;
}

// Whole grid. True in the first warp, once all others have come here.
EP_DEVICE bool is_last_warp(const Team& team, const Context& context) {
  return team.outlasts_others(context.state->finished_blocks) && team.warp_in_block() == 0;
}

// If so, it may have written over what this rank has just read.
EP_DEVICE bool has_left_out_this_rank(const Context& context, int peer) {
  return context.masks && !is_avoided(context, peer) &&
         platform::load_acquire(context.flags_of(peer).mask(context.rank)) != kActive;
}

// One warp only, after the rest of the grid. Says that this rank's rows have moved, and
// returns once no peer needs this rank's memory.
EP_DEVICE Status end_transfer(const Team& team, const Context& context, Phase phase) {
  prefetch_segments(team, context);
  const uint64_t epoch = context.state->epoch;
  const auto tell_neighbours = [&](uint64_t done) {
    each_neighbour(team, context, [&](int peer) {
      platform::store_release(context.flags_of(peer).done(context.rank), done);
    });
  };
  Status status = Status::kOk;
  if (context.spans_nodes) status = Status(context.network->abandoned);
  if (status == Status::kOk) {
    tell_neighbours(epoch);
    status = await_peers(team, context, phase, [&](int peer) {
      if (!is_near(context, peer) || is_masked(await_mask(context, peer))) return true;
      return platform::load_acquire(context.own_flags().done(peer)) >= epoch &&
             !has_left_out_this_rank(context, peer);
    });
    // The program may now write over `y`, so a peer that has yet to read it must fail too.
    if (status != Status::kOk) tell_neighbours(0);
  }
  if (team.lane() == 0) context.state->status = status;
  return status;
}

}  // namespace ep
