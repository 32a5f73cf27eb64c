// A short table, since sanitizers compile slowly.
#include "kernels/network/set.h"
#include "kernels/set.h"

namespace ep {

const std::vector<KernelSet>& kernel_table() {
  static const std::vector<KernelSet> table{make_kernels<float, 0, 0>(),
                                            make_kernels<BFloat16, 4, 2048>(),
                                            make_network_kernels<float, 0>()};
  return table;
}

}  // namespace ep
