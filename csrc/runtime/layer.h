// A layer shape of an endpoint: its kernels, its tables on the device, and the context of its
// calls.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "kernels/table.h"
#include "platform/runtime.h"

namespace ep {

inline int row_bytes_of(const LayerConfig& config) {
  return config.hidden * element_bytes(kernel_table().at(config.kernel).shape.dtype);
}

// Each expert's rank and local number, and where each rank's experts begin among all.
struct Placement {
  Placement(const LayerConfig& config, int ranks) : first_expert(ranks + 1) {
    for (const int32_t rank : config.placement)
      locations.push_back({rank, first_expert[rank + 1]++});
    for (int rank = 0; rank < ranks; ++rank) first_expert[rank + 1] += first_expert[rank];
  }
  int experts_on(int rank) const { return first_expert[rank + 1] - first_expert[rank]; }

  int most_experts() const {
    int most = 0;
    for (const ExpertLocation& location : locations) most = std::max(most, location.expert + 1);
    return most;
  }

  std::vector<ExpertLocation> locations;
  std::vector<int32_t> first_expert;
};

struct Layer {
  // `common` has all that belongs to the endpoint.
  Layer(int device, const LayerConfig& config, const Context& common)
      : kernels(kernel_table().at(config.kernel)),
        combine(config.exact ? kernels.exact_combine : kernels.combine),
        low_latency_combine(config.exact ? kernels.low_latency.exact_combine
                                         : kernels.low_latency.combine),
        locations(device, config.placement.size()),
        first_expert(device, common.ranks + 1),
        context(common) {
    const int ranks = common.ranks;
    const Placement placement(config, ranks);
    locations.write(0, placement.locations);
    first_expert.write(0, placement.first_expert);
    context.locations = locations.data();
    context.first_expert = first_expert.data();
    context.experts = int(config.placement.size());
    context.local_experts = placement.experts_on(common.rank);
    context.most_local_experts = placement.most_experts();
    context.top_k = config.top_k;
    context.by_top_k = Divisor(config.top_k);
    context.hidden = config.hidden;
    context.row_bytes = row_bytes_of(config);
    context.max_tokens = config.max_tokens;
    context.token_limit = (INT32_MAX - kMaxExperts * kMaxAlign) / (ranks * config.top_k);
    context.exact = config.exact;
    context.landing = Landing::of(ranks, config.top_k, config.exact, common.masks);
    context.posted = PostedLayout::of(config.max_tokens, config.top_k, ranks, common.masks);
    if (!common.masks) return;
    const size_t spare_row = round_up(context.row_bytes, 256);
    context.zeros = zeros.emplace(device, (common.spans_nodes ? 1 : 1 + ranks) * spare_row).data();
    context.discarded_sums = context.zeros + spare_row;
  }

  // Loading a kernel later could wait for one that is itself waiting for a peer.
  void load_kernels(platform::Queue& queue) const {
    for (const DispatchStep& step :
         {kernels.plan, kernels.send, kernels.send_scaled, kernels.send_metadata,
          kernels.send_metadata_scaled, kernels.post, kernels.post_scaled, kernels.post_again,
          kernels.collect, kernels.collect_scaled, kernels.collect_again, kernels.collect_weighted,
          kernels.unpack_survivors, kernels.chunks, kernels.replicas.choose,
          kernels.replicas.assign, kernels.low_latency.post, kernels.low_latency.post_scaled,
          kernels.low_latency.collect}) {
      queue.load(step);
    }
    queue.load(kernels.plan_inline);
    queue.load(kernels.plan_inline_scaled);
    for (const CombineSteps& steps : {combine, kernels.packed_combine, low_latency_combine}) {
      for (const CombineStep& step :
           {steps.stage, steps.sum, steps.chunks, steps.stage_inline, steps.inline_sums})
        queue.load(step);
    }
    queue.load(kernels.move_rows);
    for (const auto& step : kernels.replicas.steps) queue.load(step);
  }

  const KernelSet& kernels;
  const CombineSteps& combine;
  const CombineSteps& low_latency_combine;
  platform::DeviceArray<ExpertLocation> locations;
  platform::DeviceArray<int32_t> first_expert;
  std::optional<platform::DeviceArray<char>> zeros;
  Context context;
};

}  // namespace ep
