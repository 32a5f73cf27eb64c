#include "fused/dispatch_layout.h"

#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "bindings/tensor.h"

namespace ep::bindings {
namespace {

class DispatchLayout {
 public:
  DispatchLayout(const std::string& path, const std::vector<int>& node_of_rank)
      : launch_(load_function<Launch>(path, "ep_launch_dispatch_layout")) {
    const int last_node = std::ranges::max(node_of_rank);
    group_.ranks = int(node_of_rank.size());
    group_.nodes = last_node == 0 ? 0 : last_node + 1;
    std::ranges::copy(node_of_rank, group_.node_of_rank);
  }

  // The ids have been checked, and are contiguous. All ranks have equally many experts.
  std::tuple<Tensor, Tensor, Tensor, Tensor> count(const Tensor& ids, int experts) const {
    DispatchLayoutArgs args = group_;
    const Device device = ids.device();
    const auto counters = [&](int32_t*& data, int size) {
      const Tensor tensor = size != 0 ? Tensor::empty({size}, Scalar::kInt32, device) : Tensor();
      data = tensor.data<int32_t>();
      return tensor;
    };
    args.ids = ids.data();
    args.wide_ids = ids.dtype() == Scalar::kInt64;
    args.tokens = ids.size(0);
    args.top_k = int(ids.size(1));
    args.experts = experts;
    args.local_experts = Divisor(experts / args.ranks);
    const Tensor in_rank = Tensor::empty({args.tokens, args.ranks}, Scalar::kBool, device);
    args.in_rank = in_rank.data<uint8_t>();
    const std::tuple results{counters(args.per_rank, args.ranks),
                             counters(args.per_node, args.nodes),
                             counters(args.per_expert, experts), in_rank};
    launch_(args, device.gpu, device.current_stream());
    return results;
  }

 private:
  using Launch = decltype(ep_launch_dispatch_layout);
  Launch* launch_;
  DispatchLayoutArgs group_{};
};

}  // namespace

void bind_dispatch_layout(nb::module_& module) {
  nb::class_<DispatchLayout>(module, "DispatchLayout")
      .def(nb::init<const std::string&, const std::vector<int>&>())
      .def("count", &DispatchLayout::count);
}

}  // namespace ep::bindings
