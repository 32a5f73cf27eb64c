// Instantiates the kernels. Each platform includes this once, in a file for its own compiler.
#pragma once

#include "kernels/collect.h"
#include "kernels/combine.h"
#include "kernels/dispatch.h"
#include "kernels/plan.h"
#include "kernels/table.h"

namespace ep {

template <class T, int kRanks, int kHidden>
KernelSet make_kernels() {
  using platform::kernel_of;
  constexpr int kRowBytes = kHidden * sizeof(T);
  return {.shape = {kRanks, kDTypeOf<T>, kHidden, 1},
          .plan = kernel_of<PlanKernel<kRanks>>(),
          .send = kernel_of<DispatchKernel<NodeTransfer<kRanks, kRowBytes>>>(),
          .send_scaled = kernel_of<DispatchKernel<NodeTransfer<0, 0, T>>>(),
          .post = kernel_of<PostKernel<kRanks>>(),
          .post_scaled = kernel_of<PostKernel<0, T>>(),
          .post_again = kernel_of<RepostKernel<T>>(),
          .collect = kernel_of<CollectKernel<PostedArrivals, Payload::kPlain, kRowBytes>>(),
          .collect_scaled = kernel_of<CollectKernel<PostedArrivals, Payload::kAny>>(),
          .collect_again = kernel_of<CollectKernel<KnownArrivals, Payload::kAny>>(),
          .collect_weighted = kernel_of<CollectKernel<KnownArrivals, Payload::kWeighted, 0, T>>(),
          .combine = {kernel_of<StageKernel<T, kRowBytes>>(),
                      kernel_of<CombineKernel<kRanks, T, kHidden>>()},
          .exact_combine = {kernel_of<StageKernel<void, 0>>(),
                            kernel_of<CombineKernel<0, T, 0, true>>()}};
}

template <class T, int kRanks, int... kHidden>
void add_each_hidden(std::vector<KernelSet>& table, Values<kHidden...>) {
  (table.push_back(make_kernels<T, kRanks, kHidden>()), ...);
}

template <class T, int... kRanks>
void add_listed_shapes(std::vector<KernelSet>& table, Values<kRanks...>) {
  (add_each_hidden<T, kRanks>(table, ListedHidden{}), ...);
}

const std::vector<KernelSet>& kernel_table() {
  static const std::vector<KernelSet> table = [] {
    std::vector<KernelSet> kernels{make_kernels<BFloat16, 0, 0>(), make_kernels<float, 0, 0>(),
                                   make_kernels<Float16, 0, 0>()};
    add_listed_shapes<BFloat16>(kernels, ListedRanks{});
    add_listed_shapes<float>(kernels, ListedRanks{});
    add_network_kernels(kernels);
    return kernels;
  }();
  return table;
}

}  // namespace ep
