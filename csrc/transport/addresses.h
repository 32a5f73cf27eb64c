// What proxies tell each other before they start, and the checks on it.
#pragma once

#include <cstdlib>
#include <set>
#include <stdexcept>

#include "transport/fabric.h"
#include "transport/transport.h"

namespace ep {

enum AddressField { kTransportKind, kStagingShape, kLinkCount, kTransportAddress, kAddressFields };

inline ProxyAddress address_of(const Port& port, const Transport& transport) {
  const StagingShape& shape = port.staging_buffers.shape;
  return {transport.kind(),
          std::to_string(shape.per_link) + " staging buffers of " + std::to_string(shape.bytes) +
              " bytes",
          std::to_string(port.links.size()), transport.address()};
}

// Looks at all ranks, not only the peers, so that every rank finds a disagreement.
inline void require_agreement(const ProxyAddress& own, const std::vector<ProxyAddress>& by_rank) {
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    const ProxyAddress& other = by_rank[rank];
    const std::string name = "rank " + std::to_string(rank);
    if (other.size() != kAddressFields) throw std::runtime_error(name + "'s address is malformed");
    if (other[kTransportKind] != own[kTransportKind]) {
      throw std::runtime_error(name + " uses the provider " + other[kTransportKind] +
                               ", but this rank uses " + own[kTransportKind] +
                               ". Set FI_PROVIDER, EP_INTERFACE and libfabric's other variables so "
                               "that all use the same");
    }
    if (other[kStagingShape] != own[kStagingShape]) {
      throw std::runtime_error(name + " has " + other[kStagingShape] +
                               " on a link, but this rank has " + own[kStagingShape]);
    }
  }
}

inline void add_peers(const Port& port, Transport& transport,
                      const std::vector<ProxyAddress>& by_rank) {
  require_agreement(address_of(port, transport), by_rank);
  std::set<int> added;
  for (const LinkEnd& end : port.links) {
    const std::string name = "rank " + std::to_string(end.peer);
    if (end.peer >= std::ssize(by_rank)) throw std::runtime_error(name + "'s address is missing");
    const ProxyAddress& address = by_rank[end.peer];
    if (end.far_link >= std::strtol(address[kLinkCount].c_str(), nullptr, 10)) {
      throw std::runtime_error(name + " has no link " + std::to_string(end.far_link) +
                               ": the ranks disagree on the nodes");
    }
    if (!added.insert(end.peer).second) continue;
    try {
      transport.add_peer(end.peer, address[kTransportAddress]);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(name + "'s address is unusable: " + error.what());
    }
  }
}

}  // namespace ep
