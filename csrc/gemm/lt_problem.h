// One call of the Lt library, in the library's own descriptors.
//
// It computes D = op(A) * op(B) in column-major order, so it sees each of our matrices transposed:
// X is inputs by rows, Y is outputs by rows, and W is inputs by outputs unless it is transposed.
//
//   forward          Y = W^T * X    the row count is the library's n
//   transposed       Y = W * X      n again
//   weight gradient  W = X * Y^T    k, the dimension that is summed over
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "gemm/lt_engine.h"
#include "gemm/lt_names.h"
#include "platform/gpu/vendor.h"

namespace ep::lt {

inline constexpr int kMostCandidates = 8;

template <auto kDestroy>
struct Destroy {
  template <class Raw>
  void operator()(Raw raw) const {
    static_cast<void>(kDestroy(raw));
  }
};

template <class Raw, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Raw>, Destroy<kDestroy>>;

inline std::string describe(const PlanKey& key) {
  constexpr const char* kKinds[] = {"forward GEMM", "transposed GEMM", "weight gradient"};
  constexpr const char* kDTypes[] = {"bfloat16", "float32", "float16"};
  return std::string("a ") + kDTypes[int(key.dtype)] + " " + kKinds[int(key.kind)] + " of " +
         (key.batch > 1 ? std::to_string(key.batch) + " times " : "") + std::to_string(key.rows) +
         " rows, " + std::to_string(key.inputs) + " inputs and " + std::to_string(key.outputs) +
         " outputs";
}

inline void check(Status status, const char* call, const PlanKey& key) {
  if (status == kSuccess) return;
  throw std::runtime_error(std::string(call) + " failed with status " +
                           std::to_string(int(status)) + " for " + describe(key));
}

#define EP_LT_CALL(key, name, ...) check(EP_LT(name)(__VA_ARGS__), EP_LT_LIBRARY #name, key)

inline void check_runtime(EP_GPU(Error_t) error, const char* doing, const PlanKey& key) {
  if (error == EP_GPU(Success)) return;
  platform::check(error, (std::string(doing) + " for " + describe(key)).c_str());
}

inline EP_GPU(Stream_t) stream_of(const ExpertGemm& gemm) {
  return reinterpret_cast<EP_GPU(Stream_t)>(gemm.stream);
}

class Problem {
 public:
  // `shape.rows` is exact here. The operands are those of the first expert in the batch.
  Problem(Handle library, const PlanKey& shape, const Operands& operands, const ExpertGemm& gemm)
      : library_(library),
        shape_(shape),
        operands_(operands),
        gemm_(gemm),
        operation_(make_operation()) {
    const bool transposed = shape.kind == GemmKind::kTransposed;
    a_ =
        matrix(transposed ? shape.outputs : shape.inputs, transposed ? shape.inputs : shape.outputs,
               shape.weights_stride, shape.expert_stride);
    b_ = matrix(shape.inputs, shape.rows, shape.x_stride, shape.rows * shape.x_stride);
    d_ = matrix(shape.outputs, shape.rows, shape.y_stride, shape.rows * shape.y_stride);
    assign_roles(a_, b_, d_);
  }

  const PlanKey& shape() const { return shape_; }
  const ExpertGemm& gemm() const { return gemm_; }

  // The problem that stands for a whole key. It is never launched.
  Problem typical(const PlanKey& key) const {
    Operands operands = operands_;
    if (operands.bias != nullptr) {
      // The heuristic may look at this pointer, so it gets the worst that the key allows.
      constexpr uintptr_t kBlock = 256;
      const uintptr_t block = reinterpret_cast<uintptr_t>(operands.bias) / kBlock * kBlock;
      operands.bias = reinterpret_cast<const char*>(block + key.alignment);
    }
    return Problem(library_, key, operands, gemm_);
  }

  // The heuristic's offers, best first. It may succeed and have none.
  std::vector<Algorithm> query() const {
    EP_LT(MatmulPreference_t) raw = nullptr;
    EP_LT_CALL(shape_, MatmulPreferenceCreate, &raw);
    const Owned<decltype(raw), EP_LT(MatmulPreferenceDestroy)> preference(raw);
    const auto prefer = [&](auto attribute, auto value) {
      EP_LT_CALL(shape_, MatmulPreferenceSetAttribute, raw, attribute, &value, sizeof(value));
    };
    prefer(EP_LT_CONSTANT(MATMUL_PREF_MAX_WORKSPACE_BYTES), kGemmWorkspaceBytes);
    limit_search(prefer, shape_.alignment);

    EP_LT(MatmulHeuristicResult_t) offers[kMostCandidates]{};
    int found = 0;
    const Status status =
        EP_LT(MatmulAlgoGetHeuristic)(library_, operation_.get(), a_.get(), b_.get(), d_.get(),
                                      d_.get(), raw, kMostCandidates, offers, &found);
    if (status == EP_BLAS_CONSTANT(STATUS_NOT_SUPPORTED)) return {};
    check(status, EP_LT_LIBRARY "MatmulAlgoGetHeuristic", shape_);
    std::vector<Algorithm> algorithms;
    for (int index = 0; index < found; ++index) {
      if (offers[index].state != kSuccess) continue;
      Algorithm& algorithm = offers[index].algo;
      if (shape_.split_k == 0 || split(algorithm)) algorithms.push_back(algorithm);
    }
    return algorithms;
  }

  bool accepts(Algorithm algorithm) const {
    size_t workspace = 0;
    const Status status = check_algorithm(library_, operation_.get(), a_.get(), b_.get(), d_.get(),
                                          algorithm, workspace);
    if (is_refusal(status)) return false;
    check(status, kCheckCall, shape_);
    return workspace <= kGemmWorkspaceBytes;
  }

  // False if the library turns the algorithm down after all: its check does not see everything.
  bool launch(const Algorithm& algorithm) const {
    char *a = operands_.weights, *b = operands_.x, *d = operands_.y;
    assign_roles(a, b, d);
    const Status status = EP_LT(Matmul)(library_, operation_.get(), &kOne, a, a_.get(), b, b_.get(),
                                        &kZero, d, d_.get(), d, d_.get(), &algorithm,
                                        gemm_.workspace, kGemmWorkspaceBytes, stream_of(gemm_));
    if (is_refusal(status)) return false;
    check(status, EP_LT_LIBRARY "Matmul", shape_);
    return true;
  }

 private:
  using Operation = Owned<EP_LT(MatmulDesc_t), EP_LT(MatmulDescDestroy)>;
  using Matrix = Owned<EP_LT(MatrixLayout_t), EP_LT(MatrixLayoutDestroy)>;

  static bool is_refusal(Status status) {
    return status == EP_BLAS_CONSTANT(STATUS_NOT_SUPPORTED) ||
           status == EP_BLAS_CONSTANT(STATUS_INVALID_VALUE) ||
           status == EP_BLAS_CONSTANT(STATUS_ARCH_MISMATCH);
  }

  // From (W, X, Y) to (A, B, D).
  template <class T>
  void assign_roles(T& a, T& b, T& d) const {
    if (shape_.kind != GemmKind::kWeightGradient) return;
    std::swap(a, b);
    std::swap(b, d);
  }

  bool split(Algorithm& algorithm) const {
    const auto checked = [&](Status status, const char* call) { check(status, call, shape_); };
    return split_sums(algorithm, shape_.split_k, checked) && accepts(algorithm);
  }

  Matrix matrix(int64_t height, int64_t width, int64_t stride, int64_t batch_stride) const {
    const auto type = shape_.dtype == DType::kBFloat16  ? EP_REAL(16BF)
                      : shape_.dtype == DType::kFloat16 ? EP_REAL(16F)
                                                        : EP_REAL(32F);
    EP_LT(MatrixLayout_t) raw = nullptr;
    EP_LT_CALL(shape_, MatrixLayoutCreate, &raw, type, height, width, stride);
    Matrix layout(raw);
    const auto set = [&](auto attribute, auto value) {
      EP_LT_CALL(shape_, MatrixLayoutSetAttribute, raw, attribute, &value, sizeof(value));
    };
    if (shape_.batch > 1) {
      set(EP_LT_CONSTANT(MATRIX_LAYOUT_BATCH_COUNT), shape_.batch);
      set(EP_LT_CONSTANT(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET), batch_stride);
    }
    return layout;
  }

  Operation make_operation() const {
    EP_LT(MatmulDesc_t) raw = nullptr;
    EP_LT_CALL(shape_, MatmulDescCreate, &raw, EP_BLAS_CONSTANT(COMPUTE_32F), EP_REAL(32F));
    Operation operation(raw);
    const auto set = [&](auto attribute, auto value) {
      EP_LT_CALL(shape_, MatmulDescSetAttribute, raw, attribute, &value, sizeof(value));
    };
    const auto transposed_in = [&](GemmKind which) -> int32_t {
      return shape_.kind == which ? EP_BLAS_CONSTANT(OP_T) : EP_BLAS_CONSTANT(OP_N);
    };
    set(EP_LT_CONSTANT(MATMUL_DESC_TRANSA), transposed_in(GemmKind::kForward));
    set(EP_LT_CONSTANT(MATMUL_DESC_TRANSB), transposed_in(GemmKind::kWeightGradient));
    if (shape_.bias) {
      set(EP_LT_CONSTANT(MATMUL_DESC_EPILOGUE), uint32_t{EP_LT_CONSTANT(EPILOGUE_BIAS)});
      set(EP_LT_CONSTANT(MATMUL_DESC_BIAS_POINTER), operands_.bias);
      if (shape_.batch > 1) set_bias_stride(set, shape_.outputs);
    }
    return operation;
  }

  Handle library_;
  PlanKey shape_;
  Operands operands_;
  const ExpertGemm& gemm_;
  Operation operation_;
  Matrix a_, b_, d_;
};

}  // namespace ep::lt
