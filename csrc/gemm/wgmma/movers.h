// A GEMM's blocks also move the rows of its transfer. A few of them start with that and join the
// GEMM when it is done, or pause the GEMM whenever some of its result can be sent. The others help
// with what is left when the tiles have run out.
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

inline constexpr int kListsBytes = 8 << 10;  // of a warp

EP_DEVICE int mover_warps(const Params& params) {
  return larger(params.mover_clusters, 1) * params.traits.cluster * (kThreads / 32);
}

// One warp.
EP_DEVICE bool has_rows_to_send(const Params& params) {
  const Team team;
  return RowMover<BFloat16>(team, params.problem.transfer, nullptr, kListsBytes)
      .has_ready_rows(mover_warps(params));
}

// Whole block, while its tile of sums and its stages are not in use. In a pause, the first warp
// that finds no rows ready calls the whole cluster back to the GEMM.
template <class T>
EP_DEVICE void move_rows(const Params& params, SharedStorage& shared, int warp, bool is_pause) {
  const Team team;
  char* const lists = reinterpret_cast<char*>(&shared + 1) + warp * kListsBytes;
  RowMover<T, SeveralAtOnce<T>>(team, params.problem.transfer, lists, kListsBytes)
      .run(mover_warps(params), [&](auto has_ready_rows) {
        if (!is_pause) return true;
        const bool resumes = static_cast<volatile uint8_t&>(shared.resumes);
        if (team.ballot(resumes) == 0 && has_ready_rows()) return true;
        if (team.lane() < params.traits.cluster)
          platform::store_in_block(shared.resumes, team.lane(), 1);
        return false;
      });
}

}  // namespace ep::wgmma
