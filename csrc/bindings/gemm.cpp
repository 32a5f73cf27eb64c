#include "bindings/gemm.h"

#include <bit>
#include <numeric>

namespace ep::bindings {
namespace {

nb::object intern(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// Looked up once, since making an attribute's name takes longer than reading a tensor.
struct Names {
  nb::object tensor = nb::module_::import_("torch").attr("Tensor");
  nb::object weight_gradient = nb::module_::import_("ep.gemm.problems").attr("WeightGradient");
  nb::object kinds = nb::module_::import_("ep.gemm.activations").attr("KINDS");
  nb::object grad = intern("grad"), x = intern("x"), weights = intern("weights"),
             groups = intern("groups"), out = intern("out"), bias = intern("bias"),
             activation = intern("activation"), preactivation = intern("preactivation"),
             backward = intern("backward"), values = intern("values"), scales = intern("scales"),
             kind = intern("kind"), interleaved = intern("interleaved"),
             constants = intern("constants"), weighting = intern("weighting"),
             transfer = intern("transfer"), sms = intern("sms"), cast = intern("cast");
};

// Never destroyed, since Python may have ended by then. A static's guard could deadlock on the GIL.
const Names& names() {
  static const Names* instance = nullptr;
  if (instance == nullptr) instance = new Names;
  return *instance;
}

// The values and the scales of an operand that may be quantised.
std::pair<Tensor, Tensor> read_operand(const nb::object& operand) {
  if (PyObject_TypeCheck(operand.ptr(), reinterpret_cast<PyTypeObject*>(names().tensor.ptr()))) {
    return {Tensor(operand), Tensor()};
  }
  return {Tensor(operand.attr(names().values)), Tensor(operand.attr(names().scales))};
}

// What decides a GEMM's plan: the bucket of rows, whether the counts are on the host, and the rest.
// That has each operand's own strides and alignment, since an engine may refuse any of them.
nb::object key_of(nb::handle problem) {
  constexpr uintptr_t kAlignment = 16;  // bytes; no built-in engine asks for more
  const Gemm gemm(problem);
  const auto counts = gemm.host_counts();
  const int64_t rows = counts ? std::reduce(counts->begin(), counts->end())
                              : gemm.x.size(0) * (gemm.grad_scales ? gemm.x.size(2) : 1);
  if (rows == 0 || gemm.experts == 0 || gemm.outputs == 0 || gemm.inputs == 0) return nb::none();

  std::vector<int64_t> rest;
  rest.reserve(48);
  rest = {gemm.out.device().gpu, gemm.experts,     gemm.outputs, gemm.inputs,
          gemm.activation,       gemm.interleaved, gemm.backward};
  const auto add = [&](const Tensor& tensor) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.data());
    rest.push_back(tensor ? int(tensor.dtype()) * kAlignment + address % kAlignment : -1);
    return bool(tensor);
  };
  for (const Tensor* matrix :
       {&gemm.grad, &gemm.x, &gemm.weights, &gemm.out, &gemm.bias, &gemm.preactivation}) {
    if (!add(*matrix)) continue;
    for (int dim = 0; dim < matrix->dim(); ++dim) rest.push_back(matrix->stride(dim));
  }
  // The strides of rows' scales may follow the row count, so they stay out.
  for (const Tensor* scales : {&gemm.x_scales, &gemm.weight_scales}) {
    const int last = scales->dim() - 1;
    if (add(*scales)) rest.insert(rest.end(), {scales->size(last), scales->stride(last) == 1});
  }
  // As `row_bucket` of ep/gemm/engine.py.
  const int64_t bucket = int64_t{1} << std::bit_width(uint64_t(2 * rows / (3 * gemm.experts)));
  return nb::make_tuple(bucket, bool(counts), nb::bytes(rest.data(), rest.size() * sizeof(rows)));
}

}  // namespace

Gemm::Gemm(nb::handle problem) : groups(nb::borrow<nb::tuple>(problem.attr(names().groups))) {
  const Names& name = names();
  std::tie(x, x_scales) = read_operand(problem.attr(name.x));
  out = Tensor(problem.attr(name.out));
  transfer = problem.attr(name.transfer);
  sms = nb::cast<std::optional<int>>(problem.attr(name.sms)).value_or(0);
  if (problem.type().is(name.weight_gradient)) {
    std::tie(grad, grad_scales) = read_operand(problem.attr(name.grad));
  } else {
    std::tie(weights, weight_scales) = read_operand(problem.attr(name.weights));
    bias = Tensor(problem.attr(name.bias));
    preactivation = Tensor(problem.attr(name.preactivation));
    if (const nb::object own = problem.attr(name.activation); !own.is_none()) {
      activation = int(PySequence_Index(name.kinds.ptr(), own.attr(name.kind).ptr()));
      interleaved = nb::cast<bool>(own.attr(name.interleaved));
      backward = nb::cast<bool>(problem.attr(name.backward));
      const nb::object constants = own.attr(name.constants);
      alpha = nb::cast<float>(constants[0]), limit = nb::cast<float>(constants[1]);
      if (const nb::object rows = problem.attr(name.cast); !rows.is_none())
        std::tie(cast, cast_scales) = read_operand(rows);
    }
    if (const nb::object parts = problem.attr(name.weighting); !parts.is_none()) {
      row_weights = Tensor(parts[0]), activated = Tensor(parts[1]), dots = Tensor(parts[2]);
    }
  }
  const Tensor& stack = grad ? out : weights;
  experts = stack.size(0), outputs = stack.size(1), inputs = x.size(1);
}

std::optional<std::vector<int64_t>> Gemm::host_counts() const {
  return nb::cast<std::optional<std::vector<int64_t>>>(groups[1]);
}

void bind_gemm(nb::module_& module) {
  module.def("gemm_key", &key_of,
             nb::sig("def gemm_key(problem: object, /) -> tuple[int, bool, bytes] | None"),
             "The plan cache's key. None for a GEMM without experts, rows, inputs or outputs.");
  module.def(
      "empty_rows",
      [](const Tensor& like, int64_t rows, int64_t columns) {
        return Tensor::empty({rows, columns}, like.dtype(), like.device());
      },
      "As `like.new_empty`, in half the time.");
  bind_lt(module);
}

}  // namespace ep::bindings
