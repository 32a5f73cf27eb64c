#include "transport/fabric.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <thread>

#include "transport/open_transport.h"
#include "transport/sockets.h"

namespace ep {
namespace {

struct ProbeListener final : Transport::Listener {
  void written(uint32_t) override {}
  void write_failed(uint32_t, const std::string& cause) override { failure = cause; }
  void arrived(uint64_t) override { has_arrived = true; }

  std::string failure;
  bool has_arrived = false;
};

class LoadedFabric final : public Fabric {
 public:
  std::string version() const override { return libfabric_version(); }
  std::vector<std::string> providers() const override { return list_providers(); }
  std::vector<Offer> offers() const override { return list_offers(); }

  std::vector<Interface> interfaces() const override {
    ifaddrs* first = nullptr;
    checked(getifaddrs(&first), "getifaddrs");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(first, freeifaddrs);
    std::vector<Interface> found;
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      const std::string address = ip_text(entry->ifa_addr);
      if (address.empty() || !(entry->ifa_flags & IFF_UP)) continue;
      found.push_back({entry->ifa_name, address});
    }
    return found;
  }

  void probe(const Offer& offer, double seconds) const override {
    using Clock = std::chrono::steady_clock;
    constexpr int kBytes = 4096;
    std::vector<char> memory(2 * kBytes);
    std::fill_n(memory.begin(), kBytes, 1);
    const std::unique_ptr<Transport> transport = open_transport({offer}, memory);
    transport->add_peer(0, transport->address());
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    ProbeListener heard;
    for (bool is_sent = false; !heard.has_arrived; transport->poll(heard)) {
      if (!heard.failure.empty()) throw std::runtime_error(heard.failure);
      if (Clock::now() > deadline) throw std::runtime_error("nothing arrived in time");
      is_sent = is_sent || transport->write({0, 0, kBytes, kBytes, 0, 0});
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (std::ranges::count(memory, 0) != 0) throw std::runtime_error("other bytes arrived");
  }

  std::unique_ptr<Proxy> create_proxy(const std::vector<Offer>& offers, Port port) const override {
    if (port.links.empty()) throw std::runtime_error("the port has no links to other nodes");
    // The port is copied, so that its memory outlives the transport whatever throws.
    return make_proxy(port, open_transport(offers, buffers_of(port.staging_buffers)));
  }
};

}  // namespace
}  // namespace ep

const ep::Fabric* ep_fabric() {
  static const ep::LoadedFabric fabric;
  return &fabric;
}
