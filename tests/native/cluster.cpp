#include "cluster.h"

#include <cstring>
#include <span>

#include "harness.h"

namespace ep::test {
namespace {

bool never() { return false; }

// The kernel for this node count if there is one, or else the general one.
int choose_kernel(int nodes) {
  const std::vector<KernelShape> shapes = ep_backend()->kernel_shapes();
  for (const int wanted : {nodes, 0}) {
    const auto found = std::ranges::find_if(shapes, [&](const KernelShape& shape) {
      return shape.nodes == wanted && shape.dtype == DType::kFloat32;
    });
    if (found != shapes.end()) return int(found - shapes.begin());
  }
  fail("there is no kernel for several nodes");
}

// Hands out a segment's memory with gaps in between, which must stay as they are.
class GuardedMemory {
 public:
  static constexpr int kNumber = 1;

  explicit GuardedMemory(size_t bytes) : segment(ep_backend()->create_segment(0, bytes)) {}

  void reset() {
    std::memset(segment->data(), kFilling, segment->bytes());
    gaps_ = {{0, kGap}};
  }

  Buffer take(int64_t bytes) {
    const int64_t begin = gaps_.back().second;
    gaps_.emplace_back(begin + bytes, round_up(begin + bytes + kGap, int64_t{256}));
    EP_CHECK(size_t(gaps_.back().second) <= segment->bytes());
    return {segment->data() + begin, Address{kNumber} << kOffsetBits | begin};
  }
  template <class T>
  std::span<T> take(int64_t count) {
    return {reinterpret_cast<T*>(take(count * sizeof(T)).pointer), size_t(count)};
  }

  void check_gaps() const {
    const auto untouched = [&](int64_t begin, int64_t end) {
      return std::count(segment->data() + begin, segment->data() + end, kFilling) == end - begin;
    };
    for (const auto& [begin, end] : gaps_) EP_CHECK(untouched(begin, end));
    EP_CHECK(untouched(gaps_.back().second, segment->bytes()));
  }

  const std::shared_ptr<Segment> segment;

 private:
  static constexpr int64_t kGap = 4096;
  static constexpr char kFilling = 0x7f;  // far out of range as an index

  std::vector<std::pair<int64_t, int64_t>> gaps_;
};

}  // namespace

class Cluster::Rank {
 public:
  Rank(const Shape& shape, const Options& options, int rank)
      : memory(memory_bytes(shape)), shape_(shape), rank_(rank), is_static_(options.is_static) {
    EndpointConfig config;
    config.rank = rank;
    config.ranks = shape.ranks();
    config.hidden = shape.hidden;
    config.top_k = shape.top_k;
    config.max_tokens = options.is_static ? shape.most_tokens : 0;
    config.exact = options.exact;
    config.kernel = choose_kernel(std::ranges::max(shape.nodes) + 1);
    config.blocks = options.blocks;
    config.timeout_seconds = options.timeout_seconds;
    for (int e = 0; e < shape.experts; ++e) config.placement.push_back(shape.rank_of(e));
    config.nodes = shape.nodes;
    config.patience_seconds = options.patience_seconds;
    config.staging_buffer_bytes = options.staging_buffer_bytes;
    config.staging_buffers = options.staging_buffers;
    endpoint = ep_backend()->create_endpoint(config);
  }

  Outcome round_trip(const Workload& work, Layout layout) {
    outcome_ = {};
    memory.reset();
    const std::vector<Origin> tokens = work.tokens_on(rank_);
    const std::vector<Origin> rows = layout == Layout::kRank ? tokens : work.slots_on(rank_);
    const DispatchArgs sent = dispatch(work, layout, int(rows.size()), int(tokens.size()));
    if (outcome_.status == Status::kOk) {
      const int count = std::min<int>(rows.size(), sent.capacity.rows);
      for (int row = 0; row < count; ++row) run_experts(work, sent, row, rows[row]);
      combine(work, sent);
    }
    if (const auto failure = endpoint->failure()) outcome_.blamed = failure->ranks;
    return outcome_;
  }

  GuardedMemory memory;
  std::unique_ptr<Endpoint> endpoint;

 private:
  // Several times a rank's share of an even routing.
  static size_t memory_bytes(const Shape& shape) {
    const size_t slots = size_t(shape.most_tokens) * shape.top_k;
    return (128 << 10) +
           8 * slots * (shape.hidden * sizeof(float) + metadata_bytes(shape.top_k, 0));
  }

  DispatchArgs dispatch(const Workload& work, Layout layout, int rows, int arrivals) {
    const int hidden = shape_.hidden, top_k = shape_.top_k, experts = shape_.experts_on(rank_);
    const int64_t row_bytes = hidden * sizeof(float);
    DispatchArgs args;
    args.layout = layout;
    args.is_static = is_static_;
    args.tokens = work.tokens(rank_);
    const std::span x = memory.take<float>(args.tokens * hidden);
    for (int i = 0; i < std::ssize(x); ++i) x[i] = work.value(rank_, i / hidden, i % hidden);
    args.x = reinterpret_cast<const char*>(x.data());
    args.x_stride = row_bytes;
    args.ids = work.ids[rank_].data();
    args.weighted = true;
    args.weights = work.weights[rank_].data();
    const int64_t plan_bytes =
        sizeof(Plan) + args.tokens * top_k * sizeof(Slot) + (experts + 1) * sizeof(Plan::Span);
    args.plan = reinterpret_cast<Plan*>(memory.take(plan_bytes).pointer);
    args.counts = memory.take<int32_t>(experts).data();
    args.rank_counts = memory.take<int32_t>(shape_.ranks()).data();
    if (!args.by_rank()) args.offsets = memory.take<int32_t>(experts + 1).data();
    if (!is_static_ && endpoint->plan(args, 0, never) == Status::kOk) {
      // As a real host does, although damaged counts may have changed the sizes.
      const PlanReport report = endpoint->plan_report();
      expect(report.rows == rows && report.arrivals == arrivals);
      rows = report.rows, arrivals = report.arrivals;
    }

    args.fresh_plan = !is_static_;
    args.capacity = {1, 0, rows, arrivals};
    args.rows = memory.take(rows * row_bytes);
    const int64_t metadata = round_up(int64_t{arrivals} * metadata_bytes(top_k, 0), int64_t{256});
    const int64_t bytes = metadata + larger(arrivals, rows) * row_bytes;
    const Buffer scratch = memory.take(bytes);
    args.scratch = {scratch, scratch.advanced(metadata), 0, bytes};
    args.arrivals = memory.take<int32_t>(arrivals * arrival_fields(top_k)).data();
    args.received_weights = memory.take<float>(rows * (args.by_rank() ? top_k : 1)).data();
    if (args.by_rank()) args.received_ids = memory.take<int64_t>(rows * top_k).data();
    outcome_.status = outcome_of(endpoint->dispatch(args, 0, never));
    return args;
  }

  // Checks the row first. In rank layout the weights are the experts' to apply.
  void run_experts(const Workload& work, const DispatchArgs& args, int row, Origin from) {
    float scale = 0;
    if (args.by_rank()) {
      for (from.slot = 0; from.slot < shape_.top_k; ++from.slot) {
        const int index = row * shape_.top_k + from.slot;
        const bool here = work.goes_to(from, rank_);
        expect(args.received_ids[index] == (here ? shape_.local_number(work.expert(from)) : -1));
        expect(args.received_weights[index] == (here ? work.weight(from) : 0));
        if (here) scale += work.weight(from) * Workload::factor(work.expert(from));
      }
    } else {
      const int expert = shape_.local_number(work.expert(from));
      expect(row >= args.offsets[expert] && row < args.offsets[expert + 1]);
      expect(args.received_weights[row] == work.weight(from));
      scale = Workload::factor(work.expert(from));
    }
    float* const values = reinterpret_cast<float*>(args.rows.pointer) + row * shape_.hidden;
    for (int column = 0; column < shape_.hidden; ++column) {
      expect(values[column] == work.value(from.rank, from.token, column));
      values[column] *= scale;
    }
  }

  void combine(const Workload& work, const DispatchArgs& sent) {
    CombineArgs args;
    static_cast<TransferArgs&>(args) = sent;
    args.weighted = !sent.by_rank();
    args.weights = args.weighted ? sent.received_weights : nullptr;
    const int hidden = shape_.hidden;
    const std::span out = memory.take<float>(args.tokens * hidden);
    args.out = reinterpret_cast<char*>(out.data());
    outcome_.status = outcome_of(endpoint->combine(args, 0, never));
    for (int i = 0; outcome_.status == Status::kOk && i < std::ssize(out); ++i) {
      expect(out[i] == work.combined(rank_, i / hidden, i % hidden));
    }
  }

  // A static call returns nothing of what its kernels found.
  Status outcome_of(Status returned) const {
    if (!is_static_) return returned;
    if (const auto failure = endpoint->failure()) return failure->status;
    return endpoint->take_refusal() ? Status::kDeferred : Status::kOk;
  }

  void expect(bool condition) { outcome_.is_right &= condition; }

  const Shape shape_;
  const int rank_;
  const bool is_static_;
  Outcome outcome_;
};

Cluster::Cluster(const Shape& shape, const Options& options, const ProxyMaker& make_proxy)
    : options_(options) {
  allow_many_files();
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    ranks_.push_back(std::make_unique<Rank>(shape, options, rank));
    proxies_.push_back(make_proxy(rank, ranks_[rank]->endpoint->open_port()));
  }
  const Topology topology(shape.nodes);
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    Endpoint& endpoint = *ranks_[rank]->endpoint;
    for (const int other : topology.members(topology.node_of(rank))) {
      endpoint.attach(other, 0, ranks_[other]->endpoint->flags());
      endpoint.attach(other, GuardedMemory::kNumber, ranks_[other]->memory.segment);
    }
  }
  connect_all(proxies_);
}

Cluster::~Cluster() = default;

std::vector<Outcome> Cluster::run(const std::vector<Workload>& workloads, Layout layout) {
  std::vector<Outcome> outcomes(ranks_.size());
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    threads.emplace_back([&, rank] {
      for (const Workload& work : workloads) {
        outcomes[rank] = ranks_[rank]->round_trip(work, layout);
        if (outcomes[rank].status != Status::kOk || !outcomes[rank].is_right) {
          for (const auto& other : ranks_) other->endpoint->mark_gone(rank);
          return;
        }
        ranks_[rank]->memory.check_gaps();
      }
    });
  }
  threads.clear();
  // After a failure, peers may have written late.
  for (const auto& rank : ranks_) rank->memory.check_gaps();
  return outcomes;
}

void Cluster::check(const std::vector<Workload>& workloads, Layout layout) {
  std::vector<Traffic> expected;
  for (const auto& rank : ranks_) expected.push_back(rank->endpoint->traffic());
  uint64_t all_sent = 0;
  for (const Workload& work : workloads) {
    for (int rank = 0; const auto& [sent, answered, answered_slots] : work.crossings()) {
      all_sent += sent;
      expected[rank].dispatched_between_nodes += sent;
      expected[rank++].combined_between_nodes += options_.exact ? answered_slots : answered;
    }
  }
  EP_CHECK(all_sent > 0);

  const std::vector<Outcome> outcomes = run(workloads, layout);
  std::string faults;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const auto& [status, blamed, is_right] = outcomes[rank];
    if (status == Status::kOk && is_right) continue;
    faults += "\nrank " + std::to_string(rank) + (is_right ? "" : " has wrong rows and") +
              " ended with status " + std::to_string(int(status));
    for (const int peer : blamed) {
      faults += "; rank " + std::to_string(peer) + " " + proxies_[rank]->problem(peer).value_or("");
    }
  }
  if (!faults.empty()) fail(faults);
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const Traffic traffic = ranks_[rank]->endpoint->traffic();
    EP_CHECK(traffic.dispatched_between_nodes == expected[rank].dispatched_between_nodes);
    EP_CHECK(traffic.combined_between_nodes == expected[rank].combined_between_nodes);
    EP_CHECK(proxies_[rank]->settle(120));
  }
}

}  // namespace ep::test
