// Instantiates the kernels for several nodes. Each platform includes this once, apart from the
// others, so that the two compile side by side.
#pragma once

#include "kernels/network/set.h"

namespace ep {

template <class T, int... kNodes>
void add_each_node_count(std::vector<KernelSet>& table, Values<kNodes...>) {
  (table.push_back(make_network_kernels<T, kNodes>()), ...);
}

void add_network_kernels(std::vector<KernelSet>& table) {
  table.insert(table.end(), {make_network_kernels<BFloat16, 0>(), make_network_kernels<float, 0>(),
                             make_network_kernels<Float16, 0>()});
  add_each_node_count<BFloat16>(table, ListedNodes{});
  add_each_node_count<float>(table, ListedNodes{});
}

}  // namespace ep
