// The kernels that a back end was built with. `instances.h` has the lists.
#pragma once

#include <vector>

#include "exchange/endpoint.h"
#include "kernels/context.h"
#include "platform/runtime.h"

namespace ep {

using DispatchStep = platform::Kernel<Launch<DispatchArgs>>;
using CombineStep = platform::Kernel<Launch<CombineArgs>>;

struct CombineSteps {
  CombineStep stage;
  CombineStep sum;
};

struct KernelSet {
  KernelShape shape;
  DispatchStep plan;
  DispatchStep send;
  DispatchStep send_scaled;
  DispatchStep post;
  DispatchStep post_scaled;
  DispatchStep post_again;
  DispatchStep collect;
  DispatchStep collect_scaled;
  DispatchStep collect_again;
  DispatchStep collect_weighted;
  CombineSteps combine;
  CombineSteps exact_combine;
};

const std::vector<KernelSet>& kernel_table();

}  // namespace ep
