// The kernels for one number of nodes.
#pragma once

#include "kernels/dispatch.h"
#include "kernels/network/chunks.h"
#include "kernels/network/inline_sums.h"
#include "kernels/network/inline_tokens.h"
#include "kernels/replicas.h"
#include "kernels/row_mover.h"
#include "kernels/table.h"
#include "kernels/unpack_survivors.h"

namespace ep {

template <class T, int kNodes>
KernelSet make_network_kernels() {
  using platform::kernel_of;
  return {
      .shape = {0, kDTypeOf<T>, 0, kNodes},
      .plan = kernel_of<PlanKernel<0, 0>>(),
      .plan_inline = kernel_of<InlineTokensKernel<>>(),
      .plan_inline_scaled = kernel_of<InlineTokensKernel<T>>(),
      .send = kernel_of<DispatchKernel<NetworkTransfer<kNodes>>>(),
      .send_scaled = kernel_of<DispatchKernel<NetworkTransfer<0, T>>>(),
      .post_again = kernel_of<RepostKernel<void, 0>>(),
      .collect_weighted = kernel_of<CollectKernel<StagedArrivals, Payload::kWeighted, 0, T>>(),
      .unpack_survivors = kernel_of<UnpackSurvivorsKernel<>>(),
      .chunks = kernel_of<DispatchChunksKernel<T>>(),
      .move_rows = kernel_of<RowTransferKernel<T>>(),
      .host_copy = kernel_of<HostCopyKernel>(),
      .combine = {kernel_of<StageKernel<T, 0, 0>>(), kernel_of<NetworkCombineKernel<kNodes, T>>(),
                  kernel_of<CombineChunksKernel<T, NetworkChunk<T, false>>>(),
                  kernel_of<StageKernel<T, 0, 0, InlineRequests<true>>>(),
                  kernel_of<InlineSumsKernel<T>>()},
      .exact_combine = {kernel_of<StageKernel<void, 0, 0>>(),
                        kernel_of<NetworkCombineKernel<0, T, true>>(),
                        kernel_of<CombineChunksKernel<void, NetworkChunk<T, true>>>(),
                        kernel_of<StageKernel<void, 0, 0, InlineRequests<false>>>()},
      .packed_combine =
          {kernel_of<StageKernel<Packed<T>, 0, 0>>(),
           kernel_of<NetworkCombineKernel<0, Packed<T>>>(),
           kernel_of<CombineChunksKernel<Packed<T>, NetworkChunk<Packed<T>, false>>>(),
           kernel_of<StageKernel<Packed<T>, 0, 0, InlineRequests<true>>>(),
           kernel_of<InlineSumsKernel<Packed<T>>>()},
      .replicas = make_replica_kernels<T, 0>()};
}

}  // namespace ep
