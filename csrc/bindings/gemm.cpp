#include "bindings/common.h"
#include "gemm/engine.h"

namespace ep::bindings {

void bind_gemm(nb::module_& module) {
  nb::enum_<Product>(module, "Product")
      .value("FORWARD", Product::kForward)
      .value("INPUT_GRADIENT", Product::kInputGradient)
      .value("WEIGHT_GRADIENT", Product::kWeightGradient);
  nb::class_<ExpertGemm> gemm(module, "ExpertGemm");
  gemm.def(nb::init<>())
      .def_rw("product", &ExpertGemm::product)
      .def_rw("device", &ExpertGemm::device)
      .def_rw("dtype", &ExpertGemm::dtype)
      .def_rw("inputs", &ExpertGemm::inputs)
      .def_rw("outputs", &ExpertGemm::outputs)
      .def_rw("counts", &ExpertGemm::counts);
  def_pointer(gemm, "x", &ExpertGemm::x);
  def_pointer(gemm, "weights", &ExpertGemm::weights);
  def_pointer(gemm, "y", &ExpertGemm::y);
  def_pointer(gemm, "bias", &ExpertGemm::bias);

  nb::class_<GemmStatistics>(module, "GemmStatistics")
      .def_ro("plans", &GemmStatistics::plans)
      .def_ro("hits", &GemmStatistics::hits)
      .def_ro("queries", &GemmStatistics::queries)
      .def_ro("misses", &GemmStatistics::misses);
  nb::class_<GemmEngine>(module, "GemmEngine")
      .def("run", &GemmEngine::run, WithoutGil())
      .def("statistics", &GemmEngine::statistics);
  module.def("create_gemm_engine", [](const std::string& path) {
    using Create = decltype(ep_create_gemm_engine);
    return std::unique_ptr<GemmEngine>(load_function<Create>(path, "ep_create_gemm_engine")());
  });
}

}  // namespace ep::bindings
