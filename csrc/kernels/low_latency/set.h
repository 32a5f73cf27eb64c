// The low-latency kernels: the one-pass protocol for small batches, in few instructions.
// docs/maintainers/protocol.md says which calls get them.
#pragma once

#include "kernels/table.h"

#ifndef EP_PLATFORM_HOST
#include "kernels/low_latency/collect.h"
#include "kernels/low_latency/combine.h"
#include "kernels/low_latency/post.h"
#endif

namespace ep::low_latency {

// They give lanes to peers and to slots, and the host has only one lane.
template <class T, int kRanks>
LowLatencyKernels make_kernels() {
#ifdef EP_PLATFORM_HOST
  return {};
#else
  using platform::kernel_of;
  return {kernel_of<PostKernel<kRanks>>(),
          kernel_of<PostKernel<0, T>>(),
          kernel_of<CollectKernel>(),
          {kernel_of<StageKernel<T>>(), kernel_of<CombineKernel<T, false>>()},
          {kernel_of<StageKernel<T>>(), kernel_of<CombineKernel<T, true>>()}};
#endif
}

}  // namespace ep::low_latency
