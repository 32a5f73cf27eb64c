#include "runtime/platform_endpoint.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <deque>
#include <map>
#include <thread>
#include <tuple>
#include <utility>

#include "kernels/table.h"
#include "platform/runtime.h"
#include "runtime/launcher.h"
#include "runtime/network_side.h"
#include "runtime/platform_masks.h"
#include "runtime/shares.h"

namespace ep {
namespace {

using platform::DeviceArray;

uint64_t load(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
void raise_flag(uint64_t& word) { std::atomic_ref(word).store(1, std::memory_order_release); }

size_t tally_entries(int columns) {
  return size_t(Tallies::rows(kMaxPlanBlocks, tally_warps(columns))) * size_t(columns);
}

int most_experts(const EndpointConfig& config) {
  return std::max(int(config.placement.size()), kSharedExperts);
}

// Counts are copied in words of up to 16 bytes.
int most_columns(const EndpointConfig& config) {
  return round_up(most_experts(config) + config.ranks, 4);
}

class PlatformEndpoint final : public Endpoint {
 public:
  explicit PlatformEndpoint(const EndpointConfig& config)
      : config_(config),
        blocks_(config.blocks),
        ticks_per_second_(platform::ticks_per_second(config.device)),
        most_columns_(most_columns(config)),
        flags_(platform::create_segment(config.device, Flags::bytes(config.ranks, most_columns_),
                                        SegmentUse::kFlags)),
        state_(config.device, 1),
        segments_(config.device, size_t(config.ranks) * kMaxSegments),
        mailbox_memory_(platform::allocate_shared_with_host(
            config.device, sizeof(Mailbox) + most_experts(config) * sizeof(int32_t))),
        mailbox_(*static_cast<Mailbox*>(mailbox_memory_.get())),
        queue_(config.device, blocks_, config.ranks_on_device) {
    attach(config.rank, 0, flags_);
    if (count_nodes(config) > 1) network_.emplace(config, row_bytes_of(config), mailbox_memory_);
    if (config.masks) {
      masks_.emplace(config.device, Flags{flags_->data(), config.ranks, most_columns_}, mailbox_,
                     kernel_table().at(config.kernel).host_copy, config.timeout_seconds);
    }
    add_layer(config);
  }

  ~PlatformEndpoint() override { raise_flag(mailbox_.interrupted); }

  std::shared_ptr<Segment> flags() const override { return flags_; }

  void attach(int rank, int number, std::shared_ptr<Segment> segment) override {
    const size_t index = size_t(rank) * kMaxSegments + number;
    segments_.write(index, std::vector<char*>{segment ? segment->data() : nullptr});
    if (!segment && rank != config_.rank && mapped_[index]) mapped_[index]->mark_idle();
    mapped_[index] = std::move(segment);
  }

  std::optional<int> add_layer(const LayerConfig& config) override {
    const int ranks = config_.ranks, device = config_.device, nodes = count_nodes(config_);
    const KernelSet& kernels = kernel_table().at(config.kernel);
    if (kernels.shape.nodes != 0 ? kernels.shape.nodes != nodes : nodes == 1) {
      throw std::invalid_argument("these kernels are for another number of nodes");
    }
    const int experts = int(config.placement.size()), columns = experts + ranks;
    if (experts > most_experts(config_) || layers_.size() > UINT16_MAX ||
        (network_ && !network_->holds(config, ranks, row_bytes_of(config)))) {
      return std::nullopt;
    }
    const auto tallies = tallies_.try_emplace(columns, device, tally_entries(columns)).first;
    Context context = common_context();
    context.layer = int(layers_.size());
    context.tallies = tallies->second.data();
    Layer layer(device, config, context);
    layer.load_kernels(queue_);
    layers_.push_back(std::move(layer));
    return int(layers_.size()) - 1;
  }

  size_t staging_bytes() const override { return network_.value().staging_bytes(); }

  Port open_port(std::shared_ptr<const DeviceBuffers> buffers) override {
    return network_.value().open_port(std::move(buffers));
  }

  void close_port() override { network_.value().close_port(); }

  Status plan(const DispatchArgs& args, Stream stream, InterruptCheck interrupt) override {
    const Launcher launcher = begin_call(args);
    plan_sequence_ = sequence_;
    const platform::Queue::Call call(queue_, stream, interrupt);
    launcher.plan(args);
    return end_call(args, interrupt);
  }

  Status dispatch(const DispatchArgs& args, Stream stream, InterruptCheck interrupt) override {
    const Launcher launcher = begin_call(args);
    const platform::Queue::Call call(queue_, stream, interrupt);
    launcher.dispatch(args);
    return end_call(args, interrupt);
  }

  Status combine(const CombineArgs& args, Stream stream, InterruptCheck interrupt) override {
    const Launcher launcher = begin_call(args);
    const platform::Queue::Call call(queue_, stream, interrupt);
    launcher.combine(args);
    return end_call(args, interrupt);
  }

  Status wait_for_plan(InterruptCheck interrupt) override {
    return status_after(plan_sequence_, mailbox_.plan.status, interrupt);
  }

  Status wait(InterruptCheck interrupt) override {
    return status_after(sequence_, mailbox_.status, interrupt);
  }

  Status wait_unless(const std::function<bool()>& is_known, InterruptCheck interrupt) override {
    const auto is_reported = [&] { return load(mailbox_.sequence) >= sequence_; };
    if (!wait_until([&] { return is_reported() || is_known(); }, interrupt))
      return Status::kInterrupted;
    return is_reported() ? wait(interrupt) : Status(load(mailbox_.failure));
  }

  void synchronize(InterruptCheck interrupt) override {
    wait_until([this] { return queue_.idle(); }, interrupt);
  }

  void limit_blocks(int most) override { blocks_ = std::clamp(most, 1, config_.blocks); }

  RowTransfer row_transfer(int layer, double link_seconds) const override {
    const Context& context = layers_.at(layer).context;
    return {.state = context.state,
            .layer = layer,
            .rank = context.rank,
            .landing = context.landing,
            .top_k = context.top_k,
            .row_bytes = context.row_bytes,
            .link_ticks = uint32_t(std::ceil(link_seconds * ticks_per_second_))};
  }

  void move_rows(const RowTransfer& transfer, int blocks, Stream stream,
                 InterruptCheck interrupt) override {
    const platform::Queue::Call call(queue_, stream, interrupt);
    queue_.launch(layers_.at(transfer.layer).kernels.move_rows, transfer,
                  std::clamp(blocks, 1, blocks_));
    queue_.end_call();
  }

  void balance(const DispatchArgs& args, Stream stream, InterruptCheck interrupt) override {
    const Launcher launcher = begin_call(args);
    const platform::Queue::Call call(queue_, stream, interrupt);
    launcher.balance(args);
    queue_.end_call();
  }

  void serve_replicas(ReplicaStep step, const ReplicaArgs& args, double link_seconds, int blocks,
                      Stream stream, InterruptCheck interrupt) override {
    const Layer& layer = layers_.at(args.layer);
    Launch<ReplicaArgs> launch{layer.context, args};
    launch.args.link_ticks = float(link_seconds * ticks_per_second_);
    const platform::Queue::Call call(queue_, stream, interrupt);
    queue_.launch(layer.kernels.replicas.steps[int(step)], launch, std::clamp(blocks, 1, blocks_));
    queue_.end_call();
  }

  PlanReport plan_report() const override {
    const Plan& plan = mailbox_.plan;
    PlanReport report{plan.rows, plan.matrix_rows, plan.arrivals, mailbox_.most_tokens,
                      std::nullopt};
    if (plan.bad_slot != kNoBadSlot) report.bad_slot = plan.bad_slot;
    return report;
  }

  const int32_t* counts() const override { return mailbox_.counts(); }

  bool has_failed() const override { return Status(load(mailbox_.failure)) != Status::kOk; }

  std::optional<Failure> failure() const override {
    const auto status = Status(load(mailbox_.failure));
    if (status == Status::kOk) return std::nullopt;
    Failure failure{status, mailbox_.failed_at, mailbox_.last_handshake, {}, {}, {}};
    for (int rank = 0; rank < config_.ranks; ++rank) {
      if (mailbox_.presence[rank] == Presence::kBlamed) failure.ranks.push_back(rank);
      if (mailbox_.presence[rank] != Presence::kArrived) failure.missing.push_back(rank);
      if (status == Status::kMismatch) failure.calls.push_back(mailbox_.calls[rank]);
    }
    return failure;
  }

  std::optional<DeferredRefusal> take_refusal() override {
    const uint64_t count = load(mailbox_.refused_calls);
    const uint64_t unreported = count - std::exchange(reported_refusals_, count);
    if (unreported == 0) return std::nullopt;
    // The oldest entries of the ring may be being overwritten.
    const uint64_t number = count - std::min<uint64_t>(unreported, kKeptRefusals / 2);
    return mailbox_.refusals[number % kKeptRefusals];
  }

  int chunks() const override { return int(load(mailbox_.chunks)); }

  bool was_captured() const override { return queue_.was_captured(); }

  bool is_capturing(Stream stream) const override { return queue_.is_capturing(stream); }

  // After a failure the kernels read only these few tables, which are kept for good.
  void void_graphs() override {
    if (!was_captured()) return;
    set_asleep(true);
    new std::tuple(state_, segments_, layers_);
  }

  Traffic traffic() const override { return state_.read(0).traffic; }

  void mark_gone(int rank) override { raise_flag(mailbox_.gone[rank]); }

  Masks& masks() override { return masks_.value(); }

  uint64_t epoch() const override { return state_.read(0).epoch; }

  void restart(uint64_t epoch) override {
    masks_.value().clear();
    change_state([&](State& state) { state.epoch = epoch; });
  }

  void detach(int rank) override {
    for (int number = 0; number < kMaxSegments; ++number) {
      if (mapped_.contains(size_t(rank) * kMaxSegments + number)) attach(rank, number, nullptr);
    }
  }

  void set_asleep(bool is_asleep) override {
    change_state(
        [&](State& state) { state.status = is_asleep ? Status::kInterrupted : Status::kOk; });
  }

 private:
  // What all layers have alike.
  Context common_context() const {
    Context context{};
    context.rank = config_.rank;
    context.ranks = config_.ranks;
    context.by_ranks = Divisor(config_.ranks);
    context.most_columns = most_columns_;
    context.masks = config_.masks;
    context.tick_nanoseconds = uint32_t(std::lround(1e9 / ticks_per_second_));
    context.timeout_ticks = uint64_t(std::min(config_.timeout_seconds * ticks_per_second_, 1e19));
    context.state = state_.data();
    context.mailbox = &mailbox_;
    context.flags = flags_->data();
    context.segments = segments_.data();
    context.waited = config_.waited_nanoseconds;
    context.active = config_.active;
    context.network = network_ ? network_->on_device() : nullptr;
    context.nodes = count_nodes(config_);
    context.round_tokens = 1;
    context.spans_nodes = context.nodes > 1;
    return context;
  }

  template <class Change>
  void change_state(Change change) {
    State state = state_.read(0);
    change(state);
    state_.write(0, {&state, 1});
  }

  Launcher begin_call(const TransferArgs& args) {
    const Layer& layer = layers_.at(args.layer);
    Context context = layer.context;
    context.sequence = ++sequence_;
    context.reported_refusals = reported_refusals_;
    return {queue_, layer, context, network_ ? &*network_ : nullptr, blocks_};
  }

  Status end_call(const TransferArgs& args, InterruptCheck interrupt) {
    queue_.end_call();
    if (args.is_static || args.only_launches) return Status::kOk;
    const Status status = wait(interrupt);
    return status == Status::kOverflow && args.in_chunks ? Status::kOk : status;
  }

  Status status_after(uint64_t sequence, const Status& reported, InterruptCheck interrupt) {
    if (!wait_until([&] { return load(mailbox_.sequence) >= sequence; }, interrupt)) {
      return Status::kInterrupted;
    }
    return std::max(reported, Status(load(mailbox_.failure)));
  }

  // The kernels bound their own waits, so this one needs no deadline.
  template <class Condition>
  bool wait_until(Condition done, InterruptCheck interrupt) {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    while (!done()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited < 200us) continue;  // most waits are short, and a system call would prolong them
      if (waited < 20ms) {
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

  const EndpointConfig config_;
  int blocks_;
  const double ticks_per_second_;
  const int most_columns_;
  std::shared_ptr<Segment> flags_;
  std::map<size_t, std::shared_ptr<Segment>> mapped_;
  DeviceArray<State> state_;
  DeviceArray<char*> segments_;
  std::map<int, DeviceArray<int32_t>> tallies_;  // by columns
  std::deque<Layer> layers_;
  std::shared_ptr<void> mailbox_memory_;
  Mailbox& mailbox_;
  std::optional<PlatformMasks> masks_;
  std::optional<NetworkSide> network_;
  uint64_t sequence_ = 0;
  uint64_t plan_sequence_ = 0;
  uint64_t reported_refusals_ = 0;
  platform::Queue queue_;  // last, so that it drains before any memory goes
};

}  // namespace

std::unique_ptr<Endpoint> make_platform_endpoint(const EndpointConfig& config) {
  return std::make_unique<PlatformEndpoint>(config);
}

size_t platform_endpoint_bytes(const EndpointConfig& config) {
  const int ranks = config.ranks;
  const int experts = int(config.placement.size());
  const int columns = experts + ranks;
  return round_up(Flags::bytes(ranks, most_columns(config)), platform::kSegmentGranularity) +
         sizeof(State) + size_t(ranks) * kMaxSegments * sizeof(char*) +
         experts * sizeof(ExpertLocation) + (tally_entries(columns) + ranks + 1) * sizeof(int32_t) +
         (count_nodes(config) > 1 ? NetworkSide::bytes(config, row_bytes_of(config)) : 0);
}

}  // namespace ep
