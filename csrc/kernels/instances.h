// Instantiates the kernels. Each platform includes this once, in a file for its own compiler.
#pragma once

#include "kernels/set.h"

namespace ep {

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
