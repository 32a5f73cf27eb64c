// The transport alone, on the provider that EP_TEST_PROVIDER names.
#include <sys/wait.h>

#include <filesystem>

#include "rally.h"
#include "transport/addresses.h"
#include "transport/open_transport.h"

namespace ep::test {
namespace {

using namespace std::chrono_literals;

constexpr StagingShape kShape{3, 1 << 14};

// Lets a test see and change what passes through a real transport.
class WatchedTransport : public Transport {
 public:
  explicit WatchedTransport(const Port& port)
      : transport_(open_endpoint(test_offer(), port.region())) {}

  std::string kind() const override { return transport_->kind(); }
  std::string address() const override { return transport_->address(); }
  void add_peer(int peer, const std::string& address) override {
    transport_->add_peer(peer, address);
  }
  int64_t largest_write() const override { return transport_->largest_write(); }
  bool write(const Write& write) override { return transport_->write(write); }
  bool poll(Listener& listener) override { return transport_->poll(listener); }
  int descriptor() const override { return transport_->descriptor(); }
  bool may_sleep() override { return transport_->may_sleep(); }

 private:
  const std::unique_ptr<Transport> transport_;
};

template <class Kind>
std::unique_ptr<Proxy> over(int, const Port& port) {
  return make_proxy(port, std::make_unique<Kind>(port));
}

int count_entries(const char* folder) {
  return int(std::ranges::distance(std::filesystem::directory_iterator(folder)));
}

bool is_all_zeros(const Port& port) {
  const auto is_zero = [](char byte) { return byte == 0; };
  const std::span flags(port.staging_buffers.base, port.staging_buffers.flag_bytes());
  return std::ranges::all_of(flags, is_zero) && std::ranges::all_of(port.region().bytes, is_zero);
}

EP_TEST(staging_buffers_go_back_and_forth) {
  for (const Postings postings : {Postings::kRung, Postings::kPolled}) {
    BarePorts ports({0, 1}, kShape, postings);
    ports.start(over_network());
    Rally rally(ports);
    rally.play(50);
    std::this_thread::sleep_for(200ms);  // the proxies fall asleep
    rally.play(5);
  }
}

EP_TEST(uneven_nodes) {
  BarePorts ports(kUnevenNodes, kShape);
  ports.start(over_network());
  Rally(ports).play(10);
}

EP_TEST(staging_buffers_larger_than_a_socket_buffer) {
  BarePorts ports({0, 1}, {2, 8 << 20});
  ports.start(over_network());
  Rally(ports).play(3);
}

EP_TEST(a_probe_reaches_its_own_nic_unless_time_runs_out) {
  ep_fabric()->probe(test_offer(), 60);
  check_contains(error_of([] { ep_fabric()->probe(test_offer(), 0); }), "nothing arrived in time");
}

EP_TEST(several_nics) {
  BarePorts ports({0, 1, 2}, {2, 1 << 19});
  ports.start([](int rank, const Port& port) { return over_network(rank + 1)(rank, port); });
  Rally rally(ports);
  rally.play(5);
  std::this_thread::sleep_for(200ms);  // the proxies fall asleep
  rally.play(2);
}

EP_TEST(a_nic_with_an_endpoint_for_each_direction) {
  BarePorts ports({0, 1, 2}, kShape);
  ports.start([](int, const Port& port) {
    const auto open = [&] { return open_endpoint(test_offer(), port.region()); };
    std::vector<Nic> nics;
    nics.push_back({"nic", open(), open()});
    return make_proxy(port, stripe(std::move(nics), kConnectPatience));
  });
  Rally(ports).play(10);
}

EP_TEST(more_pieces_than_the_send_queue_holds) {
  struct Narrow : WatchedTransport {
    using WatchedTransport::WatchedTransport;
    int64_t largest_write() const override { return 16; }
  };
  BarePorts ports({0, 1}, {4, 1 << 15});
  ports.start(over<Narrow>);
  Rally(ports).play(2);
}

EP_TEST(a_provider_without_a_wait_object_is_polled) {
  struct Mute : WatchedTransport {
    using WatchedTransport::WatchedTransport;
    int descriptor() const override { return -1; }
    bool may_sleep() override { return true; }
  };
  BarePorts ports({0, 1}, kShape);
  ports.start(over<Mute>);
  Rally(ports).play(10);
}

EP_TEST(an_idle_proxy_sleeps) {
  static std::atomic<int> polls;
  struct Counted : WatchedTransport {
    using WatchedTransport::WatchedTransport;
    bool poll(Listener& listener) override { return ++polls, WatchedTransport::poll(listener); }
  };
  // A thread that spins polls a million times a second. A slow machine only lowers the count.
  for (const auto& [postings, most] :
       {std::pair{Postings::kRung, 100}, {Postings::kPolled, 5000}}) {
    BarePorts ports({0, 1}, kShape, postings);
    ports.start(over<Counted>);
    Rally(ports).play(2);
    std::this_thread::sleep_for(300ms);
    const auto start = std::chrono::steady_clock::now();
    polls = 0;
    std::this_thread::sleep_for(500ms);
    const int counted = polls;
    EP_CHECK(counted < most * ((std::chrono::steady_clock::now() - start) / 1.0s));
  }
}

EP_TEST(what_was_sent_before_closing_lands) {
  const StagingShape shape{4, 1 << 20};
  for (int round = 0; round < 5; ++round) {
    BarePorts ports({0, 1}, shape);
    ports.start(over_network());
    for (int staging_buffer = 0; staging_buffer < shape.per_link; ++staging_buffer) {
      ports.post(0, 0, staging_buffer, 0, 0);
      wait_until([&] { return ports.landings(1, 1, staging_buffer) == 1; });
      std::memset(ports.port(1).staging_buffers.buffer(1, staging_buffer), 7, shape.bytes);
    }
    for (int staging_buffer = 0; staging_buffer < shape.per_link; ++staging_buffer) {
      ports.post(1, 1, staging_buffer, 0, shape.bytes);
    }
    EP_CHECK(ports.proxies[1]->settle(60));
    ports.proxies[1]->close();
    EP_CHECK(ports.proxies[0]->settle(60));
    for (int staging_buffer = 0; staging_buffer < shape.per_link; ++staging_buffer) {
      EP_CHECK(ports.landings(0, 0, staging_buffer) == 1);
      EP_CHECK(ports.port(0).staging_buffers.buffer(0, staging_buffer)[shape.bytes - 1] == 7);
    }
  }
}

EP_TEST(a_peer_that_has_closed_holds_up_nobody) {
  BarePorts ports({0, 1, 2}, kShape);
  ports.start(over_network());
  Rally(ports).play(1);
  ports.proxies[1]->close();
  for (int staging_buffer = 0; staging_buffer < kShape.per_link; ++staging_buffer)
    ports.post(0, 0, staging_buffer, 0, 1000);
  ports.post(0, 1, 0, 0, 1000);
  wait_until([&] { return ports.landings(2, 2, 0) == 2; });
  ports.post(2, 2, 0, 0, 1000);
  wait_until([&] { return ports.landings(0, 1, 0) == 2; });
  ports.proxies[0]->forget(1);
  EP_CHECK(ports.proxies[0]->settle(60));
  EP_CHECK(!ports.is_gone(0, 2));
}

// Rank 0 sends a staging buffer full of sevens, and rank 1 must be none the wiser.
void check_nothing_lands(BarePorts& ports) {
  std::memset(ports.port(0).staging_buffers.buffer(0, 0), 7, kShape.bytes);
  ports.post(0, 0, 0, 0, 1024);
  std::this_thread::sleep_for(1s);
  ports.proxies.clear();
  EP_CHECK(is_all_zeros(ports.port(1)));
}

EP_TEST(a_wrong_key_writes_nothing) {
  BarePorts ports({0, 1}, kShape);
  ports.open(over_network());
  std::vector addresses{ports.proxies[0]->address(), ports.proxies[1]->address()};
  ports.proxies[1]->connect(addresses);
  char& digit = addresses[1][kTransportAddress][addresses[1][kTransportAddress].find(' ') - 1];
  digit = digit == '0' ? '1' : '0';
  ports.proxies[0]->connect(addresses);
  check_nothing_lands(ports);
}

EP_TEST(only_the_buffers_can_be_written) {
  struct Stray : WatchedTransport {
    using WatchedTransport::WatchedTransport;
    bool write(const Write& write) override {
      Write moved = write;
      moved.far_offset = -4096;  // the landings
      return WatchedTransport::write(moved);
    }
  };
  BarePorts ports({0, 1}, kShape);
  ports.start(over<Stray>);
  check_nothing_lands(ports);
}

EP_TEST(a_malformed_address_is_turned_down) {
  BarePorts ports({0, 1}, kShape);
  ports.open(over_network());
  std::vector addresses{ports.proxies[0]->address(), ports.proxies[1]->address()};
  std::string endless = "1 0";
  for (int i = 0; i < 1000; ++i) endless += " ff";
  for (const std::string& wrong :
       {std::string(), std::string("1 0"), std::string("1 0 2 x"), endless}) {
    addresses[1][kTransportAddress] = wrong;
    check_contains(error_of([&] { ports.proxies[0]->connect(addresses); }),
                   "rank 1's address is unusable");
  }
}

EP_TEST(a_forked_child_leaves_the_parent_alone) {
  BarePorts ports({0, 1}, kShape);
  ports.start(over_network());
  Rally rally(ports);
  rally.play(2);
  const pid_t child = fork();
  if (child == 0) {
    ports.proxies[0]->settle(60);
    ports.proxies[0]->close();
    ports.proxies.pop_back();
    std::exit(0);
  }
  rally.play(5);
  int status = -1;
  wait_until([&] { return waitpid(child, &status, WNOHANG) == child; });
  EP_CHECK(status == 0);
  rally.play(5);
}

EP_TEST(closing_gives_back_descriptors_and_threads) {
  const auto cycle = [] {
    BarePorts ports({0, 1}, kShape);
    ports.start(over_network());
    Rally(ports).play(1);
  };
  cycle();  // libfabric keeps a few for itself
  const int descriptors = count_entries("/proc/self/fd");
  const int threads = count_entries("/proc/self/task");
  for (int round = 0; round < 5; ++round) cycle();
  EP_CHECK(count_entries("/proc/self/fd") == descriptors);
  wait_until([&] { return count_entries("/proc/self/task") <= threads; });
}

}  // namespace
}  // namespace ep::test
