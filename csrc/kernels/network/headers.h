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
  // `announce` lets the neighbours read it, which they must be able to before this rank waits.
  template <class Announce>
  EP_DEVICE Status run(int tokens, Announce announce) {
    team_.sync_warp();
    const uint64_t round = network_.sent;
    const bool is_inline = links_.is_inline(epoch_);
    each_lane(team_, context_.in_chunk ? 0 : links_.all(),
              [&](int link) { links_.state(link).cargo = Cargo::kNone; });
    if (!is_inline) {
      announce();
      const Status status = await_peers(team_, context_, phase_, [&](int peer) {
        const int link = links_.link_to_gateway(peer);
        return link < 0 || links_.is_free_for(link, round);
      });
      if (status != Status::kOk) return status;
    }
    const Cargo cargo = is_inline ? network_.cargo : Cargo::kNone;
    const int rounds = is_inline ? 0 : ceil_div(tokens, context_.round_tokens);
    send(round, tokens, rounds, cargo);
    if (is_inline) announce();
    if (!context_.in_chunk && !context_.masks) links_.look_ahead_to(round + 1 + rounds);

    const auto missing = [&](int peer) { return !has_arrived(peer); };
    const auto late = [&](int peer) {
      return missing(peer) && (is_near(context_, peer) || has_arrived(network_.gateway_of[peer]));
    };
    const auto needed = [&](int peer) { return missing(peer) || has_left_before_relaying(peer); };
    Wait wait(team_, context_, phase_);
    int unrelayed = links_.all() - links_.outward();
    for (uint32_t polls = 0;; ++polls) {
      Status trouble = unrelayed > 0 ? relay_landed(round, cargo, unrelayed) : Status::kOk;
      if (trouble != Status::kOk) return trouble;
      // Only with masks can a source's header come in another way.
      if ((unrelayed == 0 || context_.masks) && !any_peer(team_, context_, missing)) break;
      trouble = wait.pause(polls, needed, late);
      if (trouble != Status::kOk) return trouble;
    }
    begin_rounds(round, rounds, is_inline);
    team_.sync_warp();
    return Status::kOk;
  }

 private:
  static constexpr int kHeaderWords = sizeof(HandshakePacket::header) / sizeof(uint32_t);
  // The rest name memory, which means nothing on another node.
  static constexpr int kSharedWords = offsetof(Header, rows) / sizeof(uint32_t);
  // What a handshake packet says of the rest of its call.
  struct Contents {
    int rounds;
    Cargo cargo;
    PacketSize load;
  };
  using HeaderLoads = BufferLoads<uint32_t, ceil_div(kHeaderWords, kLanes)>;
  using CountLoads = BufferLoads<FourWords, 3>;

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
    uint64_t& flag = context_.own_flags().header(epoch_, peer).epoch;
    if (!context_.masks) return platform::load_relaxed(flag) != epoch_;
    const uint64_t epoch = platform::load_acquire(flag);
    const uint64_t mask = await_mask(context_, peer);
    return epoch != epoch_ && (mask == kActive || mask == kGone);
  }

  EP_DEVICE int columns() const { return phase_ == Phase::kPlan ? context_.columns() : 0; }
  EP_DEVICE CountLoads load_counts(const void* counts) const {
    return {counts, ceil_div(columns(), 4), team_.lane(), kLanes};
  }
  EP_DEVICE HeaderLoads load_header(const void* header) const {
    return {header, kHeaderWords, team_.lane(), kLanes};
  }

  EP_DEVICE void prefetch_tables() const {
    prefetch_network(context_, team_.lane(), kLanes);
    each_lane(team_, context_.ranks,
              [&](int peer) { platform::touch(context_.segments + peer * kMaxSegments); });
  }

  EP_DEVICE void send(uint64_t round, int tokens, int rounds, Cargo cargo) const {
    const Flags own = context_.own_flags();
    each(0, links_.outward(), 1, [&](int link) {
      HeaderLoads header = load_header(&own.header(epoch_, context_.rank));
      CountLoads counts = load_counts(own.counts(epoch_, context_.rank));
      auto* const packet = reinterpret_cast<HandshakePacket*>(links_.buffer(link, round));
      header.each([&](int index, uint32_t word) { packet->header[index] = word; });
      counts.each([&](int index, FourWords four) {
        reinterpret_cast<FourWords*>(packet + 1)[index] = four;
      });
      if (team_.lane() != 0) return;
      packet->tokens = tokens;
      packet->rounds = rounds;
      packet->cargo = cargo;
    });
    team_.sync_warp();
    each_lane(team_, links_.outward(), [&](int link) {
      links_.post(link, round, 0,
                  cargo != Cargo::kNone ? links_.state(link).inline_end
                                        : HandshakePacket::bytes(columns()));
    });
    links_.wake_proxy();
  }

  // An inline combine's round still has a task, unless all its sums have come.
  EP_DEVICE void begin_rounds(uint64_t round, int rounds, bool is_inline) const {
    if (team_.lane() != 0) return;
    const bool has_all_sums = sums_ == links_.outward();
    const bool awaits_answers = is_inline && phase_ == Phase::kCombineStart && !has_all_sums;
    network_.sent = round + 1;
    network_.answered = round + !awaits_answers;
    network_.first_round = round + !is_inline;
    network_.end_round = round + 1 + rounds;
    network_.has_tasks = has_sources_to_serve_ || rounds > 0 || awaits_answers;
    network_.has_all_sums = has_all_sums;
  }

  // A lane has a link. Those that have landed together share the fences.
  EP_DEVICE Status relay_landed(uint64_t own_round, Cargo own_cargo, int& unrelayed) {
    EP_NO_UNROLL
    for (int first = links_.outward(); first < links_.all(); first += kLanes) {
      const int link = first + team_.lane();
      // Once a source's header is here, what lands next belongs to the call's transfer.
      const bool has_landed = link < links_.all() && awaits_header(network_.peer[link]) &&
                              links_.has_landed(link, links_.state(link).served);
      const LaneMask landed = team_.ballot(has_landed);
      if (landed == 0) continue;
      team_.sync_warp();
      prefetch_tables();
      Contents own{};
      int culprit = -1;
      each_set_lane(landed, [&](int lane) {
        Contents contents;
        if (!copy_header(first + lane, contents)) culprit = network_.peer[first + lane];
        if (lane == team_.lane()) own = contents;
      });
      if (culprit >= 0) {
        return record_failure(team_, context_, Status::kCorrupt, phase_,
                              [&](int peer) { return peer == culprit; });
      }
      team_.sync_warp();
      const int neighbours = network_.neighbours;
      each_lane(team_, (platform::highest_lane(landed) + 1) * neighbours, [&](int pair) {
        if ((landed >> pair / neighbours & 1) == 0) return;
        const int source = network_.peer[first + pair / neighbours];
        platform::store_release(header(network_.neighbour[pair % neighbours], source).epoch,
                                epoch_);
      });
      const Cargo cargo = has_landed ? accept(link, own, own_round, own_cargo) : Cargo::kNone;
      sums_ += platform::count_lanes(team_.ballot(cargo == Cargo::kTokensAndSums));
      has_sources_to_serve_ |= any_lane(team_, own.rounds > 0 || is_request(cargo));
      unrelayed -= platform::count_lanes(landed);
      links_.wake_proxy();
    }
    return Status::kOk;
  }

  // To this node's ranks, which do not look yet. False if the handshake packet cannot be right.
  EP_DEVICE bool copy_header(int link, Contents& contents) const {
    const int source = network_.peer[link];
    // All of it in one trip across the bus.
    const char* const buffer = links_.buffer(link, links_.state(link).served);
    const auto* const packet = reinterpret_cast<const HandshakePacket*>(buffer);
    HeaderLoads words = load_header(packet->header);
    CountLoads counts = load_counts(packet + 1);
    int tokens = packet->tokens, rounds = packet->rounds;
    Cargo cargo = packet->cargo;
    const int inline_at = HandshakePacket::inline_at(columns());
    const PacketSize load =
        phase_ == Phase::kPlan && inline_at < network_.staging_buffers.shape.bytes
            ? *reinterpret_cast<const PacketSize*>(buffer + inline_at)
            : PacketSize{};

    words.each([&](int index, uint32_t word) {
      each_neighbours_flags([&](const Flags& flags) {
        words_of(flags.header(epoch_, source))[index] =
            index < kSharedWords ? word : uint32_t(kNoAddress);
      });
    });
    tokens = team_.shuffle(tokens, 0);
    rounds = team_.shuffle(rounds, 0);
    cargo = Cargo(team_.shuffle(int(cargo), 0));
    team_.sync_warp();
    contents = {rounds, context_.in_chunk ? Cargo::kNone : cargo, load};
    const Header& copy = header(context_.rank, source);
    if (!is_sound(copy) | (copy.space.tokens > context_.token_limit) | (tokens < 0) |
        (tokens > context_.token_limit) | (rounds < 0) | (rounds > tokens)) {
      return false;
    }
    if (cargo != Cargo::kNone && (rounds != 0 || !may_carry(copy.call, cargo))) return false;
    // Any other call's counts are not used.
    const bool has_counts = copy.call.phase == Phase::kPlan && copy.call.layer == context_.layer;
    return !has_counts || copy_counts(counts, source, tokens);
  }

  EP_DEVICE bool is_request(Cargo cargo) const {
    return cargo == Cargo::kTokens && phase_ != Phase::kPlan;
  }

  // One thread. Gives the cargo that counts: the source does the same, so both use the sums or both
  // serve the requests.
  EP_DEVICE Cargo accept(int link, Contents contents, uint64_t own_round, Cargo own_cargo) const {
    LinkState& state = links_.state(link);
    const uint64_t round = state.served;
    const int way_back = links_.link_to_gateway(network_.peer[link]);
    Cargo cargo = contents.cargo;
    if (cargo == Cargo::kTokensAndSums && (own_cargo != cargo || way_back < 0))
      cargo = Cargo::kTokens;
    // With a cargo, the staging buffer stays here until that has been read.
    if (cargo == Cargo::kNone) links_.post(link, round, 0, 0);
    state.served = round + !is_request(cargo);
    state.served_end = round + 1 + contents.rounds;
    state.cargo = cargo;
    if (phase_ == Phase::kPlan) state.inline_load = contents.load;
    if (cargo == Cargo::kTokensAndSums) {
      links_.state(way_back).cargo = cargo;
      network_.send_states[network_.staging_buffer_of(own_round)].first_rows[way_back] =
          links_.buffer(link, round) + network_.sums_at;
    }
    return cargo;
  }

  // One thread. With masks, each rank is a node of its own.
  template <class Step>
  EP_DEVICE void each_neighbours_flags(Step step) const {
    each(0, network_.neighbours, 1,
         [&](int index) { step(context_.flags_of(network_.neighbour[index])); });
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
  EP_DEVICE bool copy_counts(CountLoads& counts, int source, int tokens) const {
    const int most_slots = tokens * context_.top_k;
    int64_t slots = 0;
    bool sound = true;
    counts.each([&](int index, FourWords four) {
      EP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int column = 4 * index + i, count = column < columns() ? four.words[i] : 0;
        const bool of_expert = column < context_.experts;
        sound &= (count >= 0) & (of_expert | (count <= tokens));
        slots += of_expert ? count : 0;
      }
      each_neighbours_flags([&](const Flags& flags) {
        reinterpret_cast<FourWords*>(flags.counts(epoch_, source))[index] = four;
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
  int sums_ = 0;  // the gateways that have sent theirs
  bool has_sources_to_serve_ = false;
};

}  // namespace ep
