// Instantiates the kernels. Each platform includes this once, in a file for its own compiler.
#pragma once

#include <utility>

#include "kernels/combine.h"
#include "kernels/dispatch.h"
#include "kernels/plan.h"
#include "kernels/table.h"

namespace ep {

template <int... kValues>
using Values = std::integer_sequence<int, kValues...>;

using ListedRanks = Values<2, 4, 8>;
using ListedHidden = Values<2048, 2560, 4096, 5120, 7168, 8192>;

template <class T, int kRanks, int kHidden>
KernelSet make_kernels() {
  return {{kRanks, kDTypeOf<T>, kHidden},
          platform::kernel_of<PlanKernel<kRanks>>(),
          platform::kernel_of<DispatchKernel<kRanks, kHidden* int(sizeof(T))>>(),
          platform::kernel_of<StageKernel<T, kHidden>>(),
          platform::kernel_of<CombineKernel<kRanks, T, kHidden>>()};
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
    return kernels;
  }();
  return table;
}

}  // namespace ep
