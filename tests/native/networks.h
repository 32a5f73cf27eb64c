// The networks that the tests put proxies on.
#pragma once

#include <cstdlib>
#include <functional>
#include <stdexcept>

#include "transport/fabric.h"

namespace ep::test {

using ProxyMaker = std::function<std::unique_ptr<Proxy>(int rank, const Port&)>;

// The setting's value, or else the usual one.
inline std::string setting(const char* name, const char* usual) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : usual;
}

// An empty address stands for an InfiniBand port's own.
inline Offer find_offer(const std::string& provider) {
  const std::string address = setting("EP_TEST_ADDRESS", "127.0.0.1");
  if (provider == kTcpProvider) return {provider, "lo", address};
  const std::vector<Offer> offers = ep_fabric()->offers();
  for (const Offer& offer : offers) {
    if (offer.provider == provider && offer.address == address) return offer;
  }
  std::string message = "libfabric lacks the provider or address to test on. It offers:";
  for (const Offer& offer : offers) message += "\n  " + offer.provider + " at " + offer.address;
  throw std::runtime_error(message);
}

// TCP on loopback, unless EP_TEST_PROVIDER and EP_TEST_ADDRESS name something else.
inline Offer test_offer() { return find_offer(setting("EP_TEST_PROVIDER", kTcpProvider)); }

// Several endpoints on one device stand for as many NICs.
inline ProxyMaker over_network(int nics = 1, const Offer& offer = test_offer()) {
  return [offers = std::vector(nics, offer)](int, const Port& port) {
    return ep_fabric()->create_proxy(offers, port);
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
