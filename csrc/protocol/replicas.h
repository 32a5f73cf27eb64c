// Replicas: copies of busy experts on idler ranks of their node, for one pass.
//
// A layer with replicas has a few more experts on each rank, its "slots", after the rank's own.
// Among the layer's ids they follow all real experts, rank by rank.
#pragma once

#include "protocol/route.h"
#include "runtime/segment.h"

namespace ep {

// What a slot holds. An expert's rows are numbered in the order of their ranks and tokens.
struct alignas(16) Replica {
  int32_t owner = -1;  // the rank of its expert, or -1 if it is unused
  int32_t expert = 0;  // local number there
  int32_t first_row = 0;
  int32_t rows = 0;
};

inline constexpr int kMostRanksWithReplicas = 128;  // in a node
inline constexpr int kMostSlots = 64;               // of a rank

struct Balancing {
  int32_t slots = 0;            // of each rank
  int32_t least_rows = 0;       // that pay for a replica
  Replica* replicas = nullptr;  // [R, slots]
  int32_t* ids = nullptr;       // [T, K]; gets the ids of the experts and slots that compute
};

// Moves rows from the busiest rank to the idlest, for as long as that pays. All ranks find the
// same.
struct ReplicaPlanner {
  Balancing balancing;
  int ranks;
  const int32_t* first_expert;  // [R + 1], slots included
  int32_t* rows;                // of each expert; left with those that its owner computes
  int32_t* loads;               // [R]; gets each rank's rows

  // For the ranks of one node.
  template <class IsMember>
  EP_ANYWHERE void run(IsMember is_member) const {
    int64_t total = 0, members = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      if (!is_member(rank)) continue;
      loads[rank] = 0;
      for (int at = first_expert[rank]; at < first_expert[rank + 1]; ++at) loads[rank] += rows[at];
      total += loads[rank], ++members;
    }
    const int mean = int(ceil_div(total, members));
    for (;;) {
      int busiest = -1, idlest = -1;
      for (int rank = 0; rank < ranks; ++rank) {
        if (!is_member(rank)) continue;
        if (busiest < 0 || loads[rank] > loads[busiest]) busiest = rank;
        if (free_slot(rank) != nullptr && (idlest < 0 || loads[rank] < loads[idlest]))
          idlest = rank;
      }
      if (idlest < 0 || loads[busiest] - mean <= mean / kTolerance) return;
      int largest = first_expert[busiest];
      for (int at = largest; at < first_expert[busiest + 1]; ++at) {
        if (rows[at] > rows[largest]) largest = at;
      }
      const int moved =
          smaller(rows[largest], smaller(loads[busiest] - mean, mean - loads[idlest]));
      if (moved < larger(balancing.least_rows, 1)) return;
      rows[largest] -= moved, loads[busiest] -= moved, loads[idlest] += moved;
      *free_slot(idlest) = {busiest, largest - first_expert[busiest], rows[largest], moved};
    }
  }

  static constexpr int kTolerance = 50;  // a rank may exceed the mean by this part of it

  EP_ANYWHERE Replica* free_slot(int rank) const {
    Replica* const own = balancing.replicas + rank * balancing.slots;
    for (int slot = 0; slot < balancing.slots; ++slot) {
      if (own[slot].owner < 0) return own + slot;
    }
    return nullptr;
  }
};

enum class ReplicaStep : int32_t { kSendWeights, kAwaitWeights, kAddGradients };

inline constexpr int kMostReplicaParts = 8;

// Between a pass's dispatch and its combine, or for the gradients after that.
struct ReplicaArgs {
  // A tensor with an entry for each of this rank's experts, and where the slots' entries lie in
  // each rank's memory for replicas.
  struct Part {
    char* own;
    int64_t entry_bytes;
    int64_t offset;
  };

  uint16_t layer = 0;
  int32_t slots = 0;
  const Plan* plan = nullptr;
  const Replica* replicas = nullptr;
  const Address* memories = nullptr;  // [R]
  Part parts[kMostReplicaParts] = {};
  int32_t part_count = 0;
  float link_ticks = 0;  // that a byte takes to cross, if links are being modelled
};

}  // namespace ep
