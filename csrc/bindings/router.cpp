// The router's calls. ep/moe/router.py describes their arguments.
#include "fused/router.h"

#include <nanobind/stl/tuple.h>

#include <numeric>

#include "bindings/tensor.h"

namespace ep::bindings {
namespace {

using router::Args, router::Kernel, router::kBlockWarps;
using Launch = decltype(ep_launch_router);
using Options = std::tuple<int, bool, bool, float, int, int, bool, bool, float, float>;

constexpr int64_t kSharedBytes = 48 << 10;  // what a kernel gets without asking
constexpr int64_t kMostScratchBytes = 64 << 20;
constexpr int64_t kMostBlocks = 1 << 16;
// Enough to fill a GPU, and few enough for one block to add up their sums.
constexpr int64_t kTilesWithLosses = 256;

// One call: its arguments, and where its kernels run.
class Call {
 public:
  Call(Launch* launch, const Tensor& logits, const Options& options, int64_t sets)
      : tokens(logits.size(0)), launch_(launch), device_(logits.device()) {
    std::tie(args.top_k, args.is_sigmoid, args.normalizes, args.scale, args.groups, args.top_groups,
             args.rates_by_top2, args.is_by_sequence, args.balance_coefficient,
             args.z_coefficient) = options;
    args.experts = int(logits.size(1));
    args.group_size = Divisor(args.experts / args.groups);
    args.sets = sets;
    args.set_tokens = sets != 0 ? tokens / sets : 0;
    args.logits = data<float>("logits", logits, Scalar::kFloat32, tokens * args.experts);
  }

  // Null for None.
  template <class T>
  T* data(const char* name, const Tensor& tensor, Scalar dtype, int64_t count) const {
    if (!tensor) return nullptr;
    const auto shape = tensor.shape();
    if (tensor.dtype() == dtype && tensor.device() == device_ && tensor.is_contiguous() &&
        std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) == count) {
      return tensor.data<T>();
    }
    PyErr_Format(nb::module_::import_("ep._base.errors").attr("InputError").ptr(),
                 "the router's %s must be a contiguous tensor of %lld %S values on its device",
                 name, static_cast<long long>(count), torch_dtype(dtype).ptr());
    throw nb::python_error();
  }

  template <class T>
  Tensor allocate(T*& data, const Shape& shape, Scalar dtype) const {
    Tensor tensor = Tensor::empty(shape, dtype, device_);
    data = tensor.data<T>();
    return tensor;
  }

  void launch(Kernel kernel, int64_t blocks) const {
    const Stream stream = device_.current_stream();
    const nb::gil_scoped_release no_gil;
    if (blocks > 0) launch_(kernel, args, int(std::min(blocks, kMostBlocks)), device_.gpu, stream);
  }

  int64_t loss_count() const { return router::kShares + args.sets * args.experts; }

  Args args{};
  const int64_t tokens;

 private:
  Launch* launch_;
  Device device_;
};

struct Router {
  Launch* launch;
  decltype(ep_launch_logits)* launch_logits;

  // None unless the batch is small, and lies as the kernel needs it.
  Tensor small_logits(nb::handle given_x, nb::handle given_weight) const {
    constexpr int64_t kMostTokens = 256, kMostLogits = 1 << 17;
    const Tensor x = Tensor::if_plain(given_x), weight = Tensor::if_plain(given_weight);
    if (!x || !weight || x.itemsize() != 2 || x.dtype() != weight.dtype()) return {};
    const int64_t tokens = x.size(0), experts = weight.size(0), row_bytes = 2 * x.size(1);
    if (tokens == 0 || tokens > kMostTokens || tokens * experts > kMostLogits ||
        row_bytes % router::kLogitsStepBytes != 0 || !x.is_contiguous() ||
        !weight.is_contiguous() || (uintptr_t(x.data()) | uintptr_t(weight.data())) % 16 != 0) {
      return {};
    }
    const Device device = x.device();
    const Tensor logits = Tensor::empty({tokens, experts}, Scalar::kFloat32, device);
    const router::LogitsArgs args{x.data(),     weight.data(),  logits.data<float>(), int(tokens),
                                  int(experts), int(row_bytes), DType(x.dtype())};
    return launch_logits(args, device.gpu, device.current_stream()) ? logits : Tensor();
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor> forward(const Tensor& logits, const Options& options,
                                                     int64_t sets, const Tensor& bias,
                                                     const Tensor& mask, const Tensor& load,
                                                     const Tensor& logged, const Tensor& loss_scale,
                                                     nb::handle add_over_ranks) const {
    Call call(launch, logits, options, sets);
    Args& args = call.args;
    args.bias = call.data<float>("selection_bias", bias, Scalar::kFloat32, args.experts);
    args.mask = call.data<uint8_t>("mask", mask, Scalar::kBool, call.tokens);
    args.load = call.data<uint64_t>("load", load, Scalar::kInt64, args.experts);
    args.logged = call.data<float>("losses", logged, Scalar::kFloat32, router::kZ + 1);
    args.loss_scale = call.data<float>("loss_scale", loss_scale, Scalar::kFloat32, 1);
    const int64_t warp_tokens =
        loss_scale ? ceil_div(call.tokens, kTilesWithLosses * kBlockWarps) : 1;
    args.tile_tokens = std::max<int64_t>(warp_tokens, 1) * kBlockWarps;
    args.set_tiles = ceil_div(args.set_tokens, args.tile_tokens);

    const Tensor ids = call.allocate(args.ids, {call.tokens, args.top_k}, Scalar::kInt64);
    const Tensor weights = call.allocate(args.weights, {call.tokens, args.top_k}, Scalar::kFloat32);
    Tensor loss, losses, tile_sums, rank_sums, scratch;
    if (loss_scale) {
      loss = call.allocate(args.loss, {}, Scalar::kFloat32);
      losses = call.allocate(args.losses, {call.loss_count()}, Scalar::kFloat32);
      tile_sums = call.allocate(args.tile_sums, {args.tiles(), args.sums()}, Scalar::kFloat32);
    }
    if (!add_over_ranks.is_none()) {
      const int count = args.is_by_sequence ? int{router::kExpertSums} : args.sums();
      rank_sums = call.allocate(args.rank_sums, {count}, Scalar::kFloat32);
    }
    int64_t blocks = args.tiles();
    const int64_t block_words = kBlockWarps * args.scratch_words();
    if (block_words * 8 > kSharedBytes) {
      blocks = std::min(blocks, kMostScratchBytes / (block_words * 8));
      scratch = call.allocate(args.scratch, {blocks, block_words}, Scalar::kInt64);
    }

    call.launch(Kernel::kSelectExperts, blocks);
    if (losses) call.launch(Kernel::kLosses, 1);
    if (rank_sums) {
      add_over_ranks(rank_sums.object());
      call.launch(Kernel::kLossesOfRanks, 1);
    }
    return {ids, weights, loss, losses};
  }

  Tensor backward(const Tensor& logits, const Options& options, int64_t sets, const Tensor& ids,
                  const Tensor& losses, const Tensor& weight_gradients, const Tensor& loss_gradient,
                  bool is_bfloat16) const {
    Call call(launch, logits, options, sets);
    Args& args = call.args;
    const int64_t slots = call.tokens * args.top_k;
    args.ids = call.data<int64_t>("ids", ids, Scalar::kInt64, slots);
    args.weights = call.data<float>("gradient", weight_gradients, Scalar::kFloat32, slots);
    if (loss_gradient) {
      args.loss_gradient = call.data<float>("loss gradient", loss_gradient, Scalar::kFloat32, 1);
      args.losses = call.data<float>("losses", losses, Scalar::kFloat32, call.loss_count());
    }
    args.gradient_type = is_bfloat16 ? DType::kBFloat16 : DType::kFloat32;
    Tensor gradients = call.allocate(args.logit_gradients, {call.tokens, args.experts},
                                     scalar_of(args.gradient_type));
    call.launch(Kernel::kLogitGradients, ceil_div<int64_t>(call.tokens, kBlockWarps));
    return gradients;
  }
};

}  // namespace

void bind_router(nb::module_& module) {
  using nb::arg;
  nb::class_<Router>(module, "Router")
      .def("__init__",
           [](Router* self, const std::string& path) {
             new (self) Router{load_function<Launch>(path, "ep_launch_router"),
                               load_function<decltype(ep_launch_logits)>(path, "ep_launch_logits")};
           })
      .def("small_logits", &Router::small_logits,
           nb::sig("def small_logits(self, x: torch.Tensor, weight: torch.Tensor, /) -> "
                   "torch.Tensor | None"))
      .def("forward", &Router::forward, arg(), arg(), arg(), arg().none(), arg().none(),
           arg().none(), arg().none(), arg().none(), arg().none())
      .def("backward", &Router::backward, arg(), arg(), arg(), arg(), arg().none(), arg().none(),
           arg().none(), arg());
}

}  // namespace ep::bindings
