// One call's tokens and routing on all ranks, and what must come of them. Every value is a small
// integer times a power of two, so sums are exact in any order.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "protocol/topology.h"

namespace ep::test {

struct Shape {
  std::vector<int32_t> nodes;
  int experts;
  int top_k;
  int hidden;
  int most_tokens;

  int ranks() const { return int(nodes.size()); }
  // Experts are dealt out in turn.
  int rank_of(int expert) const { return expert % ranks(); }
  int local_number(int expert) const { return expert / ranks(); }
  int experts_on(int rank) const { return (experts - rank + ranks() - 1) / ranks(); }
};

struct Origin {
  int rank;
  int token;
  int slot;  // -1 for a whole token
};

class Workload {
 public:
  // Unless it is `full`, ranks have any number of tokens, and some slots are skipped.
  Workload(const Shape& shape, int seed, bool full = false) : shape_(shape), seed_(seed) {
    std::mt19937 random(seed);
    for (int rank = 0; rank < shape.ranks(); ++rank) {
      const int some = random() % 8 == 0 ? 0 : random() % (shape.most_tokens + 1);
      const int slots = (full ? shape.most_tokens : some) * shape.top_k;
      ids.emplace_back();
      weights.emplace_back();
      for (int slot = 0; slot < slots; ++slot) {
        ids[rank].push_back(!full && random() % 8 == 0 ? -1 : int(random() % shape.experts));
        weights[rank].push_back(float(1 << random() % 3) / 2);
      }
    }
  }

  int tokens(int rank) const { return int(ids[rank].size()) / shape_.top_k; }
  int expert(Origin at) const { return ids[at.rank][at.token * shape_.top_k + at.slot]; }
  float weight(Origin at) const { return weights[at.rank][at.token * shape_.top_k + at.slot]; }
  bool goes_to(Origin at, int rank) const {
    return expert(at) >= 0 && shape_.rank_of(expert(at)) == rank;
  }

  // No two tokens have the same row.
  float value(int rank, int token, int column) const {
    const int parts[] = {rank, token, seed_};
    return float(parts[column % 3] + column % 61);
  }
  // What an expert multiplies its rows by.
  static float factor(int expert) { return float(1 + expert % 5); }

  float combined(int rank, int token, int column) const {
    float scale = 0;
    for (Origin at{rank, token, 0}; at.slot < shape_.top_k; ++at.slot) {
      if (expert(at) >= 0) scale += weight(at) * factor(expert(at));
    }
    return scale * value(rank, token, column);
  }

  // A rank's rows in expert layout.
  std::vector<Origin> slots_on(int rank) const {
    std::vector<Origin> found;
    each_slot([&](Origin at) {
      if (goes_to(at, rank)) found.push_back(at);
    });
    std::ranges::stable_sort(found, {}, [&](Origin at) { return expert(at); });
    return found;
  }

  // And in rank layout.
  std::vector<Origin> tokens_on(int rank) const {
    std::vector<Origin> found;
    each_slot([&](Origin at) {
      if (!goes_to(at, rank)) return;
      if (!found.empty() && found.back().rank == at.rank && found.back().token == at.token) return;
      found.push_back({at.rank, at.token, -1});
    });
    return found;
  }

  // The rows that each rank must put on the network.
  struct Crossings {
    uint64_t sent = 0;            // one for each of its tokens and other node
    uint64_t answered = 0;        // the same, of its sources
    uint64_t answered_slots = 0;  // in an exact combine
  };
  std::vector<Crossings> crossings() const {
    const Topology topology(shape_.nodes);
    std::vector<Crossings> by_rank(shape_.ranks());
    std::vector<bool> visited;
    each_slot([&](Origin at) {
      if (at.slot == 0) visited.assign(topology.nodes(), false);
      if (expert(at) < 0) return;
      const int node = topology.node_of(shape_.rank_of(expert(at)));
      if (node == topology.node_of(at.rank)) return;
      Crossings& gateway = by_rank[topology.gateway(at.rank, node)];
      ++gateway.answered_slots;
      if (visited[node]) return;
      visited[node] = true;
      ++gateway.answered;
      ++by_rank[at.rank].sent;
    });
    return by_rank;
  }

  std::vector<std::vector<int32_t>> ids;
  std::vector<std::vector<float>> weights;

 private:
  template <class Step>
  void each_slot(Step step) const {
    for (int rank = 0; rank < shape_.ranks(); ++rank) {
      for (int slot = 0; slot < std::ssize(ids[rank]); ++slot) {
        step(Origin{rank, slot / shape_.top_k, slot % shape_.top_k});
      }
    }
  }

  const Shape shape_;
  const int seed_;
};

}  // namespace ep::test
