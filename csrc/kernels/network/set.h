// The kernels for one number of nodes.
#pragma once

#include "kernels/dispatch.h"
#include "kernels/network/windows.h"
#include "kernels/table.h"

namespace ep {

template <class T, int kNodes>
KernelSet make_network_kernels() {
  using platform::kernel_of;
  return {
      .shape = {0, kDTypeOf<T>, 0, kNodes},
      .plan = kernel_of<PlanKernel<0, 0>>(),
      .send = kernel_of<DispatchKernel<NetworkTransfer<kNodes>>>(),
      .send_scaled = kernel_of<DispatchKernel<NetworkTransfer<0, T>>>(),
      .post_again = kernel_of<RepostKernel<void, 0>>(),
      .collect_weighted = kernel_of<CollectKernel<StagedArrivals, Payload::kWeighted, 0, T>>(),
      .windows = kernel_of<DispatchWindowsKernel<T>>(),
      .combine = {kernel_of<StageKernel<T, 0, 0>>(), kernel_of<NetworkCombineKernel<kNodes, T>>(),
                  kernel_of<CombineWindowsKernel<T, NetworkWindow<T, false>>>()},
      .exact_combine = {kernel_of<StageKernel<void, 0, 0>>(),
                        kernel_of<NetworkCombineKernel<0, T, true>>(),
                        kernel_of<CombineWindowsKernel<void, NetworkWindow<T, true>>>()}};
}

}  // namespace ep
