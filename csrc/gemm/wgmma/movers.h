// A GEMM's blocks also move the rows of its transfer. A few of them start with that and join the
// GEMM when it is done, and the others help with what is left when the tiles have run out.
//
// Roles go by the order in which clusters start. The first ones bring rows and the last ones send
// them, so no block ever waits for one that has yet to start.
#pragma once

#include "gemm/wgmma/block.h"
#include "kernels/row_mover.h"

namespace ep::wgmma {

// A block has few warps and many registers, so each warp keeps 8 to 12 KiB in flight.
template <class T>
struct SeveralAtOnce {
  static constexpr int kRows = 3;

  template <bool kWeighted>
  EP_DEVICE static void copy(const Team& team, const RowCopy (&copies)[kRows], int bytes) {
    each(team.lane() * kVectorBytes, bytes, kPassBytes, [&](int at) {
      Vector values[kRows][kLoads];
      EP_UNROLL
      for (int i = 0; i < kRows; ++i)
        load(values[i], copies[i].source, at, copies[i].count != 0 ? bytes : 0);
      EP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        each(0, copies[i].count, 1, [&](int number) {
          store(copies[i].destinations[number], at, bytes, [&](int load) {
            if (!kWeighted) return values[i][load];
            Sums sums;
            sums.template add<true>(values[i][load].words, copies[i].weight);
            return sums.vector();
          });
        });
      }
    });
  }

  EP_DEVICE static void sum(const Team& team, const MoverList& list, int bytes) {
    each(team.lane() * kVectorBytes, bytes, kPassBytes, [&](int at) {
      Sums sums[kLoads];
      each(0, list.count(), 2, [&](int first) {
        const bool has_two = first + 1 < list.count();
        Vector values[2][kLoads];
        load(values[0], list.rows()[first], at, bytes);
        load(values[1], list.rows()[first + has_two], at, has_two ? bytes : 0);
        EP_UNROLL
        for (int i = 0; i < 2 && (i == 0 || has_two); ++i) {
          const float weight = list.weights()[first + i];
          EP_UNROLL
          for (int load = 0; load < kLoads; ++load)
            sums[load].template add<true>(values[i][load].words, weight);
        }
      });
      store(list.far(), at, bytes, [&](int load) { return sums[load].vector(); });
    });
  }

 private:
  using Vector = platform::Vector;
  using Sums = platform::Accumulator<T, 4, false>;
  static constexpr int kLoads = 8;
  static constexpr int kVectorBytes = platform::kVectorBytes;
  static constexpr int kPassBytes = kLoads * platform::kWarpBytes;

  EP_DEVICE static void load(Vector (&values)[kLoads], const char* row, int at, int bytes) {
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const int own = at + load * platform::kWarpBytes;
      values[load] = platform::load_vector_if(own < bytes, row + at + load * platform::kWarpBytes);
    }
  }

  template <class Value>
  EP_DEVICE static void store(char* row, int at, int bytes, Value value) {
    EP_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      if (at + load * platform::kWarpBytes < bytes)
        platform::store_vector(row + at + load * platform::kWarpBytes, value(load));
    }
  }
};

// One thread of the cluster's first block.
EP_DEVICE bool starts_as_mover(const Params& params) {
  const RowTransfer& transfer = params.problem.transfer;
  const int place = platform::atomic_increment(transfer.state->transfers[transfer.number].clusters);
  const int clusters = gridDim.x / params.traits.cluster;
  return (params.problem.signals_rows() ? clusters - 1 - place : place) < params.mover_clusters;
}

// Whole block, while its tile of sums and its stages are not in use.
template <class T>
EP_DEVICE void move_rows(const Params& params, SharedStorage& shared, int warp) {
  constexpr int kListsBytes = 8 << 10;
  const Team team;
  char* const lists = reinterpret_cast<char*>(&shared + 1) + warp * kListsBytes;
  const int blocks = larger(params.mover_clusters, 1) * params.traits.cluster;
  RowMover<T, SeveralAtOnce<T>>(team, params.problem.transfer, lists, kListsBytes)
      .run(blocks * (kThreads / 32));
}

}  // namespace ep::wgmma
