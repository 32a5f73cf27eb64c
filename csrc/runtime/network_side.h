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

  size_t staging_bytes() const;
  // Starts anew, on those staging buffers or else on pinned ones. Kernels find them through
  // `on_device`, so graphs stay valid.
  Port open_port(std::shared_ptr<const DeviceBuffers>);
  void close_port() { buffers_.reset(); }

  // Whether that many tokens can go with their header, whatever their routing.
  bool fits_inline(const PacketLayout&, int tokens, int max_tokens) const;
  // The same in a combine. `may_send_sums` says whether the call allows them to go too.
  bool fits_inline(const PacketLayout&, int tokens, int max_tokens, bool may_send_sums) const;

  // Enough rounds to use all staging buffers, unless their writes would be too short to be worth
  // it.
  int round_tokens(const PacketLayout&, int tokens) const;

 private:
  int device_;
  platform::DeviceArray<Network> network_;
  platform::DeviceArray<SendState> send_states_;
  platform::DeviceArray<Workspace> workspaces_;
  Port port_;  // without its buffers
  bool gateways_are_sources_ = true;
  std::shared_ptr<const void> buffers_;
  std::unique_ptr<Network> at_first_;
};

}  // namespace ep
