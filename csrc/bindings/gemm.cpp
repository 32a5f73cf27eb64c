#include "bindings/common.h"
#include "gemm/engine.h"

namespace ep::bindings {
namespace {

void bind_arguments(nb::module_& module) {
  nb::enum_<Product>(module, "Product")
      .value("FORWARD", Product::kForward)
      .value("TRANSPOSED", Product::kTransposed)
      .value("WEIGHT_GRADIENT", Product::kWeightGradient);
  nb::class_<PlanKey>(module, "PlanKey")
      .def(nb::init<>())
      .def_rw("device", &PlanKey::device)
      .def_rw("product", &PlanKey::product)
      .def_rw("dtype", &PlanKey::dtype)
      .def_rw("bias", &PlanKey::bias)
      .def_rw("alignment", &PlanKey::alignment)
      .def_rw("inputs", &PlanKey::inputs)
      .def_rw("outputs", &PlanKey::outputs)
      .def_rw("x_stride", &PlanKey::x_stride)
      .def_rw("weights_stride", &PlanKey::weights_stride)
      .def_rw("y_stride", &PlanKey::y_stride)
      .def_rw("expert_stride", &PlanKey::expert_stride)
      .def_rw("batch", &PlanKey::batch)
      .def_rw("split_k", &PlanKey::split_k)
      .def_rw("rows", &PlanKey::rows);
  nb::class_<ExpertGemm> gemm(module, "ExpertGemm");
  gemm.def(nb::init<>())
      .def_rw("shape", &ExpertGemm::shape)
      .def_rw("counts", &ExpertGemm::counts)
      .def_rw("batched", &ExpertGemm::batched)
      .def_rw("launch", &ExpertGemm::launch)
      .def_rw("tune", &ExpertGemm::tune)
      .def_rw("flush_bytes", &ExpertGemm::flush_bytes);
  def_pointer(gemm, "x", &ExpertGemm::x);
  def_pointer(gemm, "weights", &ExpertGemm::weights);
  def_pointer(gemm, "y", &ExpertGemm::y);
  def_pointer(gemm, "bias", &ExpertGemm::bias);
  def_pointer(gemm, "workspace", &ExpertGemm::workspace);
  def_pointer(gemm, "flush", &ExpertGemm::flush);
  module.attr("GEMM_WORKSPACE_BYTES") = kGemmWorkspaceBytes;
}

void bind_results(nb::module_& module) {
  nb::class_<TunedAlgorithm>(module, "TunedAlgorithm")
      .def(nb::init<>())
      .def_rw("key", &TunedAlgorithm::key)
      .def_rw("bytes", &TunedAlgorithm::bytes);
  nb::class_<GemmOutcome>(module, "GemmOutcome")
      .def_ro("unserved", &GemmOutcome::unserved)
      .def_ro("tuned", &GemmOutcome::tuned)
      .def_ro("rejected", &GemmOutcome::rejected);
  nb::class_<GemmStatistics>(module, "GemmStatistics")
      .def_ro("plans", &GemmStatistics::plans)
      .def_ro("hits", &GemmStatistics::hits)
      .def_ro("queries", &GemmStatistics::queries)
      .def_ro("misses", &GemmStatistics::misses)
      .def_ro("timings", &GemmStatistics::timings);
}

}  // namespace

void bind_gemm(nb::module_& module) {
  bind_arguments(module);
  bind_results(module);
  nb::class_<GemmEngine>(module, "GemmEngine")
      .def("run", &GemmEngine::run, WithoutGil())
      .def("adopt", &GemmEngine::adopt)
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
