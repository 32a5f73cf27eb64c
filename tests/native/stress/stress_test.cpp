// Random calls with no barrier between them, for the sanitizers to watch. Threads are the ranks,
// and share nothing but the exchange. EP_STRESS_SEEDS="first count" chooses the scripts.
#include <latch>

#include "player.h"
#include "unruly_network.h"

// A doorbell must not pass for synchronisation, since a GPU has none.
extern "C" const char* __tsan_default_options() { return "halt_on_error=1:io_sync=0"; }
// A call that has failed makes its rows NaN, while a late peer may still be storing the right ones.
extern "C" const char* __tsan_default_suppressions() { return "race:ep::void_result"; }

namespace ep::test {
namespace {

void check_ending(const Step& last, int rank, const std::optional<Failure>& failure) {
  if (last.fault < Fault::kLeaves) return EP_CHECK(!failure);
  if (rank == last.culprit && last.fault != Fault::kOtherCall) return;
  EP_CHECK(failure && !failure->ranks.empty());
  EP_CHECK(failure->status == Status::kLost ||
           (failure->status == Status::kTimeout && last.fault == Fault::kLate) ||
           (failure->status == Status::kMismatch && last.fault == Fault::kOtherCall));
}

// Gives whether any call overflowed.
bool play(const Script& script) {
  const int ranks = script.shape.ranks();
  UnrulyNetwork network({.largest_write = 3000, .longest_delay = std::chrono::microseconds(100)});
  std::vector<std::unique_ptr<Player>> players;
  std::vector<std::unique_ptr<Proxy>> proxies;
  for (int rank = 0; rank < ranks; ++rank) {
    players.push_back(std::make_unique<Player>(script, rank));
    if (!script.config.nodes.empty())
      proxies.push_back(network.proxies()(rank, players[rank]->endpoint->open_port()));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    for (int other = 0; other < ranks; ++other) {
      if (script.shape.nodes[rank] == script.shape.nodes[other])
        players[rank]->attach(*players[other]);
    }
  }
  connect_all(proxies);

  std::latch others_have_ended(ranks - 1);
  const auto run = [&](int rank) {
    const Step& last = script.steps.back();
    for (const Step& step : script.steps) {
      if (step.culprit == rank && step.fault == Fault::kLeaves) break;
      if (step.culprit == rank && step.fault == Fault::kLate) others_have_ended.wait();
      if (!players[rank]->play(step)) break;
    }
    check_ending(last, rank, players[rank]->endpoint->failure());
    if (rank != last.culprit) others_have_ended.count_down();
    if (last.fault < Fault::kLeaves) return;
    for (const auto& other : players) other->endpoint->mark_gone(rank);
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
  threads.clear();
  return players[0]->endpoint->chunks() != 0;
}

void play_scripts(Setting setting, int count, std::vector<Fault> endings = {Fault::kNone}) {
  int first = 0;
  if (const char* const seeds = std::getenv("EP_STRESS_SEEDS"))
    EP_CHECK(std::sscanf(seeds, "%d %d", &first, &count) == 2 && first >= 0);
  int overflows = 0;
  for (int seed = first; seed < first + count; ++seed)
    overflows += play(Script(setting, seed, endings[seed % endings.size()]));
  constexpr int kEnoughForChunks = 40;
  if (count >= kEnoughForChunks && endings == std::vector{Fault::kNone}) EP_CHECK(overflows > 0);
}

const std::vector<Fault> kEndings{Fault::kLeaves, Fault::kLate, Fault::kOtherCall};

EP_TEST(one_node) { play_scripts(Setting::kOneNode, 100); }
EP_TEST(one_node_with_a_listed_shape) { play_scripts(Setting::kListedShape, 10); }
EP_TEST(one_node_where_a_rank_gives_up) { play_scripts(Setting::kOneNode, 45, kEndings); }
EP_TEST(one_node_where_a_rank_is_late) { play_scripts(Setting::kOneNode, 60, {Fault::kLate}); }
EP_TEST(several_nodes) { play_scripts(Setting::kSeveralNodes, 40); }
EP_TEST(several_nodes_where_a_rank_gives_up) { play_scripts(Setting::kSeveralNodes, 30, kEndings); }

// ThreadSanitizer would take minutes over these.
#ifdef __SANITIZE_ADDRESS__
EP_TEST(the_most_ranks) {
  allow_many_files();
  play(Script(Setting::kOneNode, Shape{even_nodes(1, kMaxRanks), 300, 3, 5, 3}));
  play(Script(Setting::kSeveralNodes, Shape{even_nodes(8, kMaxRanks / 8), 300, 3, 5, 3}));
}
#endif

}  // namespace
}  // namespace ep::test
