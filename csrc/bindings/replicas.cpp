// The replicas' kernels for ep/balance/replicas.py, and their planner for the host.
#include <nanobind/stl/tuple.h>

#include <set>

#include "bindings/communicator.h"

namespace ep::bindings {
namespace {

// `tables` are a route's plan, with where the replicas and the kernels' Plan lie in it. A part is a
// contiguous tensor, its entries' bytes, and the offset of the slots' entries.
void serve(nb::object communicator, ReplicaStep step, int layer, int slots,
           const std::tuple<Tensor, int, int>& tables, const Tensor& memories,
           const std::vector<std::tuple<Tensor, int64_t, int64_t>>& parts, int blocks) {
  auto& comm = nb::cast<Communicator&>(communicator);
  const auto& [plan, replicas_at, plan_at] = tables;
  if (parts.size() > kMostReplicaParts) throw nb::value_error("too many tensors for replicas");
  ReplicaArgs args{.layer = uint16_t(layer),
                   .slots = slots,
                   .plan = reinterpret_cast<const Plan*>(plan.data<int32_t>() + plan_at),
                   .replicas = reinterpret_cast<const Replica*>(plan.data<int32_t>() + replicas_at),
                   .memories = memories.data<const Address>()};
  for (const auto& [own, entry_bytes, offset] : parts)
    args.parts[args.part_count++] = {own.data(), entry_bytes, offset};
  comm.run(nullptr, [&] {
    const Stream stream = comm.device.current_stream();
    const double link_seconds = comm.link_rate > 0 ? 1 / comm.link_rate : 0;
    interruptibly([&] {
      comm.endpoint().serve_replicas(step, args, link_seconds, blocks, stream, signal_raised);
    });
    return true;
  });
}

std::vector<int32_t> balanced_loads(const std::vector<std::vector<int32_t>>& rows_by_rank,
                                    const std::vector<int32_t>& nodes, int slots, int least_rows) {
  const int ranks = int(rows_by_rank.size());
  if (int(nodes.size()) != ranks || slots < 0) throw nb::value_error("each rank needs a node");
  std::vector<int32_t> first_expert{0}, rows, loads(ranks);
  for (const auto& own : rows_by_rank) {
    rows.insert(rows.end(), own.begin(), own.end());
    first_expert.push_back(int(rows.size()));
  }
  std::vector<Replica> replicas(size_t(ranks) * slots);
  const ReplicaPlanner planner{
      {slots, least_rows, replicas.data()}, ranks, first_expert.data(), rows.data(), loads.data()};
  for (const int node : std::set(nodes.begin(), nodes.end()))
    planner.run([&](int rank) { return nodes[rank] == node; });
  return loads;
}

}  // namespace

void bind_replicas(nb::module_& module) {
  module.attr("MAX_RANKS_WITH_REPLICAS") = kMostRanksWithReplicas;
  module.attr("MAX_REPLICAS") = kMostSlots;
  nb::enum_<ReplicaStep>(module, "ReplicaStep")
      .value("SEND_WEIGHTS", ReplicaStep::kSendWeights)
      .value("AWAIT_WEIGHTS", ReplicaStep::kAwaitWeights)
      .value("ADD_GRADIENTS", ReplicaStep::kAddGradients);
  module.def("serve_replicas", &serve);
  module.def("balanced_loads", &balanced_loads,
             "Each rank's rows under the kernels' plan, from those of each of its experts.");
}

}  // namespace ep::bindings
