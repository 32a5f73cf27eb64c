// Chooses the kernels of one call, and launches them.
#pragma once

#include <algorithm>

#include "runtime/layer.h"
#include "runtime/low_latency.h"
#include "runtime/network_side.h"
#include "runtime/scratch.h"
#include "runtime/shares.h"

namespace ep {

class Launcher {
 public:
  // `network` is null within one node.
  Launcher(platform::Queue& queue, const Layer& layer, const Context& context,
           const NetworkSide* network, int blocks)
      : queue_(queue), layer_(layer), context_(context), network_(network), blocks_(blocks) {}

  void plan(const DispatchArgs& args) const {
    const int blocks = plan_blocks(context_, args, blocks_);
    Launch<DispatchArgs> launch{context_, args, planned_shares(context_, args, blocks)};
    launch.args.space.tokens = std::max(args.tokens, args.space.tokens);
    queue_.launch(layer_.kernels.plan, launch, blocks);
  }

  void balance(const DispatchArgs& args) const {
    const int blocks = plan_blocks(context_, args, blocks_);
    Launch<DispatchArgs> launch{context_, args, planned_shares(context_, args, blocks)};
    launch.args.rank_counts = nullptr;
    launch.args.overlaps = false;
    queue_.launch(layer_.kernels.replicas.choose, launch, blocks);
    queue_.launch(layer_.kernels.replicas.assign, launch, blocks);
  }

  void dispatch(const DispatchArgs& args) const {
    network_ ? dispatch_across_nodes(args) : dispatch_within_node(args);
  }

  void combine(const CombineArgs& args) const {
    const bool stages = args.stages_rows(context_.exact) || args.stages_values(context_.exact);
    const CombineSteps& steps = args.packs_sums ? layer_.kernels.packed_combine : layer_.combine;
    Launch<CombineArgs> launch{context_, args};
    if (context_.can_overflow()) fit_to_scratch(context_, launch.args);
    const bool is_inline = network_ && goes_inline(launch.args);
    if (network_) choose_rounds(launch, args.tokens, is_inline);
    const CombineSteps& quick = layer_.low_latency_combine;
    const int stagers = stages ? blocks_ : 1;
    if (const auto shares = low_latency::stage_shares(context_, launch.args, stagers)) {
      queue_.launch(quick.stage, {context_, launch.args, *shares}, stagers);
    } else {
      launch.shares.round_size =
          round_size(context_, args.capacity.arrivals, blocks_, kLeastArrivals);
      queue_.launch(is_inline ? steps.stage_inline : steps.stage, launch, stagers);
    }
    const int blocks = second_kernel_blocks(args);
    if (is_inline && !context_.exact) queue_.launch(steps.inline_sums, launch, blocks);
    if (const auto shares = low_latency::sum_shares(context_, launch.args, blocks)) {
      queue_.launch(quick.sum, {context_, launch.args, *shares}, blocks);
    } else {
      launch.shares.round_size = round_size(context_, args.tokens, blocks, kLeastTokens);
      queue_.launch(steps.sum, launch, blocks);
    }
    if (context_.can_overflow()) launch_chunks(steps.chunks, launch);
  }

 private:
  // The fewest jobs that are worth a round.
  static constexpr int kLeastArrivals = 32;
  static constexpr int kLeastTokens = 16;
  // Weighted rows are cut only once, so each warp needs several.
  static constexpr int kLeastWeightedArrivals = 8 * platform::kBlockWarps;

  void dispatch_within_node(const DispatchArgs& args) const {
    Launch<DispatchArgs> launch{context_, args};
    launch.args.space.tokens = args.tokens;
    const LowLatencyKernels& quick = layer_.kernels.low_latency;
    if (const auto shares = low_latency::post_shares(context_, args, blocks_)) {
      queue_.launch(args.scales.words != 0 ? quick.post_scaled : quick.post,
                    {context_, launch.args, *shares}, blocks_);
    } else if (args.along_route) {
      queue_.launch(layer_.kernels.post_again, launch, args.is_posted() ? blocks_ : 1);
    } else if (args.is_static) {
      launch.shares = posted_shares(context_, args);
      queue_.launch(args.scales.words != 0 ? layer_.kernels.post_scaled : layer_.kernels.post,
                    launch, blocks_);
    } else {
      launch.shares = planned_shares(context_, args, plan_blocks(context_, args, blocks_));
    }
    const int blocks = args.overlaps && args.along_route ? 1 : second_kernel_blocks(args);
    if (const auto shares = low_latency::collect_shares(context_, args, blocks))
      return queue_.launch(quick.collect, {context_, launch.args, *shares}, blocks);
    const int least = args.weighs_rows() ? kLeastWeightedArrivals : kLeastArrivals;
    launch.shares.round_size = round_size(context_, args.capacity.arrivals, blocks, least);
    queue_.launch(transfer_kernel(args), launch, blocks);
    if (!args.is_static && !(args.along_route && args.is_posted())) unpack_survivors(launch);
  }

  // Static calls are planned too, but a small one's tokens cross with its counts.
  void dispatch_across_nodes(const DispatchArgs& args) const {
    Launch<DispatchArgs> launch{context_, args};
    fit_to_scratch(context_, launch.args);
    const bool is_inline = goes_inline(launch.args);
    choose_rounds(launch, args.tokens, is_inline);
    const int planning_blocks = plan_blocks(context_, args, blocks_);
    launch.shares = planned_shares(context_, args, planning_blocks);
    if (args.along_route) {
      queue_.launch(layer_.kernels.post_again, launch, 1);
    } else if (is_inline) {
      const KernelSet& kernels = layer_.kernels;
      queue_.launch(args.scales.words != 0 ? kernels.plan_inline_scaled : kernels.plan_inline,
                    {launch.context, launch.args, posted_shares(context_, args)}, blocks_);
    } else if (args.is_static) {
      queue_.launch(layer_.kernels.plan, launch, planning_blocks);
      launch.args.fresh_plan = true;
    }
    queue_.launch(args.scales.words != 0 ? layer_.kernels.send_scaled : layer_.kernels.send, launch,
                  blocks_);
    if (args.weighs_rows()) {
      launch.shares.round_size =
          round_size(context_, args.capacity.arrivals, blocks_, kLeastWeightedArrivals);
      queue_.launch(layer_.kernels.collect_weighted, launch, blocks_);
    } else {
      unpack_survivors(launch);
    }
    launch_chunks(layer_.kernels.chunks, launch);
  }

  // After a kernel whose senders store the rows.
  void unpack_survivors(const Launch<DispatchArgs>& launch) const {
    if (context_.masks) queue_.launch(layer_.kernels.unpack_survivors, launch, blocks_);
  }

  // A static call's host never learns whether it overflows, so the kernel decides.
  template <class Args>
  void launch_chunks(platform::Kernel<Launch<Args>> kernel, Launch<Args>& launch) const {
    if (!may_need_chunks(context_, launch.args)) return;
    fit_to_chunks(context_, launch.args);
    const int chunk = launch.args.space.chunk;
    if (network_) choose_rounds(launch, std::min(launch.args.tokens, chunk));
    launch.shares.round_size =
        round_size(context_, context_.ranks * chunk, blocks_, kLeastArrivals);
    queue_.launch(kernel, launch, blocks_);
  }

  // Each rank chooses for itself, and its header tells its gateways. Tokens that may have to go in
  // chunks stay, or they would cross twice.
  bool may_go_inline(const TransferArgs& args) const {
    return args.is_static && args.status == Status::kOk && !context_.masks &&
           args.capacity.arrivals <= args.space.arrivals;
  }
  bool goes_inline(const DispatchArgs& args) const {
    return may_go_inline(args) && !args.along_route &&
           network_->fits_inline(PacketLayout::of(context_, args), args.tokens,
                                 context_.max_tokens);
  }
  bool goes_inline(const CombineArgs& args) const {
    return may_go_inline(args) &&
           network_->fits_inline(PacketLayout::of(context_, args), args.tokens, context_.max_tokens,
                                 args.may_send_sums(context_.exact));
  }

  template <class Args>
  void choose_rounds(Launch<Args>& launch, int tokens, bool at_once = false) const {
    const PacketLayout form = PacketLayout::of(context_, launch.args);
    launch.context.round_tokens =
        at_once ? std::max(tokens, 1) : network_->round_tokens(form, tokens);
  }

  // A short call gains more from starting every block early than from one more block.
  int second_kernel_blocks(const TransferArgs& args) const {
    constexpr int kEnoughToSpareOne = 12;
    constexpr int64_t kShortBytes = 64 << 20;
    const bool is_short =
        args.is_static && int64_t{args.capacity.arrivals} * context_.row_bytes <= kShortBytes;
    return blocks_ - (is_short && queue_.starts_early() && blocks_ >= kEnoughToSpareOne);
  }

  DispatchStep transfer_kernel(const DispatchArgs& args) const {
    if (args.overlaps && !args.is_static && !args.along_route) {
      return args.scales.words != 0 ? layer_.kernels.send_metadata_scaled
                                    : layer_.kernels.send_metadata;
    }
    if (!args.is_posted())
      return args.scales.words != 0 ? layer_.kernels.send_scaled : layer_.kernels.send;
    if (!args.along_route)
      return args.scales.words != 0 ? layer_.kernels.collect_scaled : layer_.kernels.collect;
    return args.weighted ? layer_.kernels.collect_weighted : layer_.kernels.collect_again;
  }

  platform::Queue& queue_;
  const Layer& layer_;
  const Context context_;
  const NetworkSide* const network_;
  const int blocks_;
};

}  // namespace ep
