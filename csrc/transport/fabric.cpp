#include "transport/fabric.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <future>

#include "transport/open_transport.h"
#include "transport/probe.h"
#include "transport/sockets.h"

namespace ep {
namespace {

// Providers expect the memory's device to be current, and the caller's thread must keep its own.
template <class Work>
auto on_their_device(const DeviceBuffers* buffers, Work work) {
  if (buffers == nullptr) return work();
  return std::async(std::launch::async, [&] { return buffers->select_device(), work(); }).get();
}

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

  void probe(const Offer& offer, double seconds, const DeviceBuffers* buffers) const override {
    on_their_device(buffers, [&] { Probe(offer, buffers).run(seconds); });
  }

  std::unique_ptr<Proxy> create_proxy(const std::vector<Offer>& offers, Port port) const override {
    if (port.links.empty()) throw std::runtime_error("the port has no links to other nodes");
    // The port is copied, so that its memory outlives the transport whatever throws.
    return make_proxy(port, on_their_device(port.device_buffers.get(),
                                            [&] { return open_transport(offers, port.region()); }));
  }
};

}  // namespace
}  // namespace ep

const ep::Fabric* ep_fabric() {
  static const ep::LoadedFabric fabric;
  return &fabric;
}
