// The grouped GEMM's kernel: one block to an SM, for as long as there are tiles.
#pragma once

#include "gemm/wgmma/epilogue.h"
#include "gemm/wgmma/main_loop.h"
#include "gemm/wgmma/movers.h"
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
    shared.full[thread].initialize(Producer<kForm>::kArrivals);
    shared.empty[thread].initialize(kMainLoopWarps * params.traits.cluster);
  }
  if (thread < sizeof(shared.drawn) / 8) shared.drawn[thread] = 0;
  if (thread == 0) {
    shared.epilogue_full.initialize(kMainLoopWarps);
    shared.epilogue_empty.initialize(kEpilogueWarps);
    if constexpr (kForm == Form::kFp8) {
      for (platform::Barrier& barrier : shared.exponents_full) barrier.initialize(kEpilogueWarps);
    }
    platform::prefetch(params.weights);
  }
  const bool has_transfer = params.problem.transfer.state != nullptr;
  if (thread == 32 && has_transfer && platform::place_in_cluster() == 0)
    shared.is_mover = starts_as_mover(params);
  platform::publish_barriers();
  platform::cluster_barrier();

  // A loop, so that there is one copy of the movers' code.
  bool moves = has_transfer && platform::read_in_block(shared.is_mover, 0);
  EP_NO_UNROLL
  for (bool has_multiplied = false;; has_multiplied = true) {
    if (moves) move_rows<T>(params, shared, warp);
    if (has_multiplied) break;
    if (moves) {
      platform::fence_shared_for_copies();
      platform::cluster_barrier();
    }
    if (warp < kMainLoopWarps) {
      MainLoop<kForm, T>(params, shared, warp, lane).run();
    } else if (warp == kMainLoopWarps) {
      Producer<kForm>(params, shared, lane).run();
    } else {
      Epilogue<kForm, T>(params, shared, thread - 32 * (kMainLoopWarps + 1)).run();
    }
    moves = has_transfer && !moves && !params.problem.awaits_rows();
    if (moves) __syncthreads();
  }
  platform::relaxed_cluster_barrier();  // the other block may still arrive at this one's barriers
}

}  // namespace ep::wgmma
