// What only ep's TCP has: its framing, and callers that are no peers. All stays on loopback.
#include <poll.h>

#include <sstream>

#include "rally.h"
#include "transport/addresses.h"
#include "transport/label.h"
#include "transport/sockets.h"

namespace ep::test {
namespace {

using namespace std::chrono_literals;

constexpr StagingShape kShape{2, 4096};
constexpr uint64_t kAllBytes = 2 * kShape.per_link * kShape.bytes;

struct Two {
  Two() { ports.start(over_network(1, find_offer(kTcpProvider))); }

  BarePorts ports{{0, 1}, kShape};
};

// A plain socket to rank 1.
class Caller {
 public:
  explicit Caller(const BarePorts& ports) {
    std::string host;
    uint16_t port;
    std::istringstream(ports.proxies[1]->address()[kTransportAddress]) >> key >> host >> port;
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    checked(connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            "connect");
  }

  // A write of sevens to rank 1's inward link.
  std::string message(uint64_t offset, uint32_t bytes, int staging_buffer = 0) const {
    const uint64_t words[] = {key, offset,
                              uint64_t{Label{1, staging_buffer, 1}.packed()} << 32 | bytes};
    return std::string(reinterpret_cast<const char*>(words), sizeof words) +
           std::string(std::min(bytes, 100u), 7);
  }
  void say(const std::string& bytes) const {
    EP_CHECK(send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  }
  bool is_cut_off() const {
    pollfd watched{socket_.get(), POLLIN, 0};
    return ::poll(&watched, 1, 0) == 1;
  }

  uint64_t key;

 private:
  Descriptor socket_{checked(socket(AF_INET, SOCK_STREAM, 0), "socket")};
};

EP_TEST(writes_may_be_cut_anywhere) {
  Two two;
  const Caller caller(two.ports);
  const std::string last = caller.message(kAllBytes - 5, 5, 1);
  for (const char byte : caller.message(0, 0) + last.substr(0, last.size() - 1)) {
    caller.say({byte});
    std::this_thread::sleep_for(1ms);
  }
  wait_until([&] { return two.ports.landings(1, 1, 0) == 1; });
  EP_CHECK(two.ports.landings(1, 1, 1) == 0);
  caller.say({last.back()});
  wait_until([&] { return two.ports.landings(1, 1, 1) == 1; });
  const char* const end = two.ports.port(1).staging_buffers.buffer(1, 1) + kShape.bytes;
  EP_CHECK(std::string(end - 6, 6) == '\0' + std::string(5, 7));
}

EP_TEST(a_wrong_key_or_range_ends_that_connection_alone) {
  Two two;
  const std::tuple<uint64_t, uint64_t, uint32_t> faults[] = {
      {1, 0, 8}, {0, kAllBytes - 7, 8}, {0, kAllBytes + 1, 0}, {0, -4, 8}, {0, 8, UINT32_MAX}};
  for (const auto& [flipped, offset, bytes] : faults) {
    Caller caller(two.ports);
    caller.key ^= flipped;
    caller.say(caller.message(offset, bytes));
    wait_until([&] { return caller.is_cut_off(); });
  }
  Rally(two.ports).play(3);  // it starts by checking for zeros
}

EP_TEST(silent_callers_neither_pile_up_nor_displace_a_peer) {
  Two two;
  Rally rally(two.ports);
  rally.play(1);
  std::vector<Caller> callers;
  for (int i = 0; i < 50; ++i) callers.emplace_back(two.ports);
  wait_until([&] { return std::ranges::count_if(callers, &Caller::is_cut_off) == 50 - 16; });
  rally.play(3);
}

EP_TEST(a_refused_connection_ends_that_peer_at_once) {
  Two two;
  two.ports.proxies[1]->close();
  two.ports.post(0, 0, 0, 0, 8);
  wait_until([&] { return two.ports.is_gone(0, 1); });
  check_contains(two.ports.proxies[0]->problem(1).value(), "on lo: Connection refused (127.0.0.1)");
}

EP_TEST(only_an_ip_address_opens) {
  BarePorts ports({0, 1}, kShape);
  const auto error_at = [&](const char* host) {
    return error_of([&] { ports.open(over_network(1, {kTcpProvider, "eth0", host})); });
  };
  check_contains(error_at(""), "'' is not an IP address");
  check_contains(error_at("eth0"), "'eth0' is not an IP address");
}

}  // namespace
}  // namespace ep::test
