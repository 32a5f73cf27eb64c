// The kernels that a back end was built with. `instances.h` has the lists.
#pragma once

#include <vector>

#include "exchange/endpoint.h"
#include "kernels/context.h"
#include "platform/runtime.h"

namespace ep {

struct KernelSet {
  KernelShape shape;
  platform::Kernel<Launch<PlanArgs>> plan;
  platform::Kernel<Launch<DispatchArgs>> dispatch;
  platform::Kernel<Launch<CombineArgs>> stage;
  platform::Kernel<Launch<CombineArgs>> combine;
};

const std::vector<KernelSet>& kernel_table();

}  // namespace ep
