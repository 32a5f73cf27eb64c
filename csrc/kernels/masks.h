// Which ranks a kernel leaves out. The hosts agree on that, and write it into their own flags;
// docs/maintainers/masks.md has the argument. Without masks, no question here costs a load.
#pragma once

#include "kernels/warp.h"

namespace ep {

// For use within a wait. The questions after it may see an older value.
EP_DEVICE uint64_t await_mask(const Context& context, int peer) {
  return context.masks ? platform::load_acquire(context.own_flags().mask(peer)) : kActive;
}

EP_DEVICE uint64_t mask_of(const Context& context, int peer) {
  return context.masks ? platform::load_relaxed(context.own_flags().mask(peer)) : kActive;
}

// It is masked, or will be. Nothing new goes to it.
EP_DEVICE bool is_avoided(const Context& context, int peer) {
  return mask_of(context, peer) != kActive;
}

// Whether the ranks have agreed that it has no part in that epoch, or by default in some epoch.
EP_DEVICE bool is_masked(uint64_t mask, uint64_t epoch = kSuspected - 1) {
  return mask != kActive && mask <= epoch;
}

// Whether a handshake can end, as far as this peer goes. The header is read first: a host that
// suspects the peer and then looks for its header finds any that a kernel has accepted.
EP_DEVICE bool has_come(const Context& context, uint64_t epoch, int peer) {
  const bool has_header =
      platform::load_acquire(context.own_flags().header(epoch, peer).epoch) == epoch;
  const uint64_t mask = await_mask(context, peer);
  return mask != kSuspected && (has_header || is_masked(mask, epoch));
}

// After the handshake. This rank's own stands in for a masked rank's, and so objects to nothing
// new.
EP_DEVICE Header& header_in(const Context& context, uint64_t epoch, int peer) {
  const int source = is_masked(mask_of(context, peer), epoch) ? context.rank : peer;
  return context.own_flags().header(epoch, source);
}

// A masked rank is never the one to serve an expert, if another holds it. -1 if none does.
EP_DEVICE ExpertLocation locate_active(const Context& context, const DispatchArgs& args,
                                       int first) {
  for (int id = first;;) {
    const ExpertLocation location = context.locations[id];
    if (!is_avoided(context, location.rank)) return location;
    id = args.next_holders != nullptr ? args.next_holders[id] : first;
    if (id == first) return {-1, -1};
  }
}

// One warp. The rows of the ranks that are masked in `epoch` become zeros, and their sums go
// nowhere. True if the call's route may be older than their masks, and so may still name them.
EP_DEVICE bool leave_out_masked(const Team& team, const Context& context, const TransferArgs& args,
                                uint64_t epoch) {
  bool is_named = false;
  each_lane(team, context.ranks, [&](int rank) {
    const uint64_t mask = mask_of(context, rank);
    Peer& peer = context.state->peers[rank];
    peer.is_masked = is_masked(mask, epoch);
    if (!peer.is_masked) return;
    peer.rows = args.overlaps ? context.discarded_sums : nullptr;
    peer.staging = peer.metadata = context.zeros;
    peer.scales = kNoAddress;
    is_named |= mask >= args.plan->id;
  });
  team.sync_warp();
  return any_lane(team, is_named);
}

// One warp, while no other reads the route. Its slots on masked ranks are skipped from now on.
EP_DEVICE void skip_masked_slots(const Team& team, const Context& context,
                                 const TransferArgs& args) {
  each_lane(team, args.tokens * context.top_k, [&](int index) {
    Slot& slot = args.plan->slots()[index];
    if (slot.rank >= 0 && context.state->peers[slot.rank].is_masked) slot = {-1, -1, -1, -1, 0};
  });
}

// The same. All of a masked rank's arrivals become its token 0, for which one row of zeros serves.
EP_DEVICE void merge_masked_arrivals(const Team& team, const Context& context,
                                     const TransferArgs& args) {
  each_lane(team, args.plan->arrivals, [&](int arrival) {
    int32_t* const origin = context.fields(args, arrival) + context.top_k;
    // A faulty source on another node may have left an arrival unfilled.
    if (uint32_t(origin[1]) < uint32_t(context.ranks) && context.state->peers[origin[1]].is_masked)
      origin[0] = 0;
  });
}

}  // namespace ep
