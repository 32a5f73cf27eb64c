// Combine's second kernel across nodes. A source sends each gateway the metadata of a run of
// tokens, so a route holds nothing for other ranks' tokens. The gateway adds its node's rows of
// each, and answers with the sum; in an exact exchange, with the rows. The source adds those to its
// own node's.
#pragma once

#include "kernels/combine.h"
#include "kernels/network/packets.h"

namespace ep {

// A job is a token.
template <class T, bool kExact, class Packet = SourcePacket>
struct NodeSum : Sum<T, 4, kExact> {
  const Packet& packet;

  struct Found {
    Term head;
    Token token;
  };

  EP_DEVICE Found find(int record) const {
    return {{packet.row(packet.token_meta(record).end().first_row)}, packet.token(record)};
  }

  EP_DEVICE Term term(const Found& found, int k) const {
    return this->near_term(found.token, k, Packet::kIsAskedFor);
  }

  EP_DEVICE bool settle(const Found&, Job&) const { return true; }

  EP_DEVICE void move(Job& job, Range range) const {
    if constexpr (kExact) {
      each(0, int{job.summary.terms}, 1, [&](int i) {
        char* const to = this->context.row(job.rows[0], i);
        platform::copy_row<0>(this->team, job.rows[1 + i], &to, 1, range);
      });
    } else if constexpr (kIsPacked<T>) {
      platform::sum_packed_rows<typename T::Element, true, true>(
          this->team, job.rows[0], nullptr, job.rows + 1, job.weights + 1, job.summary.terms,
          {this->context.hidden}, range);
    } else {
      platform::sum_rows<T, 4, true>(this->team, job.rows[0], job.rows + 1, job.weights + 1,
                                     job.summary.weighted, job.summary.terms, range);
    }
  }
};

// Another node counts as one rank, at the token's last slot there.
template <class T, bool kExact>
struct SourceSum : Sum<T, 8, kExact> {
  const OwnPackets& packets;

  EP_DEVICE Term term(const typename Sum<T, 8, kExact>::Found& found, int k) const {
    const Token token = Token::routed(this->context, this->args, found.token);
    if (token.slots[k].rank < 0) return {};
    if (is_near(this->context, token.slots[k].rank)) return this->near_term(token, k);
    const PacketSlot packet_slot = packets.packet_slot(found.token, k);
    if ((!kExact && !packet_slot.is_last) || !packets.is_answered(packet_slot)) return {};
    const auto* const weights = reinterpret_cast<const float*>(packets.extra(packet_slot));
    return {packets.row(packet_slot),
            !kExact               ? 1.0f
            : this->args.weighted ? weights[k]
                                  : source_weight(this->context, this->args, found.token, k)};
  }
};

template <class T, bool kExact>
struct CombineTasks {
  static constexpr bool kHasAnswers = true;

  const Team& team;
  const Context& context;
  const CombineArgs& args;
  const Rounds& rounds;
  const PacketLayout form = PacketLayout::of(context, args);

  EP_DEVICE void send(const Run& run) const {
    const OwnPackets packets(team, context, form, run);
    packets.write_token_metas(args.plan->slots(), nullptr);
    packets.post(packets.request_bytes());
  }

  EP_DEVICE bool serve(int link, uint64_t round) const {
    const SourcePacket packet(team, context, args, form, link, round);
    if (!packet.open()) return false;
    const PacketSize load = packet.load();
    each_in_block(team, form.extra_bytes != 0 ? load.records * context.top_k : 0, [&](int index) {
      const int k = index % context.top_k;
      const Token token = packet.token(index / context.top_k);
      reinterpret_cast<float*>(packet.extra(0))[index] =
          token.slots[k].rank >= 0 ? staged_value(context, token, k) : 0.0f;
    });
    if (args.sums_rows) {
      rounds.run_alone(0, load.records, NodeSum<T, kExact>{{team, context, args}, packet});
      if (team.thread_in_block() == 0) {
        platform::atomic_count(context.state->traffic.combined_between_nodes, load.rows);
      }
    }
    packet.send_back(form.extra_at(load, 0), form.bytes(load));
    return true;
  }

  EP_DEVICE void finish(const Run& run) const {
    const OwnPackets packets(team, context, form, run);
    packets.drop_unanswered();
    each_in_block(team, args.returns_values ? run.tokens * context.top_k : 0, [&](int index) {
      const Token token = Token::routed(context, args, run.first + index / context.top_k);
      const int k = index % context.top_k;
      args.values[token.number * context.top_k + k] = value_of(packets, token, k);
    });
    if (!args.sums_rows) return;
    rounds.run_alone(run.first, run.tokens, SourceSum<T, kExact>{{team, context, args}, packets});
  }

  // Whole grid, if all sums have come with the headers.
  EP_DEVICE void finish_inline() const {
    const int share = ceil_div(args.tokens, team.blocks());
    const int first = smaller(team.block() * share, args.tokens);
    const Run run{context.network->first_round, 0, args.tokens, true};
    const OwnPackets packets(team, context, form, run);
    rounds.run_alone(first, smaller(share, args.tokens - first),
                     SourceSum<T, kExact>{{team, context, args}, packets});
  }

  // Of the sums that went with this rank's header, where their source is known to use them.
  EP_DEVICE void count_inline_sums() const {
    Traffic& traffic = context.state->traffic;
    const Links links(team, context);
    each(0, links.outward(), 1, [&](int link) {
      Workspace& kept = context.network->kept[link];
      const int records = links.cargo(link) == Cargo::kTokensAndSums ? kept.load.records : 0;
      each_in_block(team, records * context.top_k, [&](int index) {
        const int record = context.by_top_k.divide(index), k = index - record * context.top_k;
        const Slot slot = form.token_meta(kept.token_metas, record).slots[k];
        if (k == 0) platform::atomic_count(traffic.combined_between_nodes, 1);
        if (slot.arrival >= 0 && slot.rank != context.rank)
          platform::atomic_count(traffic.combined, 1);
      });
    });
  }

  EP_DEVICE float value_of(const OwnPackets& packets, const Token& token, int k) const {
    if (token.slots[k].rank < 0) return 0.0f;
    if (is_near(context, token.slots[k].rank)) return staged_value(context, token, k);
    const PacketSlot packet_slot = packets.packet_slot(token.number, k);
    if (!packets.is_answered(packet_slot)) return 0.0f;
    return reinterpret_cast<const float*>(packets.extra(packet_slot))[k];
  }
};

template <int kNodes, class T, bool kExact = false>
struct NetworkCombineKernel {
  using Params = Launch<CombineArgs>;
  static constexpr bool kSyncsGrid = false;

  EP_DEVICE static void run(const Team& team, const Params& launch) {
    const Context context = launch.context.across<kNodes>();
    const CombineArgs& args = launch.args;
    prefetch_state(team, context);
    prefetch_network(team, context);
    const int64_t slots = args.tokens * context.top_k;
    prefetch(team, args.plan, args.plan != nullptr ? sizeof(Plan) + slots * sizeof(Slot) : 0);
    const Rounds rounds(team, context);
    const Status status = status_of(context, args);
    if (is_reporter(team, args)) report_status(team, context, status);
    if (status != Status::kOk) {
      if (args.is_static && !goes_ahead(status))
        fill_with_nan(team, context, args, team.warp(), team.warps());
      return;
    }
    const CombineTasks<T, kExact> tasks{team, context, args, rounds};
    if constexpr (!kExact) {
      if (context.network->has_all_sums) tasks.finish_inline();
      if (team.block() == team.blocks() - 1) tasks.count_inline_sums();
    }
    Tasks(team, context, Phase::kCombineEnd).run(args.tokens, tasks);
    if (!team.outlasts_others(context.state->finished_blocks)) return;
    if (!kExact && team.warp_in_block() == team.block_warps() - 1) {
      Links(team, context).return_inline([](Cargo cargo) {
        return cargo == Cargo::kTokensAndSums;
      });
    }
    if (team.warp_in_block() == 0) end_combine(team, context, args);
  }
};

}  // namespace ep
