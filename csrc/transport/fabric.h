// What the transport's library offers. The bindings load it on demand and see nothing else of it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/port.h"

namespace ep {

// The provider that is ep's own. All others are libfabric's.
inline constexpr char kTcpProvider[] = "tcp";

// The least that a probe's device buffers hold.
inline constexpr int64_t kProbeBytes = 128 << 10;

// One way to reach other nodes.
struct Offer {
  std::string provider;  // with its layers, as in "verbs;ofi_rxm"
  std::string domain;    // an RDMA device, or a network interface
  std::string address;   // the IP address that it would listen on, if it uses any

  bool operator==(const Offer&) const = default;
};

// An IP address of a network interface that is up.
struct Interface {
  std::string name;
  std::string address;
};

// All that peers need in order to write to a rank, its key included. Printable.
using ProxyAddress = std::vector<std::string>;

// The thread that carries a port's staging buffers. Any thread may call these. In a forked child,
// whose connections are its parent's, they do nothing.
class Proxy {
 public:
  // Closes without settling.
  virtual ~Proxy() = default;

  virtual ProxyAddress address() const = 0;
  // Takes every rank's address, and starts the thread. Waits for no peer.
  virtual void connect(const std::vector<ProxyAddress>& by_rank) = 0;

  // Why the proxy marked that rank gone, if it did.
  virtual std::optional<std::string> problem(int rank) const = 0;
  // That rank has left. What it sent still lands, but nothing waits for it any more.
  virtual void forget(int rank) = 0;

  // Waits until the outward staging buffers are back and all writes complete. False if time ran
  // out.
  virtual bool settle(double seconds) = 0;
  virtual void close() = 0;
};

// These throw std::runtime_error with a message for the user.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // These three are about libfabric, and load it.
  virtual std::string version() const = 0;
  // All that libfabric was built with, whether or not they are usable here.
  virtual std::vector<std::string> providers() const = 0;
  // Those that have what a proxy needs, and that FI_PROVIDER allows.
  virtual std::vector<Offer> offers() const = 0;

  virtual std::vector<Interface> interfaces() const = 0;
  // Throws unless writes from that NIC to itself arrive in time, and with the right bytes. They
  // stay within the device buffers, which it overwrites, or without any within host memory.
  virtual void probe(const Offer&, double seconds, const DeviceBuffers* = nullptr) const = 0;
  // Takes an offer for each of the rank's NICs.
  virtual std::unique_ptr<Proxy> create_proxy(const std::vector<Offer>&, Port) const = 0;
};

}  // namespace ep

extern "C" EP_EXPORT const ep::Fabric* ep_fabric();
