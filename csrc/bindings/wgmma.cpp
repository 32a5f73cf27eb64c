#include "bindings/common.h"
#include "gemm/wgmma/product.h"

namespace ep::bindings {

void bind_wgmma(nb::module_& module) {
  using wgmma::ActivationKind, wgmma::Form, wgmma::Operand;
  nb::enum_<Form>(module, "WgmmaForm")
      .value("PLAIN", Form::kPlain)
      .value("TRANSPOSED", Form::kTransposed)
      .value("WEIGHT_GRADIENT", Form::kWeightGradient)
      .value("FP8_WEIGHTS", Form::kFp8Weights)
      .value("FP8", Form::kFp8)
      .value("INT4_WEIGHTS", Form::kInt4Weights);
  module.def("wgmma_most_tile_rows", [](Form form) { return wgmma::most_tile_rows(form); });
  module.def("wgmma_step_terms", [](Form form) { return wgmma::step_terms(form); });
  module.def("wgmma_stages", [](Form form, int rows) { return wgmma::Room(form, rows).stages; });
  module.attr("WGMMA_TILE_COLUMNS") = wgmma::kTileColumns;
  module.attr("WGMMA_MOST_STAGES") = wgmma::kMostStages;

  nb::class_<wgmma::Product> product(module, "WgmmaProduct");
  product.def(
      "__init__",
      [](wgmma::Product* self, Form form, DType dtype, int experts, int rows, int inputs,
         int outputs, uintptr_t offsets) {
        *new (self) wgmma::Product = {.form = form,
                                      .dtype = dtype,
                                      .experts = experts,
                                      .rows = rows,
                                      .inputs = inputs,
                                      .outputs = outputs,
                                      .offsets = reinterpret_cast<const int32_t*>(offsets)};
      },
      nb::arg("form"), nb::arg("dtype"), nb::arg("experts"), nb::arg("rows"), nb::arg("inputs"),
      nb::arg("outputs"), nb::arg("offsets"));
  // Each takes an address and two strides.
  const auto def_operand = [&](const char* name, Operand wgmma::Product::* operand) {
    product.def(name, [operand](wgmma::Product& self, uintptr_t data, int64_t row, int64_t other) {
      self.*operand = {reinterpret_cast<char*>(data), row, other};
    });
  };
  def_operand("set_x", &wgmma::Product::x);
  def_operand("set_weights", &wgmma::Product::weights);
  def_operand("set_out", &wgmma::Product::out);
  def_operand("set_bias", &wgmma::Product::bias);
  def_operand("set_preactivation", &wgmma::Product::preactivation);
  def_operand("set_x_scales", &wgmma::Product::x_scales);
  def_operand("set_weight_scales", &wgmma::Product::weight_scales);
  product.def_rw("group", &wgmma::Product::group)
      .def("set_activation", [](wgmma::Product& self, int kind, bool interleaved, bool backward,
                                float alpha, float limit) {
        self.activation = {ActivationKind(kind), interleaved, backward, alpha, limit};
      });

  nb::class_<wgmma::Traits>(module, "WgmmaTraits")
      .def(nb::init<int, int, int>(), nb::arg("tile_rows"), nb::arg("stages"), nb::arg("cluster"));
  nb::class_<wgmma::Engine>(module, "WgmmaEngine").def("run", &wgmma::Engine::run, WithoutGil());
  module.def("create_wgmma_engine", [](const std::string& path) {
    using Create = decltype(ep_create_wgmma_engine);
    return std::unique_ptr<wgmma::Engine>(load_function<Create>(path, "ep_create_wgmma_engine")());
  });
}

}  // namespace ep::bindings
