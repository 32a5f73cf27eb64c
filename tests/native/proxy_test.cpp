// The proxy's own logic, on transports that behave as badly as they may, or worse.
#include <future>
#include <utility>

#include "rally.h"
#include "transport/channel.h"
#include "transport/label.h"
#include "transport/proxy_thread.h"
#include "unruly_network.h"

namespace ep::test {
namespace {

using namespace std::chrono_literals;

constexpr StagingShape kShape{3, 4096};

// Three nodes of one rank. Rank 0's links lead out to 1 and 2, then in from 1 and 2.
struct Three {
  explicit Three(UnrulyNetwork::Habits habits = {}) : network(std::move(habits)) {
    ports.start(network.proxies());
  }

  // Waits until rank 0 has given that peer up.
  std::string problem(int peer) {
    wait_until([&] { return ports.is_gone(0, peer); });
    return ports.proxies[0]->problem(peer).value();
  }

  void check_rank_2_still_works() {
    ports.post(0, 1, 0, 0, 100);
    wait_until([&] { return ports.landings(2, 2, 0) == 1; });
    EP_CHECK(!ports.is_gone(0, 2) && !ports.proxies[0]->problem(2));
  }

  UnrulyNetwork network;
  BarePorts ports{{0, 1, 2}, kShape};
};

// A transport to nowhere, whose `poll` is the test's.
class ScriptedTransport final : public Transport {
 public:
  explicit ScriptedTransport(std::function<void(Listener&)> on_poll)
      : on_poll_(std::move(on_poll)) {}

  std::string kind() const override { return "scripted"; }
  std::string address() const override { return ""; }
  void add_peer(int, const std::string&) override {}
  int64_t largest_write() const override { return kShape.bytes; }
  bool write(const Write&) override { return true; }
  bool poll(Listener& listener) override { return on_poll_(listener), false; }
  int descriptor() const override { return -1; }
  bool may_sleep() override { return true; }

 private:
  std::function<void(Listener&)> on_poll_;
};

void start_scripted(BarePorts& ports, std::function<void(Transport::Listener&)> on_poll) {
  ports.proxies.push_back(make_proxy(ports.port(0), std::make_unique<ScriptedTransport>(on_poll)));
  ports.proxies[0]->connect(std::vector(ports.ranks(), ports.proxies[0]->address()));
}

EP_TEST(writes_may_come_in_any_order) {
  for (const Postings postings : {Postings::kRung, Postings::kPolled}) {
    UnrulyNetwork network({});
    BarePorts ports(kUnevenNodes, kShape, postings);
    ports.start(network.proxies());
    Rally(ports).play(20);
    EP_CHECK(network.overtaken() > 100);
  }
}

EP_TEST(a_staging_buffer_lands_only_once_its_last_write_is_complete) {
  std::atomic<int> stage = 0;
  BarePorts ports({0, 1}, kShape);
  ports.post(0, 0, 0, 0, 10);
  start_scripted(ports, [&](Transport::Listener& listener) {
    if (stage == 0) listener.arrived(Label{0, 0, 1}.packed()), stage = 1;
    if (stage == 2) listener.written(0), stage = 3;
  });
  wait_until([&] { return stage == 1; });
  EP_CHECK(ports.landings(0, 0, 0) == 0);
  stage = 2;
  wait_until([&] { return ports.landings(0, 0, 0) == 1; });
}

EP_TEST(empty_staging_buffers_of_a_link_share_a_write) {
  constexpr int kCount = Credits::kGroup + 4, kFull = 5;
  std::atomic<int> writes = 0;
  UnrulyNetwork network({.refusals = 0, .tamper = [&](int, const Write&, auto) { ++writes; }});
  BarePorts ports({0, 1, 2}, {kCount, 128});
  const auto each = [](auto visit) {
    for (int number = 0; number < 2 * kCount; ++number) visit(number / kCount, number % kCount);
  };
  each([&](int link, int number) { ports.post(0, link, number, 0, number == kFull ? 8 : 0); });
  ports.start(network.proxies());
  each([&](int link, int number) {
    wait_until([&] { return ports.landings(1 + link, 2, number) == 1; });
  });
  EP_CHECK(writes == 2 * 3);  // on each link, the full one and two groups
  each([&](int link, int number) { ports.post(1 + link, 2, number, 0, 0); });
  each([&](int link, int number) {
    wait_until([&] { return ports.landings(0, link, number) == 1; });
  });
}

// The gateway's end of one link, whose staging buffers have all come. The test takes its steps.
struct Gateway final : Transport {
  static constexpr int kLink = 1, kBuffers = 8;

  Gateway() {
    for (int number = 0; number < kBuffers; ++number) due.push_back({kLink, number, 1});
    channel.step(now);
  }

  // Gives the writes so far.
  int post(int number, uint32_t offset, uint32_t bytes) {
    ports.post(1, kLink, number, offset, bytes);
    channel.step(now);
    return writes;
  }

  std::string kind() const override { return "counting"; }
  std::string address() const override { return ""; }
  void add_peer(int, const std::string&) override {}
  int64_t largest_write() const override { return 256; }
  bool write(const Write&) override { return ++writes; }
  bool poll(Listener& listener) override {
    for (const Label label : std::exchange(due, {})) listener.arrived(label.packed());
    return false;
  }
  int descriptor() const override { return -1; }
  bool may_sleep() override { return true; }

  std::vector<Label> due;
  int writes = 0;
  Clock::time_point now{};
  BarePorts ports{{0, 1}, {kBuffers, 256}};
  Channel channel{ports.port(1), *this, 1s, [](int, const std::string& cause) { fail(cause); }};
};

EP_TEST(credits_wait_until_half_the_staging_buffers_have_been_used) {
  Gateway gateway;
  for (const int number : {0, 1, 2}) EP_CHECK(gateway.post(number, 0, 0) == 0);
  EP_CHECK(gateway.post(3, 0, 0) == 1);
  // Answers never wait, and they count as uses.
  EP_CHECK(gateway.post(4, 0, 0) == 1);
  EP_CHECK(gateway.post(5, 0, 8) == 2);
  EP_CHECK(gateway.post(6, 128, 8) == 3);
  EP_CHECK(gateway.post(7, 128, 8) == 5);
}

EP_TEST(a_lone_credit_goes_at_its_deadline) {
  Gateway gateway;
  EP_CHECK(gateway.post(0, 0, 0) == 0);
  gateway.now = gateway.channel.next_deadline();
  EP_CHECK(gateway.now == Clock::time_point{} + Channel::kLongestCreditDelay);
  EP_CHECK(gateway.post(1, 0, 0) == 1);
  EP_CHECK(gateway.channel.next_deadline() == Clock::time_point::max());
  EP_CHECK(gateway.post(2, 128, 0) == 2);  // an empty answer is no credit
}

EP_TEST(wrong_credits_end_their_sender_alone) {
  const std::pair<Credits, const char*> faults[] = {
      {{2, 1, 0b1}, "staging buffer 16 of link 2, which does not exist"},
      {{0, 0, 0b110}, "staging buffer 1 of link 0, which it did not hold"},
  };
  for (const auto& [credits, cause] : faults) {
    Three three;
    three.network.forge_arrival(0, credits.packed());
    check_contains(three.problem(1), cause);
    three.check_rank_2_still_works();
  }
}

EP_TEST(a_label_without_a_link_ends_all_peers) {
  for (const uint64_t label : {uint64_t{Label{4, 0, 1}.packed()}, (uint64_t{1} << 32) + 2}) {
    Three three;
    three.network.forge_arrival(0, label);
    for (const int peer : {1, 2}) check_contains(three.problem(peer), "names no link");
  }
}

EP_TEST(a_wrong_arrival_ends_its_sender_alone) {
  const std::pair<std::vector<Label>, const char*> faults[] = {
      {{{2, 3, 1}}, "staging buffer 3 of link 2, which does not exist"},
      {{{0, 1, 1}}, "staging buffer 1 of link 0, which it did not hold"},
      {{{2, 0, 1}, {2, 0, 1}}, "staging buffer 0 of link 2, which it did not hold"},
      {{{2, 0, 2}, {2, 0, 3}}, "pieces that do not add up"},
  };
  for (const auto& [labels, cause] : faults) {
    Three three;
    for (const Label& label : labels) three.network.forge_arrival(0, label.packed());
    check_contains(three.problem(1), cause);
    three.check_rank_2_still_works();
  }
}

EP_TEST(a_wrong_posting_is_not_sent) {
  const std::tuple<int, uint32_t, uint32_t, int, const char*> faults[] = {
      {0, 4000, 97, 1, "up to byte 4097 of 4096"},
      {0, UINT32_MAX, 2, 1, "up to byte 4294967297"},
      {0, 0, 8, 2, "for trip 2 after trip 0"},
      {2, 0, 8, 1, "while it was away"},
  };
  for (const auto& [link, offset, bytes, trips, cause] : faults) {
    Three three({.tamper = [](int, const Write& write, auto) { EP_CHECK(write.peer != 1); }});
    three.ports.post(0, link, 0, offset, bytes, trips);
    check_contains(three.problem(1), cause);
    three.check_rank_2_still_works();
  }
}

EP_TEST(a_failed_write_ends_that_peer_and_keeps_the_cause) {
  Three three;
  three.ports.proxies[1]->close();
  three.ports.post(0, 0, 0, 0, 3000);
  check_contains(three.problem(1), "nobody is there");
  EP_CHECK(three.ports.proxies[0]->settle(60));
  three.check_rank_2_still_works();
}

EP_TEST(a_connection_that_never_comes_about_ends_that_peer) {
  UnrulyNetwork network({.refusals = 1});
  BarePorts ports({0, 1}, kShape);
  ports.start([&](int rank, const Port& port) {
    return make_proxy(port, network.open_transport(rank, port.region().bytes), 50ms);
  });
  ports.post(0, 0, 0, 0, 8);
  wait_until([&] { return ports.is_gone(0, 1); });
  check_contains(ports.proxies[0]->problem(1).value(), "no connection");
}

EP_TEST(a_broken_transport_ends_all_peers) {
  BarePorts ports({0, 1, 2}, kShape);
  start_scripted(ports,
                 [](Transport::Listener&) { throw std::runtime_error("the NIC is on fire"); });
  wait_until([&] { return ports.is_gone(0, 1) && ports.is_gone(0, 2); });
  check_contains(ports.proxies[0]->problem(2).value(), "the NIC is on fire");
  EP_CHECK(ports.proxies[0]->settle(60));
}

EP_TEST(settling_waits_for_outward_staging_buffers_and_own_writes) {
  Three three({.longest_delay = 20ms});
  BarePorts& ports = three.ports;
  ports.post(0, 0, 0, 0, 4096);
  EP_CHECK(!ports.proxies[0]->settle(0.1));
  wait_until([&] { return ports.landings(1, 2, 0) == 1; });
  // This network loses the writes of a transport that closes before they are complete.
  ports.post(1, 2, 0, 0, 4096);
  EP_CHECK(ports.proxies[1]->settle(60));
  ports.proxies[1]->close();
  EP_CHECK(ports.proxies[0]->settle(60));
  EP_CHECK(ports.landings(0, 0, 0) == 1);
}

EP_TEST(a_forgotten_peer_is_not_waited_for_but_still_heard) {
  Three three;
  BarePorts& ports = three.ports;
  ports.post(0, 0, 0, 0, 8);
  wait_until([&] { return ports.landings(1, 2, 0) == 1; });
  ports.proxies[0]->forget(1);
  EP_CHECK(ports.proxies[0]->settle(60));
  ports.post(1, 2, 0, 0, 8);
  wait_until([&] { return ports.landings(0, 0, 0) == 1; });
  ports.proxies[0]->close();
  ports.proxies[0]->forget(2);
  EP_CHECK(!ports.is_gone(0, 1));
}

EP_TEST(closing_leaves_a_stuck_provider_behind) {
  static std::atomic<bool> stuck;
  BarePorts ports({0, 1}, kShape);
  start_scripted(ports, [](Transport::Listener&) {
    stuck = true;
    std::this_thread::sleep_for(1h);
  });
  wait_until([&] { return stuck.load(); });
  const auto closed = std::async(std::launch::async, [&] { ports.proxies.clear(); });
  EP_CHECK(closed.wait_for(60s) == std::future_status::ready);
  // The provider may still write there.
  EP_CHECK(ports.port(0).owner.use_count() == 2);
}

EP_TEST(the_port_is_released_by_the_thread_that_closes) {
  UnrulyNetwork network({});
  BarePorts ports({0, 1}, kShape);
  std::vector<std::thread::id> releasers;
  ports.start([&](int rank, Port port) {
    port.owner = {nullptr, [&, kept = port.owner](void*) {
                    releasers.push_back(std::this_thread::get_id());
                  }};
    return network.proxies()(rank, port);
  });
  Rally(ports).play(1);
  EP_CHECK(releasers.empty());
  for (const auto& proxy : ports.proxies) proxy->close();
  EP_CHECK(releasers == std::vector(2, std::this_thread::get_id()));
}

EP_TEST(ranks_that_disagree_do_not_connect) {
  UnrulyNetwork network({});
  BarePorts ports({0, 1, 0, 1}, kShape);
  ports.open(network.proxies());
  std::vector<ProxyAddress> right;
  for (const auto& proxy : ports.proxies) right.push_back(proxy->address());
  const auto error_with = [&](int rank, int field, const char* value) {
    std::vector<ProxyAddress> addresses = right;
    addresses[rank][field] = value;
    return error_of([&] { ports.proxies[0]->connect(addresses); });
  };
  // Rank 0 has no link to rank 3.
  check_contains(error_with(3, 0, "efa"),
                 "rank 3 uses the provider efa, but this rank uses unruly");
  check_contains(error_with(1, 1, "2 staging buffers of 128 bytes"),
                 "has 3 staging buffers of 4096 bytes");
  check_contains(error_with(1, 2, "1"), "rank 1 has no link 1");
  check_contains(error_of([&] { ports.proxies[0]->connect({right[0]}); }),
                 "1's address is missing");
  check_contains(error_of([&] { ports.proxies[0]->connect({right[0], {}}); }), "malformed");
  connect_all(ports.proxies);
  Rally(ports).play(1);
  check_contains(error_of([&] { ports.proxies[0]->connect(right); }), "only once");
}

EP_TEST(a_shape_beyond_the_label_is_turned_down) {
  UnrulyNetwork network({.largest_write = 1});
  BarePorts many({0, 1}, {Label::kMaxStagingBuffers + 1, 128}), large({0, 1}, {1, 1 << 15});
  check_contains(error_of([&] { many.open(network.proxies()); }), "257 staging buffers on a link");
  check_contains(error_of([&] { large.open(network.proxies()); }),
                 "32768 writes to a staging buffer");
}

}  // namespace
}  // namespace ep::test
