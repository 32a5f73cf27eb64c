// The kernels that a back end was built with.
#pragma once

#include <utility>
#include <vector>

#include "kernels/context.h"
#include "platform/runtime.h"
#include "runtime/endpoint.h"

namespace ep {

template <int... kValues>
using Values = std::integer_sequence<int, kValues...>;

using ListedRanks = Values<2, 4, 8>;
using ListedHidden = Values<2048, 2560, 4096, 5120, 7168, 8192>;
using ListedNodes = Values<2, 3, 4, 8, 16, 18, 20>;

using DispatchStep = platform::Kernel<Launch<DispatchArgs>>;
using CombineStep = platform::Kernel<Launch<CombineArgs>>;

struct CombineSteps {
  CombineStep stage;
  CombineStep sum;
  CombineStep chunks{};
  CombineStep stage_inline{};
  CombineStep inline_sums{};
};

struct ReplicaKernels {
  DispatchStep choose;
  DispatchStep assign;
  platform::Kernel<Launch<ReplicaArgs>> steps[3];  // by ReplicaStep
};

struct LowLatencyKernels {
  DispatchStep post{};
  DispatchStep post_scaled{};
  DispatchStep collect{};
  CombineSteps combine{};
  CombineSteps exact_combine{};
};

// Several nodes leave the kernels of one-pass and overlapped calls empty. One node leaves empty the
// kernels for inline tokens, and the chunks of calls that cannot overflow.
struct KernelSet {
  KernelShape shape;
  DispatchStep plan;
  DispatchStep plan_inline{};
  DispatchStep plan_inline_scaled{};
  DispatchStep send;
  DispatchStep send_scaled;
  DispatchStep send_metadata{};
  DispatchStep send_metadata_scaled{};
  DispatchStep post{};
  DispatchStep post_scaled{};
  DispatchStep post_again;
  DispatchStep collect{};
  DispatchStep collect_scaled{};
  DispatchStep collect_again{};
  DispatchStep collect_weighted;
  DispatchStep unpack_survivors;
  DispatchStep chunks{};
  platform::Kernel<RowTransfer> move_rows;
  platform::Kernel<HostCopy*> host_copy;
  CombineSteps combine;
  CombineSteps exact_combine;
  CombineSteps packed_combine;
  ReplicaKernels replicas;
  LowLatencyKernels low_latency{};
};

const std::vector<KernelSet>& kernel_table();
void add_network_kernels(std::vector<KernelSet>&);

}  // namespace ep
