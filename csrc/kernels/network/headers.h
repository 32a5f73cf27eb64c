// The part of a handshake that lies between nodes. A rank sends its header and counts to its
// gateways alone, and copies those of its sources to its whole node. All ranks then hold all
// headers, as if they were one node.
#pragma once

#include "kernels/network/links.h"
#include "kernels/waiting.h"

namespace ep {

// One warp.
class HeaderRelay {
 public:
  EP_DEVICE HeaderRelay(const Team& team, const Context& context, Phase phase, uint64_t epoch)
      : team_(team),
        context_(context),
        network_(*context.network),
        links_(team, context),
        phase_(phase),
        epoch_(epoch) {}

  // Once this rank's header is in its own flags. Ends when all the others are there too.
  EP_DEVICE Status run(int tokens) const {
    const uint64_t round = network_.sent;
    const Status status = await_peers(team_, context_, phase_, [&](int peer) {
      const int link = links_.link_to_gateway(peer);
      return link < 0 || links_.is_free_for(link, round);
    });
    if (status != Status::kOk) return status;
    send(round, tokens);

    const auto missing = [&](int peer) { return !has_arrived(peer); };
    const auto late = [&](int peer) {
      return missing(peer) && (is_near(context_, peer) || has_arrived(network_.gateway_of[peer]));
    };
    const auto needed = [&](int peer) { return missing(peer) || has_left_before_relaying(peer); };
    Wait wait(team_, context_, phase_);
    for (uint32_t polls = 0; any_peer(team_, context_, missing); ++polls) {
      Status trouble = relay_landed();
      if (trouble == Status::kOk) trouble = wait.pause(polls, needed, late);
      if (trouble != Status::kOk) return trouble;
    }
    team_.sync_warp();
    return Status::kOk;
  }

  // After a handshake that lets no rows move. Inline packets then go back unread.
  EP_DEVICE void drop_inline() const {
    team_.sync_warp();
    each(links_.outward() + team_.lane(), links_.all(), kLanes, [&](int link) {
      if (links_.is_inline(link, network_.served[link]))
        links_.post(link, network_.served[link]++, 0, 0);
    });
    if (team_.lane() == 0 && links_.is_inline(network_.sent)) ++network_.sent;
    links_.wake_proxy();
  }

 private:
  static constexpr int kHeaderWords = sizeof(HandshakePacket::header) / sizeof(uint32_t);

  EP_DEVICE Header& header(int owner, int source) const {
    return context_.flags_of(owner).header(epoch_, source);
  }
  EP_DEVICE static uint32_t* words_of(Header& header) {
    return reinterpret_cast<uint32_t*>(&header);
  }
  EP_DEVICE bool has_arrived(int peer) const { return has_come(context_, epoch_, peer); }
  // Its source may have all that it needs, and so never report it.
  EP_DEVICE bool has_left_before_relaying(int peer) const {
    if (!is_near(context_, peer) || platform::load_acquire(context_.mailbox->gone[peer]) == 0)
      return false;
    bool owes = false;
    each(0, context_.ranks, 1,
         [&](int source) { owes |= network_.gateway_of[source] == peer && !has_arrived(source); });
    return owes;
  }
  // The host brings a suspected rank's last headers.
  EP_DEVICE bool awaits_header(int peer) const {
    const uint64_t epoch = platform::load_acquire(context_.own_flags().header(epoch_, peer).epoch);
    const uint64_t mask = await_mask(context_, peer);
    return epoch != epoch_ && (mask == kActive || mask == kGone);
  }

  EP_DEVICE InlinePacket& own_packet(int outward_link, uint64_t round) const {
    return network_.send_states[network_.staging_buffer_of(round)].inline_packets[outward_link];
  }

  EP_DEVICE void send(uint64_t round, int tokens) const {
    const Flags own = context_.own_flags();
    const bool is_inline = links_.is_inline(round);
    const int rounds = is_inline ? 0 : ceil_div(tokens, context_.round_tokens);
    const int columns = phase_ == Phase::kPlan ? context_.columns() : 0;
    each(0, links_.outward(), 1, [&](int link) {
      auto* const handshake_packet = reinterpret_cast<HandshakePacket*>(links_.buffer(link, round));
      each_lane(team_, kHeaderWords, [&](int word) {
        handshake_packet->header[word] = words_of(own.header(epoch_, context_.rank))[word];
      });
      each_lane(team_, columns, [&](int column) {
        reinterpret_cast<int32_t*>(handshake_packet + 1)[column] =
            own.counts(epoch_, context_.rank)[column];
      });
      if (team_.lane() != 0) return;
      handshake_packet->tokens = tokens;
      handshake_packet->rounds = rounds;
      handshake_packet->cargo = is_inline ? own_packet(link, round).cargo : Cargo::kNone;
    });
    team_.sync_warp();
    each_lane(team_, links_.outward(), [&](int link) {
      links_.post(link, round, 0,
                  is_inline ? own_packet(link, round).end : HandshakePacket::bytes(columns));
    });
    links_.wake_proxy();
    if (team_.lane() != 0) return;
    // An inline round still has its tasks: the rows for this node, or the answers.
    network_.sent = network_.answered = network_.first_round = round + !is_inline;
    network_.end_round = round + 1 + rounds;
  }

  EP_DEVICE Status relay_landed() const {
    EP_NO_UNROLL
    for (int first = links_.outward(); first < links_.all(); first += kLanes) {
      const int own = first + team_.lane();
      // Once a source's header is here, what lands next belongs to the call's transfer.
      LaneMask landed = team_.ballot(own < links_.all() && awaits_header(network_.peer[own]) &&
                                     links_.has_landed(own, network_.served[own]));
      team_.sync_warp();
      for (; landed != 0; landed &= landed - 1) {
        const int link = first + platform::highest_lane(landed & -landed);
        if (relay(link)) continue;
        return record_failure(team_, context_, Status::kCorrupt, phase_,
                              [&](int peer) { return peer == network_.peer[link]; });
      }
    }
    return Status::kOk;
  }

  // False if the handshake packet cannot be right. No rank then sees any of it.
  EP_DEVICE bool relay(int link) const {
    const int source = network_.peer[link];
    const uint64_t round = network_.served[link];
    const auto* const handshake_packet =
        reinterpret_cast<const HandshakePacket*>(links_.buffer(link, round));
    Header& copy = header(context_.rank, source);
    const int tokens = team_.shuffle(handshake_packet->tokens, 0);
    const int rounds = team_.shuffle(handshake_packet->rounds, 0);
    const auto cargo = Cargo(team_.shuffle(int(handshake_packet->cargo), 0));
    each_lane(team_, kHeaderWords,
              [&](int word) { words_of(copy)[word] = handshake_packet->header[word]; });
    team_.sync_warp();
    if (!is_sound(copy) || copy.space.tokens > context_.token_limit || tokens < 0 ||
        tokens > context_.token_limit || rounds < 0 || rounds > tokens) {
      return false;
    }
    if (cargo != Cargo::kNone && (rounds != 0 || !may_carry(copy.call, cargo))) return false;
    if (copy.call.phase == Phase::kPlan && !copy_counts(handshake_packet + 1, source, tokens))
      return false;

    team_.sync_warp();
    if (team_.lane() == 0) {
      copy.rows = copy.staging = copy.metadata = copy.scales = kNoAddress;
      network_.served_end[link] = round + 1 + rounds;
      if (cargo != Cargo::kNone) {  // the staging buffer stays here until it has been read
        network_.served_inline[link] = round + 1;
        if (cargo == Cargo::kTokensAndSums) accept_sums(link, round);
      } else {
        network_.served[link] = round + 1;
        links_.post(link, round, 0, 0);
      }
    }
    links_.wake_proxy();
    each_neighbour(team_, context_, [&](int peer) {
      Header& theirs = header(peer, source);
      each(0, peer != context_.rank ? kHeaderWords : 0, 1,
           [&](int word) { words_of(theirs)[word] = words_of(copy)[word]; });
      platform::store_release(theirs.epoch, epoch_);
    });
    team_.sync_warp();
    return true;
  }

  // One thread. The source does the same, so both use the sums or both serve the requests.
  EP_DEVICE void accept_sums(int link, uint64_t round) const {
    const int outward_link = links_.link_to_gateway(network_.peer[link]);
    if (outward_link < 0 || !links_.is_inline(network_.first_round)) return;
    InlinePacket& own = own_packet(outward_link, network_.first_round);
    if (own.cargo != Cargo::kTokensAndSums) return;
    own.sums_link = link;
    network_.served_end[link] = round;
  }

  EP_DEVICE bool may_carry(const Call& call, Cargo cargo) const {
    if (!call.is_static || context_.masks || context_.in_chunk) return false;
    if (call.phase == Phase::kPlan) return cargo == Cargo::kTokens;
    return call.phase == Phase::kCombineStart &&
           (cargo == Cargo::kTokens || cargo == Cargo::kTokensAndSums);
  }

  EP_DEVICE static bool is_sound(const Header& header) {
    const auto within = [](auto value, auto last) { return uint32_t(value) <= uint32_t(last); };
    const auto* const flags = reinterpret_cast<const uint8_t*>(&header.call.weighted);
    const Capacity& capacity = header.capacity;
    const Space& space = header.space;
    // A plan would go ahead after that status, with rows that it has not laid out.
    if (header.call.phase == Phase::kPlan && header.status == Status::kOverflow) return false;
    return within(header.call.phase, Phase::kCombineEnd) &&
           within(header.call.layout, Layout::kIndexed) && (flags[0] | flags[1]) <= 1 &&
           within(header.status, Status::kRefused) &&
           within(header.refusal.cause, Cause::kArrivals) && capacity.align >= 1 &&
           capacity.align <= kMaxAlign &&
           (capacity.expert_rows | capacity.rows | capacity.arrivals) >= 0 &&
           (space.arrivals | space.rows | space.chunk | space.tokens) >= 0;
  }

  // Counts that are within these bounds cannot make a sum overflow.
  EP_DEVICE bool copy_counts(const void* counts, int source, int tokens) const {
    const int most_slots = tokens * context_.top_k;
    int64_t slots = 0;
    bool sound = true;
    read_from_buffer<int32_t, 16>(
        counts, context_.columns(), team_.lane(), kLanes, [&](int column, int32_t count) {
          const bool of_expert = column < context_.experts;
          sound &= count >= 0 && (of_expert || count <= tokens);
          slots += of_expert ? count : 0;
          each(0, network_.neighbours, 1, [&](int index) {
            context_.flags_of(network_.neighbour[index]).counts(epoch_, source)[column] = count;
          });
        });
    if (any_lane(team_, !sound || slots > most_slots)) return false;
    const int64_t total =
        (int64_t{warp_sum(team_, int(slots >> 16))} << 16) + warp_sum(team_, int(slots & 0xffff));
    return total <= most_slots;
  }

  const Team& team_;
  const Context& context_;
  Network& network_;
  const Links links_;
  const Phase phase_;
  const uint64_t epoch_;
};

}  // namespace ep
