// The grouped GEMM's kernel: one block to an SM, for as long as there are tiles.
#pragma once

#include "gemm/wgmma/epilogue.h"
#include "gemm/wgmma/fp8_main_loop.h"
#include "gemm/wgmma/main_loop.h"
#include "gemm/wgmma/movers.h"
#include "gemm/wgmma/producer.h"

namespace ep::wgmma {

// Values that all roles share would be spilled for all, since one has few registers. These are
// each role's own, and the compiler sees that they are the same in all lanes.
EP_DEVICE int own_warp() { return platform::warp_max(platform::opaque(threadIdx.x) / 32); }
EP_DEVICE int own_lane() { return platform::warp_shuffle(threadIdx.x, threadIdx.x % 32) % 32; }
EP_DEVICE SharedStorage& anew(SharedStorage& shared) {
  return platform::shared_at<SharedStorage>(
      platform::warp_max(platform::opaque(platform::shared_address(&shared))));
}

// Whole cluster.
template <Form kForm>
EP_DEVICE void start_pipeline(const Params& params, SharedStorage& shared, bool is_again) {
  const int thread = threadIdx.x;
  const auto start = [&](platform::Barrier& barrier, int arrivals) {
    if (is_again) barrier.invalidate();
    barrier.initialize(arrivals);
  };
  if (thread < kMostStages) {
    start(shared.full[thread], Producer<kForm>::kArrivals);
    start(shared.empty[thread], kMainLoopWarps * params.traits.cluster);
  }
  if (thread < sizeof(shared.drawn) / 8) shared.drawn[thread] = 0;
  if (thread == 0) {
    start(shared.epilogue_full, kMainLoopWarps);
    start(shared.epilogue_empty, kEpilogueWarps);
    if constexpr (kForm == Form::kFp8) {
      for (platform::Barrier& barrier : shared.exponents_full) start(barrier, kEpilogueWarps);
    }
    shared.has_paused = shared.resumes = false;
  }
  platform::publish_barriers();
  platform::cluster_barrier();
}

// Whole block. Dequantised weights and FP8's second set of sums need registers of the other warps.
template <Form kForm, class T>
EP_DEVICE void multiply(const Params& params, SharedStorage& shared, bool may_pause) {
  constexpr int kEven = 168;
  constexpr int kMore = !is_quantized(kForm) ? kEven : has_fp8_rows(kForm) ? 208 : 200;
  constexpr int kFewer = 3 * kEven - 2 * kMore;
  if (own_warp() < kMainLoopWarps) {
    platform::resize_registers<kEven, kMore>();
    using Loop = std::conditional_t<has_fp8_rows(kForm), Fp8MainLoop<kForm, T>, MainLoop<kForm, T>>;
    Loop(params, anew(shared), own_warp(), own_lane()).run();
    __syncthreads();
    platform::resize_registers<kMore, kEven>();
  } else {
    platform::resize_registers<kEven, kFewer>();
    const int thread = platform::opaque(threadIdx.x);
    if (own_warp() == kMainLoopWarps) {
      Producer<kForm>(params, anew(shared), own_lane(), may_pause).run();
    } else {
      Epilogue<kForm, T>(params, anew(shared), thread - 32 * (kMainLoopWarps + 1)).run();
    }
    __syncthreads();
    platform::resize_registers<kFewer, kEven>();
  }
}

// The form is a number here, since nvcc 13.0 cannot write the host's stub for an enumerator.
template <int kFormNumber, class T>
__global__ __launch_bounds__(kThreads, 1) void grouped_gemm(EP_PARAMETERS Params params) {
  constexpr Form kForm{kFormNumber};
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const bool has_transfer = params.problem.transfer.state != nullptr;
  if (threadIdx.x == 0) platform::prefetch(params.weights);
  if (threadIdx.x == 32 && has_transfer && platform::place_in_cluster() == 0) {
    platform::await_previous_kernel();
    shared.is_mover = starts_as_mover(params);
  }
  start_pipeline<kForm>(params, shared, false);
  platform::await_previous_kernel();

  // A loop, so that there is one copy of the movers' code.
  bool moves = has_transfer && platform::warp_max(platform::read_in_block(shared.is_mover, 0));
  const bool may_pause = moves && params.problem.signals_rows();
  moves &= !may_pause;
  EP_NO_UNROLL
  for (bool is_pause = false, is_done = false;;) {
    if (moves) move_rows<T>(params, shared, own_warp(), is_pause);
    if (is_done) break;
    if (moves) {
      platform::fence_shared_for_copies();
      platform::cluster_barrier();
      if (is_pause) start_pipeline<kForm>(params, shared, true);
    }
    multiply<kForm, T>(params, shared, may_pause);
    is_pause = platform::warp_max(shared.has_paused);
    is_done = !is_pause;
    moves = has_transfer && !params.problem.awaits_rows();
  }
  platform::relaxed_cluster_barrier();  // the other block may still arrive at this one's barriers
}

}  // namespace ep::wgmma
