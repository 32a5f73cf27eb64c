// The kernels of one node for one shape.
#pragma once

#include "kernels/chunks.h"
#include "kernels/collect.h"
#include "kernels/combine.h"
#include "kernels/dispatch.h"
#include "kernels/low_latency/set.h"
#include "kernels/plan.h"
#include "kernels/replicas.h"
#include "kernels/row_mover.h"
#include "kernels/table.h"
#include "kernels/unpack_survivors.h"

namespace ep {

template <class T, int kRanks, int kHidden>
KernelSet make_kernels() {
  using platform::kernel_of;
  constexpr int kRowBytes = kHidden * sizeof(T);
  return {.shape = {kRanks, kDTypeOf<T>, kHidden, 1},
          .plan = kernel_of<PlanKernel<kRanks>>(),
          .send = kernel_of<DispatchKernel<NodeTransfer<kRanks, kRowBytes>>>(),
          .send_scaled = kernel_of<DispatchKernel<NodeTransfer<0, 0, T>>>(),
          .send_metadata = kernel_of<DispatchKernel<MetadataTransfer<>>>(),
          .send_metadata_scaled = kernel_of<DispatchKernel<MetadataTransfer<T>>>(),
          .post = kernel_of<PostKernel<kRanks>>(),
          .post_scaled = kernel_of<PostKernel<0, T>>(),
          .post_again = kernel_of<RepostKernel<T>>(),
          .collect = kernel_of<CollectKernel<PostedArrivals, Payload::kPlain, kRowBytes>>(),
          .collect_scaled = kernel_of<CollectKernel<PostedArrivals, Payload::kAny>>(),
          .collect_again = kernel_of<CollectKernel<KnownArrivals, Payload::kAny>>(),
          .collect_weighted = kernel_of<CollectKernel<KnownArrivals, Payload::kWeighted, 0, T>>(),
          .unpack_survivors = kernel_of<UnpackSurvivorsKernel<>>(),
          .move_rows = kernel_of<RowTransferKernel<T>>(),
          .host_copy = kernel_of<HostCopyKernel>(),
          .combine = {kernel_of<StageKernel<T, kRowBytes>>(),
                      kernel_of<CombineKernel<kRanks, T, kHidden>>()},
          .exact_combine = {kernel_of<StageKernel<void, 0>>(),
                            kernel_of<CombineKernel<0, T, 0, true>>(),
                            kernel_of<CombineChunksKernel<void, NodeChunk<T>>>()},
          .packed_combine = {kernel_of<StageKernel<Packed<T>, 0>>(),
                             kernel_of<CombineKernel<0, Packed<T>, 0>>()},
          .replicas = make_replica_kernels<T, 1>(),
          .low_latency = low_latency::make_kernels<T, kRanks>()};
}

}  // namespace ep
