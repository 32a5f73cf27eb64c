// Shares a transfer's rounds out among blocks. A block takes whatever can be done at once, so none
// waits while it holds something that a peer needs, and one block alone can do it all. Which block
// takes a task has no effect on any result.
#pragma once

#include "kernels/network/links.h"
#include "kernels/waiting.h"

namespace ep {

// The tokens of one of this rank's rounds.
struct Run {
  uint64_t round;
  int first;
  int tokens;
  bool is_inline;  // its packets go with the header, before any task
};

// One warp. Ends the transfer, since that source's packet names something that does not exist.
EP_DEVICE void reject_packet(const Team& team, const Context& context, Phase phase, int link) {
  Network& network = *context.network;
  const Status status = record_failure(team, context, Status::kCorrupt, phase,
                                       [&](int peer) { return peer == network.peer[link]; });
  if (team.lane() == 0) platform::store_release(network.abandoned, uint64_t(status));
}

// Whole block. The `Work` has:
//   send(Run)                 fills this rank's packets, and posts them
//   bool serve(link, round)   takes a source's packet, and posts it back; false if it is unsound
//   finish(Run)               uses the answers, if kHasAnswers
class Tasks {
 public:
  EP_DEVICE Tasks(const Team& team, const Context& context, Phase phase)
      : team_(team),
        context_(context),
        network_(*context.network),
        links_(team, context),
        phase_(phase) {}

  template <class Work>
  EP_DEVICE void run(int tokens, const Work& work) const {
    if (team_.block() >= kMostRelayBlocks || !network_.has_tasks) return;
    Workspace& workspace = network_.workspaces[team_.block()];
    for (;;) {
      if (team_.warp_in_block() == 0) await_task(workspace, Work::kHasAnswers);
      team_.sync_block();
      const Task task = workspace.task;
      const int link = workspace.link;
      const uint64_t round = workspace.round;
      if (task == Task::kNone) return;
      if (task == Task::kServe) {
        if (!work.serve(link, round) && team_.warp_in_block() == 0)
          reject_packet(team_, context_, phase_, link);
      } else {
        const int first = int(round - network_.first_round) * context_.round_tokens;
        const Run run{round, context_.first_token + first,
                      smaller(tokens - first, context_.round_tokens),
                      Work::kHasAnswers && links_.is_inline(context_.state->epoch)};
        if (task == Task::kSend) {
          work.send(run);
        } else if constexpr (Work::kHasAnswers) {
          work.finish(run);
        }
      }
      team_.sync_block();
      if (task == Task::kFinish && team_.thread_in_block() == 0) {
        platform::store_release(send_state_of(round).finished, round + 1);
      }
    }
  }

 private:
  EP_DEVICE SendState& send_state_of(uint64_t round) const {
    return network_.send_states[network_.staging_buffer_of(round)];
  }

  // The rest is for one warp. Lanes may read a counter at different times, and must agree.
  EP_DEVICE uint64_t read_together(uint64_t& counter) const {
    return shuffle_wide(team_, platform::load_acquire(counter), 0);
  }

  // Only the first block looks for trouble. It stays for as long as any task is left.
  EP_DEVICE void await_task(Workspace& workspace, bool has_answers) const {
    Wait wait(team_, context_, phase_);
    uint64_t claims = 0;
    for (uint32_t polls = 0; read_together(network_.abandoned) == 0; ++polls) {
      const uint64_t answered = has_answers ? read_together(network_.answered) : network_.end_round;
      const uint64_t sent = read_together(network_.sent);
      const auto has_answer = [&](int link) {
        return links_.cargo(link) == Cargo::kTokensAndSums || links_.has_landed(link, answered) ||
               links_.leads_to_masked(link);
      };
      const auto is_free = [&](int link) { return links_.is_free_for(link, sent); };
      const bool has_turn = take_turn();
      bool has_sources = false;
      const bool has_task =
          (has_turn && answered < sent && links_.on_all_outward(has_answer) &&
           claim(workspace, team_.lane() == 0, network_.answered, answered, Task::kFinish, 0)) ||
          (has_turn && sent < network_.end_round && (!has_answers || has_free_send_state(sent)) &&
           links_.on_all_outward(is_free) &&
           claim(workspace, team_.lane() == 0, network_.sent, sent, Task::kSend, 0)) ||
          claim_packet(workspace, has_turn, has_sources);
      if (has_turn) end_turn();
      if (has_task) return;
      if (!has_sources && smaller(sent, answered) == network_.end_round) break;
      if (!team_.pause(polls) || team_.block() != 0) continue;

      if (const uint64_t now = read_together(network_.claims); now != claims) {
        claims = now;
        wait.restart();
      }
      const auto missing = [&](int peer) {
        const int link = links_.link_to_gateway(peer);
        return owes_packet(peer) || (link >= 0 && ((answered < sent && !has_answer(link)) ||
                                                   (sent < network_.end_round && !is_free(link))));
      };
      const Status status = wait.find_trouble(missing, missing);
      if (status != Status::kOk && team_.lane() == 0)
        platform::store_release(network_.abandoned, uint64_t(status));
      team_.sync_warp();
    }
    if (team_.lane() == 0) workspace.task = Task::kNone;
  }

  // A GPU's loads of one flag in host memory queue up, so one block polls at a time.
  EP_DEVICE bool take_turn() const {
    return kLanes == 1 ||
           any_lane(team_, team_.lane() == 0 && platform::advance_from(network_.pollers, 0));
  }
  EP_DEVICE void end_turn() const {
    if (kLanes > 1 && team_.lane() == 0) platform::atomic_count(network_.pollers, ~uint64_t{0});
  }

  EP_DEVICE bool has_free_send_state(uint64_t round) const {
    const int staging_buffers = network_.staging_buffers.shape.per_link;
    return round < network_.first_round + staging_buffers ||
           read_together(send_state_of(round).finished) + staging_buffers > round;
  }

  EP_DEVICE bool expects(int link, uint64_t round) const {
    return round < links_.state(link).served_end && !links_.leads_to_masked(link);
  }

  EP_DEVICE bool owes_packet(int rank) const {
    bool owes = false;
    each(links_.outward(), links_.all(), 1, [&](int link) {
      if (network_.peer[link] != rank) return;
      const uint64_t round = platform::load_acquire(links_.state(link).served);
      owes = expects(link, round) && !links_.has_landed(link, round);
    });
    return owes;
  }

  // Blocks begin at different sources, and each search at the one after the block's last.
  EP_DEVICE bool claim_packet(Workspace& workspace, bool has_turn, bool& has_sources) const {
    const int sources = links_.all() - links_.outward();
    const int skipped = workspace.link + team_.block() + 1;
    EP_NO_UNROLL
    for (int first = 0; first < sources; first += kLanes) {
      const int link = links_.outward() + (skipped + first + team_.lane()) % sources;
      const uint64_t round = platform::load_acquire(links_.state(link).served);
      const bool expected = first + team_.lane() < sources && expects(link, round);
      has_sources |= any_lane(team_, expected);
      // The handshake has seen an inline packet land, which saves a load across the bus.
      LaneMask landed =
          team_.ballot(has_turn && expected &&
                       (links_.cargo(link) != Cargo::kNone || links_.has_landed(link, round)));
      for (; landed != 0; landed &= landed - 1) {
        const bool tries = team_.lane() == lowest_lane(landed);
        if (claim(workspace, tries, links_.state(link).served, round, Task::kServe, link))
          return true;
      }
    }
    return false;
  }

  EP_DEVICE bool claim(Workspace& workspace, bool tries, uint64_t& counter, uint64_t round,
                       Task task, int link) const {
    team_.sync_warp();
    const bool won = tries && platform::advance_from(counter, round);
    if (won) {
      platform::atomic_count(network_.claims, 1);
      workspace.task = task;
      workspace.round = round;
      if (task == Task::kServe) workspace.link = link;
    }
    return any_lane(team_, won);
  }

  const Team& team_;
  const Context& context_;
  Network& network_;
  const Links links_;
  const Phase phase_;
};

}  // namespace ep
