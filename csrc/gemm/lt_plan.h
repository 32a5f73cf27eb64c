// One algorithm of the Lt library, chosen for one key.
//
// The library computes D = op(A) * op(B) in column-major order, so it sees each of our matrices
// transposed: X is inputs by rows, W is inputs by outputs, and Y is outputs by rows.
//
//   forward          Y = W^T * X    the row count is the library's n
//   input gradient   X = W * Y      n again
//   weight gradient  W = X * Y^T    k, the dimension that is summed over
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "gemm/lt_names.h"
#include "gemm/plan_cache.h"
#include "platform/gpu/vendor.h"

namespace ep::lt {

inline constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;

template <auto kDestroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    static_cast<void>(kDestroy(handle));
  }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Library = Owned<EP_LT(Handle_t), EP_LT(Destroy)>;
using Operation = Owned<EP_LT(MatmulDesc_t), EP_LT(MatmulDescDestroy)>;
using Matrix = Owned<EP_LT(MatrixLayout_t), EP_LT(MatrixLayoutDestroy)>;
using Preference = Owned<EP_LT(MatmulPreference_t), EP_LT(MatmulPreferenceDestroy)>;

inline void check(EP_BLAS(Status_t) status, const char* call, const PlanKey& key) {
  if (status == EP_BLAS_CONSTANT(STATUS_SUCCESS)) return;
  throw std::runtime_error(EP_LT_LIBRARY + std::string(call) + " failed with status " +
                           std::to_string(int(status)) + " for up to " + std::to_string(key.rows) +
                           " rows of " + std::to_string(key.inputs) + " inputs and " +
                           std::to_string(key.outputs) + " outputs");
}

struct Operands {
  int64_t rows;
  void* x;
  void* weights;
  void* y;
  const void* bias;
};

template <class T>
struct Roles {
  T a;
  T b;
  T d;
};

template <class T>
Roles<T> assign_roles(Product product, T x, T weights, T y) {
  if (product == Product::kForward) return {std::move(weights), std::move(x), std::move(y)};
  if (product == Product::kInputGradient) return {std::move(weights), std::move(y), std::move(x)};
  return {std::move(x), std::move(y), std::move(weights)};
}

class Plan {
 public:
  Plan(EP_LT(Handle_t) library, const PlanKey& key, const void* bias)
      : library_(library), key_(key) {
    EP_LT(MatmulPreference_t) raw = nullptr;
    check(EP_LT(MatmulPreferenceCreate)(&raw), "MatmulPreferenceCreate", key_);
    const Preference preference(raw);
    const auto prefer = [&](auto attribute, auto value) {
      check(EP_LT(MatmulPreferenceSetAttribute)(raw, attribute, &value, sizeof(value)),
            "MatmulPreferenceSetAttribute", key_);
    };
    prefer(EP_LT_CONSTANT(MATMUL_PREF_MAX_WORKSPACE_BYTES), kWorkspaceBytes);
    limit_alignment(prefer, key.alignment);
    keep_sums_in_f32(prefer);

    const auto [a, b, d] = matrices(key.rows);
    EP_LT(MatmulHeuristicResult_t) best{};
    int found = 0;
    const auto status = EP_LT(MatmulAlgoGetHeuristic)(
        library, operation(bias).get(), a.get(), b.get(), d.get(), d.get(), raw, 1, &best, &found);
    if (status == EP_BLAS_CONSTANT(STATUS_NOT_SUPPORTED)) return;
    check(status, "MatmulAlgoGetHeuristic", key_);
    if (found > 0) algorithm_ = best.algo;
  }

  bool found() const { return algorithm_.has_value(); }

  // False if the algorithm turns down a row count other than its own, as some do with one row.
  // Without an algorithm the library chooses on every call.
  bool run(const Operands& operands, void* workspace, Stream stream) const {
    const Operation product = operation(operands.bias);
    const auto [a, b, d] = matrices(operands.rows);
    const auto data = assign_roles(key_.product, operands.x, operands.weights, operands.y);
    const float one = 1.0f;
    const float zero = 0.0f;
    const auto status =
        EP_LT(Matmul)(library_, product.get(), &one, data.a, a.get(), data.b, b.get(), &zero,
                      data.d, d.get(), data.d, d.get(), found() ? &*algorithm_ : nullptr, workspace,
                      kWorkspaceBytes, reinterpret_cast<EP_GPU(Stream_t)>(stream));
    const bool turned_down = status == EP_BLAS_CONSTANT(STATUS_NOT_SUPPORTED) ||
                             status == EP_BLAS_CONSTANT(STATUS_INVALID_VALUE);
    if (turned_down && operands.rows != key_.rows) return false;
    check(status, "Matmul", key_);
    return true;
  }

 private:
  Roles<Matrix> matrices(int64_t rows) const {
    return assign_roles(key_.product, matrix(key_.inputs, rows), matrix(key_.inputs, key_.outputs),
                        matrix(key_.outputs, rows));
  }

  Matrix matrix(int64_t height, int64_t width) const {
    const auto type = key_.dtype == DType::kBFloat16  ? EP_REAL(16BF)
                      : key_.dtype == DType::kFloat16 ? EP_REAL(16F)
                                                      : EP_REAL(32F);
    EP_LT(MatrixLayout_t) raw = nullptr;
    check(EP_LT(MatrixLayoutCreate)(&raw, type, height, width, height), "MatrixLayoutCreate", key_);
    return Matrix(raw);
  }

  // Made per call: it holds the bias pointer, and threads share a plan.
  Operation operation(const void* bias) const {
    EP_LT(MatmulDesc_t) raw = nullptr;
    check(EP_LT(MatmulDescCreate)(&raw, EP_BLAS_CONSTANT(COMPUTE_32F), EP_REAL(32F)),
          "MatmulDescCreate", key_);
    Operation product(raw);
    const auto set = [&](auto attribute, auto value) {
      check(EP_LT(MatmulDescSetAttribute)(raw, attribute, &value, sizeof(value)),
            "MatmulDescSetAttribute", key_);
    };
    const auto transposed_in = [&](Product which) -> int32_t {
      return key_.product == which ? EP_BLAS_CONSTANT(OP_T) : EP_BLAS_CONSTANT(OP_N);
    };
    set(EP_LT_CONSTANT(MATMUL_DESC_TRANSA), transposed_in(Product::kForward));
    set(EP_LT_CONSTANT(MATMUL_DESC_TRANSB), transposed_in(Product::kWeightGradient));
    if (key_.bias) {
      set(EP_LT_CONSTANT(MATMUL_DESC_EPILOGUE), uint32_t{EP_LT_CONSTANT(EPILOGUE_BIAS)});
      set(EP_LT_CONSTANT(MATMUL_DESC_BIAS_POINTER), bias);
    }
    return product;
  }

  EP_LT(Handle_t) library_;
  PlanKey key_;
  std::optional<EP_LT(MatmulAlgo_t)> algorithm_;
};

}  // namespace ep::lt
