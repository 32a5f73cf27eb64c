// The networks that the tests put proxies on.
#pragma once

#include <cstdlib>
#include <functional>
#include <stdexcept>

#include "transport/fabric.h"

namespace ep::test {

using ProxyMaker = std::function<std::unique_ptr<Proxy>(int rank, const Port&)>;

// TCP on loopback, unless EP_TEST_PROVIDER and EP_TEST_ADDRESS name something else.
inline Offer test_offer() {
  const char* const named = std::getenv("EP_TEST_PROVIDER");
  const char* const address = std::getenv("EP_TEST_ADDRESS");
  const std::vector<Offer> offers = ep_fabric()->offers();
  using Names = std::vector<std::string>;
  for (const std::string& provider : named ? Names{named} : Names{"tcp", "tcp;ofi_rxm"}) {
    for (const Offer& offer : offers) {
      if (offer.provider != provider) continue;
      if (offer.address == (address ? address : "127.0.0.1")) return offer;
    }
  }
  std::string message = "libfabric lacks the provider or address to test on. It offers:";
  for (const Offer& offer : offers) message += "\n  " + offer.provider + " at " + offer.address;
  throw std::runtime_error(message);
}

inline ProxyMaker over_libfabric() {
  return [offer = test_offer()](int, const Port& port) {
    return ep_fabric()->create_proxy(offer, port);
  };
}

inline void connect_all(const std::vector<std::unique_ptr<Proxy>>& proxies) {
  std::vector<ProxyAddress> addresses;
  for (const auto& proxy : proxies) addresses.push_back(proxy->address());
  for (const auto& proxy : proxies) proxy->connect(addresses);
}

inline std::vector<int32_t> even_nodes(int nodes, int ranks_per_node) {
  std::vector<int32_t> of_rank;
  for (int rank = 0; rank < nodes * ranks_per_node; ++rank) {
    of_rank.push_back(rank / ranks_per_node);
  }
  return of_rank;
}

// Nodes of 2, 5 and 1 ranks, which are not neighbours.
inline const std::vector<int32_t> kUnevenNodes{0, 1, 1, 0, 2, 1, 1, 1};

}  // namespace ep::test
