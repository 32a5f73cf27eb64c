// From the NICs that a rank has chosen to its transport.
#pragma once

#include <stdexcept>

#include "transport/libfabric_transport.h"
#include "transport/proxy_thread.h"
#include "transport/striped_transport.h"
#include "transport/tcp_transport.h"

namespace ep {

inline std::unique_ptr<Transport> open_endpoint(const Offer& offer, const Region& buffers) {
  if (offer.provider != kTcpProvider) return open_libfabric_transport(offer, buffers);
  if (buffers.kind != MemoryKind::kHost) throw std::runtime_error("TCP cannot reach GPU memory");
  return open_tcp_transport(offer.address, buffers.bytes);
}

inline std::unique_ptr<Transport> open_transport(const std::vector<Offer>& offers,
                                                 const Region& buffers) {
  if (offers.empty()) throw std::runtime_error("there is no NIC to open");
  std::vector<Nic> nics;
  for (const Offer& offer : offers) {
    nics.push_back({offer.domain, open_endpoint(offer, buffers)});
    // When two ends call each other at once, ofi_rxm picks one call by comparing IP addresses.
    // Without those it can turn a call down for ever, so an end either calls or is called.
    if (offer.provider.starts_with("verbs") && offer.address.empty()) {
      nics.back().receiver = open_endpoint(offer, buffers);
    }
  }
  return stripe(std::move(nics), kConnectPatience);
}

}  // namespace ep
