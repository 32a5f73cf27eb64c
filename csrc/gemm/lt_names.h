// cuBLASLt and hipBLASLt under one set of names, with what only one of them has.
#pragma once

#ifdef EP_PLATFORM_CUDA
#include <cublasLt.h>
#define EP_LT(name) cublasLt##name
#define EP_LT_CONSTANT(name) CUBLASLT_##name
#define EP_BLAS(name) cublas##name
#define EP_BLAS_CONSTANT(name) CUBLAS_##name
#define EP_REAL(type) CUDA_R_##type
#define EP_LT_LIBRARY "cublasLt"
#else
#include <hipblaslt/hipblaslt.h>

#include <hipblaslt/hipblaslt-ext.hpp>
#define EP_LT(name) hipblasLt##name
#define EP_LT_CONSTANT(name) HIPBLASLT_##name
#define EP_BLAS(name) hipblas##name
#define EP_BLAS_CONSTANT(name) HIPBLAS_##name
#define EP_REAL(type) HIP_R_##type
#define EP_LT_LIBRARY "hipblasLt"
#endif

#include <cstddef>
#include <cstdint>

namespace ep::lt {

using Status = EP_BLAS(Status_t);
using Handle = EP_LT(Handle_t);
using Algorithm = EP_LT(MatmulAlgo_t);

inline constexpr Status kSuccess = EP_BLAS_CONSTANT(STATUS_SUCCESS);
inline constexpr float kOne = 1.0f;
inline constexpr float kZero = 0.0f;

#ifdef EP_PLATFORM_CUDA

inline constexpr bool kSplitsSums = true;
inline constexpr bool kBatchesBiases = true;
inline constexpr bool kHandleForEachStream = false;
inline constexpr const char* kCheckCall = "cublasLtMatmulAlgoCheck";

// The heuristic otherwise assumes 256-byte pointers, and may round the parts of a split sum to
// the output's type.
template <class SetPreference>
void limit_search(SetPreference set, uint32_t alignment) {
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment);
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
}

template <class SetOperation>
void set_bias_stride(SetOperation set, int64_t elements) {
  set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, elements);
}

inline Status check_algorithm(Handle library, cublasLtMatmulDesc_t operation,
                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                              cublasLtMatrixLayout_t d, Algorithm& algorithm, size_t& workspace) {
  cublasLtMatmulHeuristicResult_t result{};
  const Status status =
      cublasLtMatmulAlgoCheck(library, operation, a, b, d, d, &algorithm, &result);
  workspace = result.workspaceSize;
  return status;
}

// False if the algorithm cannot split its sums. The parts are added in f32 and in order.
template <class Check>
bool split_sums(Algorithm& algorithm, int32_t parts, Check check) {
  int32_t splits = 0;
  size_t written = 0;
  check(cublasLtMatmulAlgoCapGetAttribute(&algorithm, CUBLASLT_ALGO_CAP_SPLITK_SUPPORT, &splits,
                                          sizeof(splits), &written),
        "cublasLtMatmulAlgoCapGetAttribute");
  if (splits == 0) return parts == 1;
  const auto set = [&](auto attribute, auto value) {
    check(cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, sizeof(value)),
          "cublasLtMatmulAlgoConfigSetAttribute");
  };
  set(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, parts);
  set(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
      uint32_t(parts > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                         : CUBLASLT_REDUCTION_SCHEME_NONE));
  return true;
}

template <class GetHandle>
Status library_version(GetHandle, int64_t& version) {
  version = int64_t(cublasLtGetVersion());
  return kSuccess;
}

#else

inline constexpr bool kSplitsSums = false;
inline constexpr bool kBatchesBiases = false;  // all of a batch would get the first one
// A handle owns device memory that its kernels synchronise through.
inline constexpr bool kHandleForEachStream = true;
inline constexpr const char* kCheckCall = "hipblaslt_ext::matmulIsAlgoSupported";

template <class SetPreference>
void limit_search(SetPreference, uint32_t) {}

template <class SetOperation>
void set_bias_stride(SetOperation, int64_t) {}

inline Status check_algorithm(Handle library, hipblasLtMatmulDesc_t operation,
                              hipblasLtMatrixLayout_t a, hipblasLtMatrixLayout_t b,
                              hipblasLtMatrixLayout_t d, Algorithm& algorithm, size_t& workspace) {
  return hipblaslt_ext::matmulIsAlgoSupported(library, operation, &kOne, a, b, &kZero, d, d,
                                              algorithm, workspace);
}

template <class Check>
bool split_sums(Algorithm&, int32_t, Check) {
  return false;
}

template <class GetHandle>
Status library_version(GetHandle handle, int64_t& version) {
  int number = 0;
  const Status status = hipblasLtGetVersion(handle(), &number);
  version = number;
  return status;
}

#endif

}  // namespace ep::lt
