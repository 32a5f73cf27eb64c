// The grouped GEMM's kernel: one block to an SM, for as long as there are tiles.
#pragma once

#include "gemm/wgmma/epilogue.h"
#include "gemm/wgmma/main_loop.h"
#include "gemm/wgmma/producer.h"

namespace ep::wgmma {

// The form is a number here, since nvcc 13.0 cannot write the host's stub for an enumerator.
template <int kFormNumber, class T>
__global__ __launch_bounds__(kThreads, 1) void grouped_gemm(EP_PARAMETERS Params params) {
  constexpr Form kForm{kFormNumber};
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const int thread = threadIdx.x;
  const int lane = thread % 32;
  const int warp = platform::warp_shuffle(thread / 32, 0);  // so the compiler sees it is uniform

  if (thread < kMostStages) {
    shared.full[thread].initialize(Producer<kForm>::arrivals(params.problem));
    shared.empty[thread].initialize(kMainLoopWarps * params.traits.cluster);
  }
  if (thread < sizeof(shared.drawn) / 8) shared.drawn[thread] = 0;
  if (thread == 0) {
    shared.epilogue_full.initialize(kMainLoopWarps);
    shared.epilogue_empty.initialize(kEpilogueWarps);
    platform::prefetch(params.weights);
  }
  platform::publish_barriers();
  platform::cluster_barrier();

  if (warp < kMainLoopWarps) {
    MainLoop<kForm, T>(params, shared, warp, lane).run();
    if (params.problem.transfer.state != nullptr) {  // the tile of sums is free now
      const Team team;
      char* const own = reinterpret_cast<char*>(&shared + 1) + warp * kMoverBytes;
      RowMover<T> mover(team, params.problem.transfer, own, gridDim.x * kEpilogueWarps);
      move_rows_until(mover, [] { return false; });
    }
  } else if (warp == kMainLoopWarps) {
    Producer<kForm>(params, shared, lane).run();
  } else {
    Epilogue<kForm, T>(params, shared, thread - 32 * (kMainLoopWarps + 1)).run();
  }
  platform::relaxed_cluster_barrier();  // the other block may still arrive at this one's barriers
}

}  // namespace ep::wgmma
