// The GEMMs of ep/gemm/problems.py, as the native engines read them.
#pragma once

#include "bindings/tensor.h"

namespace ep::bindings {

// A GroupedGemm or a WeightGradient. The tensors that it lacks are false.
struct Gemm {
  explicit Gemm(nb::handle problem);

  bool is_weight_gradient() const { return bool(grad); }
  bool is_transposed() const { return weights && !weight_scales && weights.stride(2) != 1; }
  Tensor offsets() const { return Tensor(groups[0]); }
  std::optional<std::vector<int64_t>> host_counts() const;

  Tensor grad, grad_scales, x, x_scales, weights, weight_scales, out, bias, preactivation;
  Tensor row_weights, activated, dots, cast, cast_scales;
  nb::tuple groups;
  nb::object transfer;
  int sms;  // or 0
  int64_t experts, outputs, inputs;
  int activation = -1;  // its place in KINDS
  bool interleaved = false;
  bool backward = false;
  float alpha = 0;
  float limit = 0;
};

void bind_lt(nb::module_&);

}  // namespace ep::bindings
