// The part of an endpoint that exists only with several nodes: its staging buffers, and their
// tables.
#pragma once

#include "kernels/network/state.h"
#include "platform/runtime.h"
#include "protocol/topology.h"
#include "runtime/endpoint.h"

namespace ep {

inline int count_nodes(const EndpointConfig& config) {
  return config.nodes.empty() ? 1 : std::ranges::max(config.nodes) + 1;
}

class NetworkSide {
 public:
  // The mailbox holds the flags for peers that have gone.
  NetworkSide(const EndpointConfig&, int row_bytes, std::shared_ptr<void> mailbox);

  static size_t bytes(const EndpointConfig&, int row_bytes);

  // Whether a staging buffer holds one token of that layer.
  bool holds(const LayerConfig&, int ranks, int row_bytes) const;

  Network* on_device() const { return network_.data(); }
  const Port& port() const { return port_; }

  // As it was made, for a new proxy.
  void restart();

  // Enough rounds to use all staging buffers, unless their writes would be too short to be worth
  // it.
  int round_tokens(const PacketLayout&, int tokens) const;

 private:
  platform::DeviceArray<Network> network_;
  platform::DeviceArray<SendState> send_states_;
  platform::DeviceArray<Workspace> workspaces_;
  Port port_;
  std::unique_ptr<Network> at_first_;
};

}  // namespace ep
