// The grouped product's kernel: one block to a multiprocessor, for as long as there are tiles.
#pragma once

#include "gemm/wgmma/loader.h"
#include "gemm/wgmma/multiplier.h"
#include "gemm/wgmma/writer.h"

namespace ep::wgmma {

// The form is a number here, since nvcc 13.0 cannot write the host's stub for an enumerator.
template <int kFormNumber, class T>
__global__ __launch_bounds__(kThreads, 1) void multiply_groups(EP_PARAMETERS Params params) {
  constexpr Form kForm{kFormNumber};
  extern __shared__ Mailboxes shared[];
  Mailboxes& mailboxes = shared[0];
  const int thread = threadIdx.x;
  const int lane = thread % 32;
  const int warp = platform::warp_shuffle(thread / 32, 0);  // so the compiler sees it is uniform

  if (thread < kMostStages) {
    mailboxes.loaded[thread].initialize(Loader<kForm>::kArrivals);
    mailboxes.consumed[thread].initialize(kMultiplierWarps * params.traits.cluster);
  }
  if (thread < sizeof(mailboxes.drawn) / 8) mailboxes.drawn[thread] = 0;
  if (thread == 0) {
    mailboxes.summed.initialize(kMultiplierWarps);
    mailboxes.written.initialize(kWriterWarps);
    platform::prefetch(params.weights);
  }
  platform::publish_barriers();
  platform::cluster_barrier();

  if (warp < kMultiplierWarps) {
    Multiplier<kForm, T>(params, mailboxes, warp, lane).run();
  } else if (warp == kMultiplierWarps) {
    Loader<kForm>(params, mailboxes, lane).run();
  } else {
    Writer<kForm, T>(params, mailboxes, thread - 32 * (kMultiplierWarps + 1)).run();
  }
  platform::relaxed_cluster_barrier();  // the other block may still arrive at this one's barriers
}

}  // namespace ep::wgmma
