#include "runtime/platform_endpoint.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <thread>
#include <tuple>
#include <utility>

#include "kernels/table.h"
#include "platform/runtime.h"
#include "runtime/network_side.h"
#include "runtime/scratch.h"
#include "runtime/shares.h"

namespace ep {
namespace {

using platform::DeviceArray;

// The fewest jobs that are worth a round.
constexpr int kLeastArrivals = 32;
constexpr int kLeastTokens = 16;
// Weighted rows are cut only once, so each warp needs several.
constexpr int kLeastWeightedArrivals = 8 * platform::kBlockWarps;

uint64_t load(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
void raise_flag(uint64_t& word) { std::atomic_ref(word).store(1, std::memory_order_release); }

size_t tally_entries(int columns) {
  return size_t(Tallies::rows(kMaxPlanBlocks, tally_warps(columns))) * size_t(columns);
}

int row_bytes_of(const EndpointConfig& config) {
  return config.hidden * element_bytes(kernel_table().at(config.kernel).shape.dtype);
}

// Each expert's rank and local number, and where each rank's experts begin among all.
struct Placement {
  explicit Placement(const EndpointConfig& config) : first_expert(config.ranks + 1) {
    for (const int32_t rank : config.placement) homes.push_back({rank, first_expert[rank + 1]++});
    for (int rank = 0; rank < config.ranks; ++rank) first_expert[rank + 1] += first_expert[rank];
  }
  int experts_on(int rank) const { return first_expert[rank + 1] - first_expert[rank]; }

  int most_experts() const {
    int most = 0;
    for (const Home& home : homes) most = std::max(most, home.expert + 1);
    return most;
  }

  std::vector<Home> homes;
  std::vector<int32_t> first_expert;
};

class PlatformEndpoint final : public Endpoint {
 public:
  PlatformEndpoint(const EndpointConfig& config, const Placement& placement, int columns)
      : kernels_(kernel_table().at(config.kernel)),
        combine_(config.exact ? kernels_.exact_combine : kernels_.combine),
        device_(config.device),
        blocks_(config.blocks),
        local_experts_(placement.experts_on(config.rank)),
        flags_(platform::create_segment(device_, Flags::bytes(config.ranks, columns),
                                        SegmentUse::kFlags)),
        state_(device_, 1),
        segments_(device_, size_t(config.ranks) * kMaxSegments),
        homes_(device_, placement.homes.size()),
        first_expert_(device_, placement.first_expert.size()),
        tallies_(device_, tally_entries(columns)),
        mailbox_memory_(platform::allocate_shared_with_host(
            device_, sizeof(Mailbox) + local_experts_ * sizeof(int32_t))),
        mailbox_(*static_cast<Mailbox*>(mailbox_memory_.get())),
        queue_(device_, blocks_, config.ranks_on_device) {
    homes_.write(0, placement.homes);
    first_expert_.write(0, placement.first_expert);
    attach(config.rank, 0, flags_);
    const int nodes = count_nodes(config);
    if (nodes > 1) network_.emplace(config, row_bytes_of(config), mailbox_memory_);
    const double ticks = config.timeout_seconds * platform::ticks_per_second(device_);
    context_ = {.rank = config.rank,
                .ranks = config.ranks,
                .by_ranks = Divisor(config.ranks),
                .experts = int(placement.homes.size()),
                .local_experts = local_experts_,
                .most_local_experts = placement.most_experts(),
                .top_k = config.top_k,
                .by_top_k = Divisor(config.top_k),
                .hidden = config.hidden,
                .row_bytes = row_bytes_of(config),
                .max_tokens = config.max_tokens,
                .exact = config.exact,
                .timeout_ticks = uint64_t(std::min(ticks, 1e19)),
                .ticket = 0,
                .reported_refusals = 0,
                .state = state_.data(),
                .mailbox = &mailbox_,
                .flags = flags_->data(),
                .segments = segments_.data(),
                .homes = homes_.data(),
                .first_expert = first_expert_.data(),
                .tallies = tallies_.data(),
                .network = network_ ? network_->on_device() : nullptr,
                .nodes = nodes,
                .round_tokens = 1,
                .spans_nodes = nodes > 1};
    // Loading a kernel later could wait for one that is itself waiting for a peer.
    for (const DispatchStep& step :
         {kernels_.plan, kernels_.send, kernels_.send_scaled, kernels_.post, kernels_.post_scaled,
          kernels_.post_again, kernels_.collect, kernels_.collect_scaled, kernels_.collect_again,
          kernels_.collect_weighted, kernels_.windows}) {
      queue_.load(step);
    }
    for (const CombineStep& step : {combine_.stage, combine_.sum, combine_.windows})
      queue_.load(step);
  }

  ~PlatformEndpoint() override { raise_flag(mailbox_.interrupted); }

  std::shared_ptr<Segment> flags() const override { return flags_; }

  void attach(int rank, int number, std::shared_ptr<Segment> segment) override {
    const size_t index = size_t(rank) * kMaxSegments + number;
    segments_.write(index, std::vector<char*>{segment ? segment->data() : nullptr});
    if (!segment && rank != context_.rank && mapped_[index]) mapped_[index]->mark_idle();
    mapped_[index] = std::move(segment);
  }

  Port port() const override { return network_.value().port(); }

  void plan(const DispatchArgs& args, Stream stream, InterruptCheck interrupt) override {
    const int blocks = plan_blocks(context_, args, blocks_);
    const platform::Queue::Call call(queue_, stream, interrupt);
    queue_.launch(kernels_.plan, {context_, args, planned_shares(context_, args, blocks)}, blocks);
  }

  Verdict dispatch(const DispatchArgs& args, Stream stream, InterruptCheck interrupt) override {
    ++context_.ticket;
    const platform::Queue::Call call(queue_, stream, interrupt);
    if (network_) {
      dispatch_across_nodes(args);
    } else {
      dispatch_within_node(args);
    }
    return end_call(args, interrupt);
  }

  Verdict combine(const CombineArgs& args, Stream stream, InterruptCheck interrupt) override {
    ++context_.ticket;
    const bool stages = args.stages_rows(context_.exact) || args.stages_values(context_.exact);
    const platform::Queue::Call call(queue_, stream, interrupt);
    Launch<CombineArgs> launch{context_, args};
    if (context_.can_be_crowded()) fit_to_scratch(context_, launch.args);
    if (network_) choose_rounds(launch, args.tokens);
    launch.shares.round_size = round_size(context_, args.room.arrivals, blocks_, kLeastArrivals);
    queue_.launch(combine_.stage, launch, stages ? blocks_ : 1);
    const int blocks = second_kernel_blocks(args);
    launch.shares.round_size = round_size(context_, args.tokens, blocks, kLeastTokens);
    queue_.launch(combine_.sum, launch, blocks);
    if (context_.can_be_crowded()) launch_windows(combine_.windows, launch);
    return end_call(args, interrupt);
  }

  void synchronize(InterruptCheck interrupt) override {
    wait_until([this] { return queue_.idle(); }, interrupt);
  }

  PlanReport plan_report() const override {
    const Plan& plan = mailbox_.plan;
    PlanReport report{plan.rows, plan.matrix_rows, plan.arrivals, mailbox_.most_tokens,
                      std::nullopt};
    if (plan.bad_slot != kNoBadSlot) report.bad_slot = plan.bad_slot;
    return report;
  }

  std::vector<int32_t> counts() const override {
    return {mailbox_.counts(), mailbox_.counts() + local_experts_};
  }

  std::optional<Failure> failure() const override {
    const auto verdict = Verdict(load(mailbox_.failure));
    if (verdict == Verdict::kGo) return std::nullopt;
    Failure failure{verdict, mailbox_.failed_at, mailbox_.last_meeting, {}, {}, {}};
    for (int rank = 0; rank < context_.ranks; ++rank) {
      if (mailbox_.presence[rank] == Presence::kBlamed) failure.ranks.push_back(rank);
      if (mailbox_.presence[rank] != Presence::kArrived) failure.missing.push_back(rank);
      if (verdict == Verdict::kMismatch) failure.calls.push_back(mailbox_.calls[rank]);
    }
    return failure;
  }

  std::optional<Refusal> take_refusal() override {
    const uint64_t count = load(mailbox_.refused_calls);
    const uint64_t unreported = count - std::exchange(context_.reported_refusals, count);
    if (unreported == 0) return std::nullopt;
    // The oldest entries of the ring may be being overwritten.
    const uint64_t number = count - std::min<uint64_t>(unreported, kKeptRefusals / 2);
    return mailbox_.refusals[number % kKeptRefusals];
  }

  int windows() const override { return int(load(mailbox_.windows)); }

  bool was_captured() const override { return queue_.was_captured(); }

  // After a failure the kernels read only these few tables, which are kept for good.
  void void_graphs() override {
    if (!was_captured()) return;
    State state = state_.read(0);
    state.verdict = Verdict::kInterrupted;
    state_.write(0, {&state, 1});
    new std::tuple(state_, segments_, homes_, first_expert_);
  }

  Traffic traffic() const override { return state_.read(0).traffic; }

  void mark_gone(int rank) override { raise_flag(mailbox_.gone[rank]); }

 private:
  void dispatch_within_node(const DispatchArgs& args) {
    Launch<DispatchArgs> launch{context_, args};
    launch.args.space.tokens = args.tokens;
    if (args.along_route) {
      queue_.launch(kernels_.post_again, launch, args.is_posted() ? blocks_ : 1);
    } else if (args.is_static) {
      launch.shares = posted_shares(context_, args);
      queue_.launch(args.scales.words != 0 ? kernels_.post_scaled : kernels_.post, launch, blocks_);
    } else {
      launch.shares = planned_shares(context_, args, plan_blocks(context_, args, blocks_));
    }
    const int blocks = second_kernel_blocks(args);
    const int least = args.weighs_rows() ? kLeastWeightedArrivals : kLeastArrivals;
    launch.shares.round_size = round_size(context_, args.room.arrivals, blocks, least);
    queue_.launch(transfer_kernel(args), launch, blocks);
  }

  // Static calls are planned too.
  void dispatch_across_nodes(const DispatchArgs& args) {
    Launch<DispatchArgs> launch{context_, args};
    fit_to_scratch(context_, launch.args);
    choose_rounds(launch, args.tokens);
    const int planning_blocks = plan_blocks(context_, args, blocks_);
    launch.shares = planned_shares(context_, args, planning_blocks);
    if (args.along_route) {
      queue_.launch(kernels_.post_again, launch, 1);
    } else if (args.is_static) {
      queue_.launch(kernels_.plan, launch, planning_blocks);
      launch.args.fresh_plan = true;
    }
    queue_.launch(args.scales.words != 0 ? kernels_.send_scaled : kernels_.send, launch, blocks_);
    if (args.weighs_rows()) {
      launch.shares.round_size =
          round_size(context_, args.room.arrivals, blocks_, kLeastWeightedArrivals);
      queue_.launch(kernels_.collect_weighted, launch, blocks_);
    }
    launch_windows(kernels_.windows, launch);
  }

  // A static call's host never learns whether it is crowded, so the kernel decides.
  template <class Args>
  void launch_windows(platform::Kernel<Launch<Args>> kernel, Launch<Args>& launch) {
    if (!may_need_windows(context_, launch.args)) return;
    fit_to_windows(context_, launch.args);
    const int window = launch.args.space.window;
    if (network_) choose_rounds(launch, std::min(launch.args.tokens, window));
    launch.shares.round_size =
        round_size(context_, context_.ranks * window, blocks_, kLeastArrivals);
    queue_.launch(kernel, launch, blocks_);
  }

  template <class Args>
  void choose_rounds(Launch<Args>& launch, int tokens) const {
    const ParcelForm form = ParcelForm::of(context_, launch.args);
    launch.context.round_tokens = network_->round_tokens(form, tokens);
  }

  // A short call gains more from starting every block early than from one more block.
  int second_kernel_blocks(const TransferArgs& args) const {
    constexpr int kEnoughToSpareOne = 12;
    constexpr int64_t kShortBytes = 64 << 20;
    const bool is_short =
        args.is_static && int64_t{args.room.arrivals} * context_.row_bytes <= kShortBytes;
    return blocks_ - (is_short && queue_.starts_early() && blocks_ >= kEnoughToSpareOne);
  }

  DispatchStep transfer_kernel(const DispatchArgs& args) const {
    if (!args.is_posted()) return args.scales.words != 0 ? kernels_.send_scaled : kernels_.send;
    if (!args.along_route)
      return args.scales.words != 0 ? kernels_.collect_scaled : kernels_.collect;
    return args.weighted ? kernels_.collect_weighted : kernels_.collect_again;
  }

  Verdict end_call(const TransferArgs& args, InterruptCheck interrupt) {
    queue_.end_call();
    if (args.is_static) return Verdict::kGo;
    if (!wait_until([this] { return load(mailbox_.ticket) == context_.ticket; }, interrupt)) {
      return Verdict::kInterrupted;
    }
    const Verdict verdict = std::max(mailbox_.verdict, Verdict(load(mailbox_.failure)));
    return verdict == Verdict::kCrowded && args.in_windows ? Verdict::kGo : verdict;
  }

  // The kernels bound their own waits, so this one needs no deadline.
  template <class Condition>
  bool wait_until(Condition done, InterruptCheck interrupt) {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    while (!done()) {
      if (std::chrono::steady_clock::now() - start < 20ms) {
        std::this_thread::yield();
        continue;
      }
      queue_.idle();  // throws if the device has faulted
      if (interrupt()) {
        raise_flag(mailbox_.interrupted);
        return false;
      }
      std::this_thread::sleep_for(100us);
    }
    return true;
  }

  const KernelSet& kernels_;
  const CombineSteps& combine_;
  const int device_;
  const int blocks_;
  const int local_experts_;
  std::shared_ptr<Segment> flags_;
  std::map<size_t, std::shared_ptr<Segment>> mapped_;
  DeviceArray<State> state_;
  DeviceArray<char*> segments_;
  DeviceArray<Home> homes_;
  DeviceArray<int32_t> first_expert_;
  DeviceArray<int32_t> tallies_;
  std::shared_ptr<void> mailbox_memory_;
  Mailbox& mailbox_;
  std::optional<NetworkSide> network_;
  Context context_{};
  platform::Queue queue_;  // last, so that it drains before any memory goes
};

}  // namespace

std::unique_ptr<Endpoint> make_platform_endpoint(const EndpointConfig& config) {
  const int listed = kernel_table().at(config.kernel).shape.nodes;
  if (listed != 0 ? listed != count_nodes(config) : count_nodes(config) == 1) {
    throw std::invalid_argument("these kernels are for another number of nodes");
  }
  const int columns = int(config.placement.size()) + config.ranks;
  return std::make_unique<PlatformEndpoint>(config, Placement(config), columns);
}

size_t platform_endpoint_bytes(const EndpointConfig& config) {
  const int ranks = config.ranks;
  const int experts = int(config.placement.size());
  const int columns = experts + ranks;
  return round_up(Flags::bytes(ranks, columns), platform::kSegmentGranularity) + sizeof(State) +
         size_t(ranks) * kMaxSegments * sizeof(char*) + experts * sizeof(Home) +
         (tally_entries(columns) + ranks + 1) * sizeof(int32_t) +
         (count_nodes(config) > 1 ? NetworkSide::bytes(config, row_bytes_of(config)) : 0);
}

}  // namespace ep
