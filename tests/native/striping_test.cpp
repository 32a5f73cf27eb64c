// Writes that are spread over several NICs, each on a network of its own.
#include <deque>

#include "rally.h"
#include "transport/proxy_thread.h"
#include "transport/striped_transport.h"
#include "unruly_network.h"

namespace ep::test {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kWholeBuffer = 1 << 20;

// Two nodes of one rank. Rank 0's outward link is number 0, and it is number 1 at rank 1.
struct Rails {
  explicit Rails(StagingShape shape) : ports({0, 1}, shape) {}

  void add(UnrulyNetwork::Habits habits) {
    habits.tamper = [&bytes = carried.emplace_back()](int, const Write& write, auto) {
      bytes += write.bytes;
    };
    networks.emplace_back(habits);
  }

  void start(std::vector<int> nics_of_rank, std::chrono::milliseconds patience = kConnectPatience) {
    ports.start([&](int rank, const Port& port) {
      std::vector<Nic> nics;
      for (int rail = 0; rail < nics_of_rank[rank]; ++rail) {
        nics.push_back({"nic" + std::to_string(rail),
                        networks[rail].open_transport(rank, port.region().bytes)});
      }
      return make_proxy(port, stripe(std::move(nics), patience));
    });
  }

  std::deque<std::atomic<int64_t>> carried;
  std::deque<UnrulyNetwork> networks;
  BarePorts ports;
};

EP_TEST(nics_carry_equal_shares_whatever_their_delays) {
  Rails rails({3, 4096});
  for (const auto delay : {10us, 100us, 500us, 2000us}) rails.add({.longest_delay = delay});
  rails.start({4, 4});
  Rally(rails.ports).play(20);
  // Each direction keeps them within one write of each other.
  for (const auto& bytes : rails.carried) {
    EP_CHECK(bytes > 20'000 && std::abs(bytes - rails.carried[0]) <= 2 * 1000);
  }
}

EP_TEST(one_staging_buffer_goes_over_all_nics) {
  Rails rails({1, kWholeBuffer});
  for (int rail = 0; rail < 4; ++rail) rails.add({.largest_write = INT32_MAX});
  rails.start({4, 4});
  rails.ports.post(0, 0, 0, 0, kWholeBuffer);
  wait_until([&] { return rails.ports.landings(1, 1, 0) == 1; });
  for (const auto& bytes : rails.carried) EP_CHECK(bytes == kWholeBuffer / 4);
}

EP_TEST(a_nic_that_the_peer_lacks_stays_idle) {
  Rails rails({3, 4096});
  for (int rail = 0; rail < 3; ++rail) rails.add({});
  rails.start({3, 2});
  Rally(rails.ports).play(5);
  EP_CHECK(rails.carried[0] > 0 && rails.carried[1] > 0 && rails.carried[2] == 0);
}

EP_TEST(a_nic_that_never_connects_is_named) {
  Rails rails({1, 4096});
  rails.add({.refusals = 0});
  rails.add({.refusals = 1});
  rails.start({2, 2}, 50ms);
  rails.ports.post(0, 0, 0, 0, 4096);
  wait_until([&] { return rails.ports.is_gone(0, 1); });
  check_contains(rails.ports.proxies[0]->problem(1).value(), "on nic1: no connection came about");
  EP_CHECK(rails.ports.landings(1, 1, 0) == 0);
}

EP_TEST(a_failed_write_names_its_nic) {
  Rails rails({1, 4096});
  for (int rail = 0; rail < 2; ++rail) rails.add({});
  rails.start({2, 2});
  rails.ports.proxies[1]->close();
  rails.ports.post(0, 0, 0, 0, 8);
  wait_until([&] { return rails.ports.is_gone(0, 1); });
  check_contains(rails.ports.proxies[0]->problem(1).value(), "on nic0: nobody is there");
}

}  // namespace
}  // namespace ep::test
