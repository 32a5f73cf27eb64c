#include <nanobind/stl/tuple.h>

#include "bindings/gemm.h"
#include "bindings/transfer.h"
#include "gemm/wgmma/problem.h"

namespace ep::bindings {
namespace {

using wgmma::Form;

Form form_of(const Gemm& gemm) {
  if (gemm.is_weight_gradient())
    return gemm.x_scales ? Form::kFp8WeightGradient : Form::kWeightGradient;
  if (!gemm.weight_scales) return gemm.is_transposed() ? Form::kTransposed : Form::kPlain;
  if (gemm.weight_scales.dtype() == Scalar::kUInt8) return Form::kMxfp4Weights;
  if (gemm.weights.dtype() == Scalar::kUInt8) return Form::kInt4Weights;
  return gemm.x_scales ? Form::kFp8 : Form::kFp8Weights;
}

// Its rows run along the dimension `rows`, which in a stack comes after the experts'.
wgmma::Operand operand_of(const Tensor& tensor, int rows) {
  if (!tensor) return {};
  return {tensor.data(), tensor.stride_bytes(rows), rows > 0 ? tensor.stride_bytes(0) : 0};
}

wgmma::Problem problem_of(const Gemm& gemm) {
  wgmma::Problem problem{.form = form_of(gemm),
                         .dtype = DType(gemm.out.dtype()),
                         .experts = int32_t(gemm.experts),
                         .rows = int32_t(gemm.grad ? gemm.x.size(0) : gemm.out.size(0)),
                         .inputs = int32_t(gemm.inputs),
                         .outputs = int32_t(gemm.outputs),
                         .offsets = gemm.offsets().data<const int32_t>(),
                         .x = operand_of(gemm.x, gemm.x.dim() - 2),
                         .weights = operand_of(gemm.weights, gemm.is_transposed() ? 2 : 1),
                         .out = operand_of(gemm.out, gemm.out.dim() - 2),
                         .bias = operand_of(gemm.bias, 0),
                         .preactivation = operand_of(gemm.preactivation, 0),
                         .x_scales = operand_of(gemm.x_scales, 0),
                         .weight_scales = operand_of(gemm.weight_scales, 1),
                         .row_weights = gemm.row_weights.data<const float>(),
                         .activated = operand_of(gemm.activated, 0),
                         .dots = operand_of(gemm.dots, 0),
                         .cast = operand_of(gemm.cast, 0),
                         .cast_scales = operand_of(gemm.cast_scales, 0)};
  if (!gemm.transfer.is_none()) {
    RowTransfer& transfer = problem.transfer = nb::cast<const Transfer&>(gemm.transfer).args;
    const Tensor& own = transfer.direction == Direction::kCombine ? gemm.out : gemm.x;
    transfer.signals_per_row = !gemm.grad && transfer.rows == own.data();
    if (problem.signals_rows()) transfer.awaited_rows = problem.offsets + problem.experts;
  }
  if (gemm.is_weight_gradient()) {
    problem.weights = std::exchange(problem.x, operand_of(gemm.grad, gemm.grad.dim() - 2));
    problem.weight_scales = std::exchange(problem.x_scales, operand_of(gemm.grad_scales, 0));
    std::swap(problem.inputs, problem.outputs);
  }
  if (gemm.x_scales) problem.x_scales.other_stride = gemm.x_scales.stride_bytes(1);
  if (has_nibbles(problem.form)) problem.group = gemm.inputs / gemm.weight_scales.size(2);
  if (gemm.activation >= 0) {
    problem.activation = {wgmma::ActivationKind(gemm.activation), gemm.interleaved, gemm.backward,
                          gemm.alpha, gemm.limit};
  }
  return problem;
}

void run(wgmma::Engine& engine, nb::handle object, int tile_rows, int stages, int cluster) {
  const Gemm gemm(object);
  const wgmma::Problem problem = problem_of(gemm);
  const Device device = gemm.out.device();
  const Stream stream = device.current_stream();
  const nb::gil_scoped_release no_gil;
  engine.run(problem, {tile_rows, stages, cluster, gemm.sms}, device.gpu, stream);
}

auto tiles_of(nb::handle problem) {
  const Form form = form_of(Gemm(problem));
  std::vector<std::tuple<std::tuple<int, int, int>, int>> tiles;
  for (int rows = wgmma::kMostTileRows; rows > 0; rows -= wgmma::load_unit(form)) {
    const int height = round_up(rows, wgmma::row_unit(form));
    tiles.push_back({{rows, wgmma::kTileColumns, wgmma::step_terms(form)},
                     wgmma::SharedMemoryLayout(form, height).stages});
  }
  return tiles;
}

}  // namespace

void bind_wgmma(nb::module_& module) {
  module.def("wgmma_tiles", &tiles_of, "A GEMM's tiles, highest first, and the stages that fit.");
  module.attr("WGMMA_MOST_STAGES") = wgmma::kMostStages;
  nb::class_<wgmma::Engine>(module, "WgmmaEngine").def("run", &run);
  module.def("create_wgmma_engine", [](const std::string& path) {
    using Create = decltype(ep_create_wgmma_engine);
    return std::unique_ptr<wgmma::Engine>(load_function<Create>(path, "ep_create_wgmma_engine")());
  });
}

}  // namespace ep::bindings
