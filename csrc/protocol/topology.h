// Which ranks form a node, and the links between nodes.
//
// A rank reaches another node through one gateway there: the rank of its own index, or of that
// index wrapped around if the node is smaller. It is then one of the gateway's sources.
#pragma once

#include <algorithm>
#include <vector>

#include "transport/port.h"

namespace ep {

class Topology {
 public:
  // Each rank's node, numbered from 0 without gaps. A node's ranks need not be neighbours.
  explicit Topology(std::vector<int32_t> nodes) : nodes_(std::move(nodes)) {
    for (int rank = 0; rank < ranks(); ++rank) {
      members_.resize(std::max<size_t>(members_.size(), node_of(rank) + 1));
      indices_.push_back(int(members_[node_of(rank)].size()));
      members_[node_of(rank)].push_back(rank);
    }
  }

  int ranks() const { return int(nodes_.size()); }
  int nodes() const { return int(members_.size()); }
  int node_of(int rank) const { return nodes_[rank]; }
  const std::vector<int32_t>& members(int node) const { return members_[node]; }

  // On its own node a rank is its own gateway.
  int gateway(int source, int node) const {
    return members_[node][indices_[source] % members_[node].size()];
  }

  std::vector<int32_t> sources(int rank) const {
    std::vector<int32_t> found;
    for (int source = 0; source < ranks(); ++source) {
      if (source != rank && gateway(source, node_of(rank)) == rank) found.push_back(source);
    }
    return found;
  }

  // A rank's links are first those to its gateways, by node, and then those to its sources.
  int outward_link(int source, int node) const { return node - (node > node_of(source)); }

  std::vector<LinkEnd> links(int rank) const {
    std::vector<LinkEnd> ends;
    for (int node = 0; node < nodes(); ++node) {
      if (node == node_of(rank)) continue;
      const int peer = gateway(rank, node);
      const std::vector<int32_t> all = sources(peer);
      ends.push_back({peer, nodes() - 1 + int(std::ranges::find(all, rank) - all.begin()), true});
    }
    for (const int source : sources(rank)) {
      ends.push_back({source, outward_link(source, node_of(rank)), false});
    }
    return ends;
  }

  int most_links() const {
    size_t most = 0;
    for (int rank = 0; rank < ranks(); ++rank) most = std::max(most, sources(rank).size());
    return nodes() - 1 + int(most);
  }

 private:
  std::vector<int32_t> nodes_;
  std::vector<int> indices_;  // within their nodes
  std::vector<std::vector<int32_t>> members_;
};

}  // namespace ep
