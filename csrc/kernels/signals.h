// How ranks meet. docs/protocol.md has the memory-ordering argument.
//
// Only one warp talks to peers. It leaves its verdict in `State`, which the others read after a
// grid sync or in the next kernel, so a whole grid always takes the same branch.
//
// A call's first wait can be long, so it comes at the end of a kernel, when the other blocks have
// left. Ranks that share a GPU would otherwise hold the multiprocessors that a late rank's GEMM
// needs for its clusters, and wait for it in vain.
#pragma once

#include "kernels/network/headers.h"
#include "kernels/waiting.h"

namespace ep {

EP_DEVICE bool is_fatal(Verdict verdict) { return verdict >= Verdict::kMismatch; }
// Whether the call's rows move, at once or in windows.
EP_DEVICE bool goes_ahead(Verdict verdict) { return verdict <= Verdict::kCrowded; }

// This rank's status, once it knows how many tokens arrive.
EP_DEVICE Verdict status_on_route(const TransferArgs& args, bool may_be_rationed) {
  const bool crowded =
      may_be_rationed && args.status == Verdict::kGo && args.plan->arrivals > args.space.arrivals;
  return crowded ? Verdict::kCrowded : args.status;
}

// Whole block.
EP_DEVICE void prefetch_state(const Team& team, const Context& context) {
  prefetch(team, context.state, offsetof(State, peers) + context.ranks * sizeof(Peer));
}

// Whole block. Each rank's first segments are its flags and its static scratch.
EP_DEVICE void prefetch_segments(const Team& team, const Context& context) {
  const int peer = team.thread_in_block();
  if (peer < context.ranks) platform::touch(context.segments + peer * kMaxSegments);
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

// One swap of headers. Each step is for one warp, and they come in this order.
class Meeting {
 public:
  EP_DEVICE Meeting(const Team& team, const Context& context, const TransferArgs& args, Phase phase)
      : team_(team),
        context_(context),
        args_(args),
        phase_(phase),
        epoch_(context.state->epoch + 1),
        standing_(context.state->verdict) {}

  EP_DEVICE uint64_t epoch() const { return epoch_; }
  // After a failure no step may be taken, and the old verdict stands.
  EP_DEVICE bool is_off() const { return is_fatal(standing_); }
  EP_DEVICE Verdict standing_verdict() const { return standing_; }
  EP_DEVICE Scratch scratch() const { return args_.scratch.of_epoch(epoch_); }
  EP_DEVICE Header& header_of(int peer) const { return context_.own_flags().header(epoch_, peer); }

  // Peers do not look until `meet`, so this can come early, while rows move.
  EP_DEVICE void write_headers(Verdict status, const Refusal& refusal) const {
    const uint64_t route = phase_ == Phase::kPlan || args_.plan == nullptr ? 0 : args_.plan->id;
    // An error that this host has yet to raise stops the call on all ranks, so they stay in step.
    const bool owes_error =
        !args_.is_static && context_.state->refused_calls > context_.reported_refusals;
    each_neighbour(team_, context_, [&](int peer) {
      Header& header = context_.flags_of(peer).header(epoch_, context_.rank);
      header.call = {phase_, args_.layout, args_.weighted, args_.is_static, args_.payload, route};
      header.status = owes_error ? Verdict::kRefused : status;
      header.room = args_.room;
      if (context_.can_be_crowded()) header.space = args_.space;
      header.refusal = refusal;
      header.rows = args_.rows.address;
      header.scales = args_.result_scales;
      header.staging = scratch().staging.address;
      header.notes = scratch().notes.address;
    });
  }

  EP_DEVICE Verdict meet() const {
    if (context_.spans_nodes) team_.sync_warp();  // the relay reads what other lanes have written
    each_neighbour(team_, context_, [&](int peer) {
      platform::store_release(context_.flags_of(peer).header(epoch_, context_.rank).epoch, epoch_);
    });
    if (context_.spans_nodes)
      return HeaderRelay(team_, context_, phase_, epoch_).run(context_.count_due(args_.tokens));
    const Verdict verdict = await_peers(team_, context_, phase_, [&](int peer) {
      return platform::load_acquire(header_of(peer).epoch) == epoch_;
    });
    platform::admit_next_kernel();  // no peer needs the room any more
    // The acquire has emptied L1.
    each_lane(team_, context_.ranks, [&](int peer) {
      platform::touch(context_.segments + peer * kMaxSegments);
      for (int at = 0; at < int(offsetof(Header, epoch)); at += 32) {
        platform::touch(reinterpret_cast<char*>(&header_of(peer)) + at);
      }
    });
    return verdict;
  }

  // Every rank reads the same headers, so every rank comes to the same verdict.
  EP_DEVICE Verdict judge() const {
    const bool objects = any_peer(team_, context_, [&](int peer) {
      const bool other_call = makes_other_call(peer);
      return other_call || header_of(peer).status != Verdict::kGo;
    });
    if (objects) [[unlikely]]
      return judge_objections();
    return Verdict::kGo;
  }

  // Starts the new epoch. No other block may still be reading `State`.
  EP_DEVICE void conclude(Verdict verdict) const {
    State& state = *context_.state;
    const bool visible = verdict == Verdict::kGo && any_peer(team_, context_, [&](int peer) {
                           const Header& header = header_of(peer);
                           char* const rows = context_.resolve(peer, header.rows);
                           char* const staging = context_.resolve(peer, header.staging);
                           char* const notes = context_.resolve(peer, header.notes);
                           state.peers[peer].rows =
                               peer == context_.rank ? args_.rows.pointer : rows;
                           state.peers[peer].staging = staging;
                           state.peers[peer].notes = notes;
                           state.peers[peer].scales = header.scales;
                           return rows != nullptr;
                         });
    team_.sync_warp();
    if (team_.lane() != 0) return;
    state.epoch = epoch_;
    state.verdict = verdict;
    state.any_rows_visible = visible;
    state.taken = {};
    state.last_meeting.phase = phase_;
    // Unlike a load and a store, this does not wait for memory.
    if (opens_call(phase_, standing_)) platform::atomic_count(state.last_meeting.call, 1);
  }

  // The last three steps.
  EP_DEVICE void hold() const {
    const Verdict verdict = meet();
    conclude(verdict == Verdict::kGo ? judge() : verdict);
  }

 private:
  EP_DEVICE bool makes_other_call(int peer) const {
    const Call own = header_of(context_.rank).call;
    const Call call = header_of(peer).call;
    // No branches: each would be a jump to cold code.
    return (call.phase != own.phase) | (call.layout != own.layout) |
           (call.weighted != own.weighted) | (call.is_static != own.is_static) |
           (call.payload != own.payload) | (call.route != own.route);
  }

  EP_DEVICE Verdict judge_objections() const {
    Verdict verdict = Verdict::kGo;
    each_lane(team_, context_.ranks,
              [&](int peer) { verdict = larger(verdict, header_of(peer).status); });
    verdict = highest(team_, verdict);

    const auto other_call = [&](int peer) { return makes_other_call(peer); };
    const auto other_phase = [&](int peer) {
      return header_of(peer).call.phase != phase_ && args_.refusal.cause != Cause::kMemory &&
             header_of(peer).refusal.cause != Cause::kMemory;
    };
    // A rank that refuses may not know the call's options.
    if (any_peer(team_, context_, [&](int peer) {
          return verdict == Verdict::kRefused ? other_phase(peer) : other_call(peer);
        })) {
      each_lane(team_, context_.ranks,
                [&](int peer) { context_.mailbox->calls[peer] = header_of(peer).call; });
      return record_failure(team_, context_, Verdict::kMismatch, phase_, other_call);
    }
    if (goes_ahead(verdict) ||
        !any_peer(team_, context_, [&](int peer) { return header_of(peer).call.is_static; })) {
      return verdict;
    }
    const Header& own = header_of(context_.rank);
    if (own.status == Verdict::kRefused && own.refusal.cause <= Cause::kMemory) {
      return Verdict::kDeferred;  // this host raises at once
    }
    const int culprit = find_first(team_, context_.ranks,
                                   [&](int peer) { return header_of(peer).status == verdict; });
    Refusal refusal = header_of(culprit).refusal;
    refusal.rank = culprit;
    return defer(team_, context_, refusal);
  }

  const Team& team_;
  const Context& context_;
  const TransferArgs& args_;
  const Phase phase_;
  const uint64_t epoch_;
  const Verdict standing_;
};

// One warp. The most that `of_space` gives for any rank at the last meeting, and at least 0.
template <class OfSpace>
EP_DEVICE int most_of_any_rank(const Team& team, const Context& context, OfSpace of_space) {
  int most = 0;
  each_lane(team, context.ranks, [&](int peer) {
    most = larger(most, of_space(context.own_flags().header(context.state->epoch, peer).space));
  });
  return warp_max(team, most);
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
  const Verdict of_call = context.state->verdict;
  return args.has_void_route() ? args.plan->verdict : of_call;
}

// Whole grid. True in the first warp, once all others have come here.
EP_DEVICE bool is_last_warp(const Team& team, const Context& context) {
  return team.outlasts_others(context.state->finished_blocks) && team.warp_in_block() == 0;
}

// One warp only, after the rest of the grid. Says that this rank's rows have moved, and
// returns once no peer needs this rank's memory.
EP_DEVICE Verdict end_transfer(const Team& team, const Context& context, Phase phase) {
  prefetch_segments(team, context);
  const uint64_t epoch = context.state->epoch;
  const auto tell_neighbours = [&](uint64_t done) {
    each_neighbour(team, context, [&](int peer) {
      platform::store_release(context.flags_of(peer).done(context.rank), done);
    });
  };
  Verdict verdict = Verdict::kGo;
  if (context.spans_nodes) verdict = Verdict(context.network->abandoned);
  if (verdict == Verdict::kGo) {
    tell_neighbours(epoch);
    verdict = await_peers(team, context, phase, [&](int peer) {
      return !is_near(context, peer) ||
             platform::load_acquire(context.own_flags().done(peer)) >= epoch;
    });
    // The program may now write over `y`, so a peer that has yet to read it must fail too.
    if (verdict != Verdict::kGo) tell_neighbours(0);
  }
  if (team.lane() == 0) context.state->verdict = verdict;
  return verdict;
}

}  // namespace ep
