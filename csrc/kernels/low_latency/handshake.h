// The usual course of a static call's handshake, with a lane for each peer. If anything is unusual,
// the caller goes through the general steps, which repeat these without harm.
#pragma once

#include "kernels/handshake.h"

namespace ep::low_latency {

// The steps come in this order.
class UsualHandshake : public Handshake {
 public:
  using Handshake::Handshake;

  // Whole grid, while rows move. The last warps have the least to do.
  EP_DEVICE void prepare() const {
    if (team_.warp() == team_.warps() - 1) {
      platform::touch(context_.segments + peer() * kMaxSegments);
      write_headers(Status::kOk, {});
    } else if (team_.warp() == team_.warps() - 2) {
      note_peers();
    }
  }

  // The other steps are for the one warp that leads. This one too can come while rows move.
  EP_DEVICE void find_flags() {
    flag_ = &context_.flags_of(peer()).header(epoch_, context_.rank).epoch;
  }

  // False if a peer is avoided, or takes long.
  EP_DEVICE bool meet_at_once() const {
    constexpr uint32_t kPollsWorthCounting = 8;
    // This comes after the grid's acquire, so it sees any mask for which a block has skipped a
    // peer.
    const uint64_t mask = mask_of(context_, peer());
    platform::store_release_if(has_peer() && mask == kActive, *flag_, epoch_);
    if (any_lane(team_, mask != kActive)) return false;
    const uint64_t start = platform::ticks();
    uint64_t last_missed = start;
    uint32_t polls = 0;
    bool is_missing;
    do {
      is_missing = platform::load_acquire(header().epoch) != epoch_;
      if (is_missing) last_missed = platform::ticks();
    } while (any_lane(team_, is_missing) && !team_.pause(polls++));
    if (polls >= kPollsWorthCounting && has_peer() && context_.waited != nullptr) {
      platform::atomic_count(context_.waited[peer()],
                             (last_missed - start) * context_.tick_nanoseconds);
    }
    return !any_lane(team_, is_missing);
  }

  // False if a peer objects, or has been suspected since.
  EP_DEVICE bool all_agree() {
    const Header& own = context_.own_flags().header(epoch_, context_.rank);
    const bool differs = header().call.differs_from(own.call);
    const bool is_suspected = is_avoided(context_, peer());
    const bool objects = differs | (header().status != Status::kOk) | is_suspected;
    char* const rows = context_.resolve(peer(), header().rows);
    if (has_peer()) context_.state->peers[peer()].rows = rows_of(peer(), rows);
    any_rows_visible_ = any_lane(team_, rows != nullptr);
    return !any_lane(team_, objects);
  }

  EP_DEVICE void conclude_as_usual() const {
    if (team_.lane() == 0) start_epoch(Status::kOk, any_rows_visible_, false);
  }

 private:
  // All ranks' static scratch has the same addresses, so this need not wait for their headers.
  EP_DEVICE void note_peers() const {
    const Scratch scratch = args_.scratch.of_epoch(epoch_);
    char* const staging = context_.resolve_visible(peer(), scratch.staging.address);
    char* const metadata = context_.resolve_visible(peer(), scratch.metadata.address);
    if (team_.lane() == 0) note_landing();
    if (!has_peer()) return;
    Peer& noted = context_.state->peers[peer()];
    noted.staging = staging;
    noted.metadata = metadata;
    noted.scales = kNoAddress;
    noted.is_masked = false;
  }

  EP_DEVICE bool has_peer() const { return team_.lane() < context_.ranks; }
  // The spare lanes read what the last peer's does, which saves them branches.
  EP_DEVICE int peer() const { return smaller(team_.lane(), context_.ranks - 1); }
  EP_DEVICE Header& header() const { return context_.own_flags().header(epoch_, peer()); }

  uint64_t* flag_ = nullptr;
  bool any_rows_visible_ = false;
};

}  // namespace ep::low_latency
