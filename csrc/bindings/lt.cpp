#include <nanobind/stl/tuple.h>

#include "bindings/gemm.h"
#include "gemm/lt_engine.h"

namespace ep::bindings {
namespace {

// A key but for its device, in the order of _ALGORITHM_KEY in ep/gemm/planning/records.py.
using Fields = std::tuple<GemmKind, DType, bool, uint32_t, int64_t, int64_t, int64_t, int64_t,
                          int64_t, int64_t, int32_t, int32_t, int64_t>;

auto fields_of(PlanKey& key) {
  return std::tie(key.kind, key.dtype, key.bias, key.alignment, key.inputs, key.outputs,
                  key.x_stride, key.weights_stride, key.y_stride, key.expert_stride, key.batch,
                  key.split_k, key.rows);
}

// The library takes no rows that overlap, as those of an expanded tensor do.
Tensor without_overlap(const Tensor& matrix) {
  const bool overlaps = matrix.stride(matrix.dim() - 2) < matrix.shape().back();
  return overlaps ? Tensor(matrix.object().attr("contiguous")()) : matrix;
}

// A single row may claim any.
int64_t leading_stride(const Tensor& matrix) {
  return std::max(matrix.stride(matrix.dim() - 2), matrix.shape().back());
}

// The GEMM has no activation, and its counts are on the host. With `flush`, algorithms are timed.
auto run(GemmEngine& engine, nb::handle problem, int split_k, bool batched, bool launch,
         const Tensor& flush, Stream stream) {
  const Gemm gemm(problem);
  const GemmKind kind = gemm.is_weight_gradient() ? GemmKind::kWeightGradient
                        : gemm.is_transposed()    ? GemmKind::kTransposed
                                                  : GemmKind::kForward;
  const Tensor x = without_overlap(gemm.x);
  Tensor weights = gemm.out, y = gemm.out;
  if (gemm.is_weight_gradient()) {
    y = without_overlap(gemm.grad);
  } else {
    weights = without_overlap(gemm.is_transposed() ? Tensor(gemm.weights.object().attr("mT"))
                                                   : gemm.weights);
  }
  // torch's allocator gives no two streams or graphs the same block at once.
  const Tensor workspace = Tensor::empty({kGemmWorkspaceBytes}, Scalar::kUInt8, y.device());
  const ExpertGemm call{.shape = {.device = std::max(y.device().gpu, 0),
                                  .kind = kind,
                                  .dtype = DType(y.dtype()),
                                  .inputs = gemm.inputs,
                                  .outputs = gemm.outputs,
                                  .x_stride = leading_stride(x),
                                  .weights_stride = leading_stride(weights),
                                  .y_stride = leading_stride(y),
                                  .expert_stride = weights.stride(0),
                                  .split_k = split_k},
                        .operands = {x.data(), weights.data(), y.data(), gemm.bias.data()},
                        .counts = gemm.host_counts().value(),
                        .batched = batched,
                        .launch = launch,
                        .workspace = workspace.data(),
                        .flush = flush.data(),
                        .flush_bytes = flush ? flush.size(0) : 0,
                        .stream = stream};
  GemmOutcome outcome = [&] {
    const nb::gil_scoped_release no_gil;
    return engine.run(call);
  }();
  std::vector<std::tuple<Fields, nb::bytes>> tuned;
  for (auto& [key, bytes] : outcome.tuned) {
    tuned.emplace_back(fields_of(key), nb::bytes(bytes.data(), bytes.size()));
  }
  return std::tuple{outcome.unserved, tuned, outcome.rejected};
}

}  // namespace

void bind_lt(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<GemmKind>(module, "GemmKind")
      .value("FORWARD", GemmKind::kForward)
      .value("TRANSPOSED", GemmKind::kTransposed)
      .value("WEIGHT_GRADIENT", GemmKind::kWeightGradient);
  nb::class_<GemmEngine>(module, "GemmEngine")
      .def("run", &run, "problem"_a, "split_k"_a, "batched"_a, "launch"_a, "flush"_a.none(),
           "stream"_a)
      .def("adopt",
           [](GemmEngine& self, int device, const Fields& fields, const nb::bytes& algorithm) {
             PlanKey key{.device = device};
             fields_of(key) = fields;
             self.adopt(key, view_of(algorithm));
           })
      .def("clear", &GemmEngine::clear)
      .def("statistics", &GemmEngine::statistics)
      .def("version", &GemmEngine::version)
      .def_prop_ro("splits_sums", &GemmEngine::splits_sums)
      .def_prop_ro("batches_biases", &GemmEngine::batches_biases);
  module.def("create_gemm_engine", [](const std::string& path) {
    using Create = decltype(ep_create_gemm_engine);
    return std::unique_ptr<GemmEngine>(load_function<Create>(path, "ep_create_gemm_engine")());
  });
}

}  // namespace ep::bindings
