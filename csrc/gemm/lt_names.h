// cuBLASLt and hipBLASLt under one set of names.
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
#define EP_LT(name) hipblasLt##name
#define EP_LT_CONSTANT(name) HIPBLASLT_##name
#define EP_BLAS(name) hipblas##name
#define EP_BLAS_CONSTANT(name) HIPBLAS_##name
#define EP_REAL(type) HIP_R_##type
#define EP_LT_LIBRARY "hipblasLt"
#endif

#include <cstdint>

namespace ep::lt {

// The heuristic assumes 256-byte pointers unless told otherwise. hipBLASLt has no such setting.
template <class SetPreference>
void limit_alignment([[maybe_unused]] SetPreference set, [[maybe_unused]] uint32_t bytes) {
#ifdef EP_PLATFORM_CUDA
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, bytes);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, bytes);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, bytes);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, bytes);
#endif
}

// An algorithm that splits a long sum may otherwise round the parts to the output's type.
// hipBLASLt has no such setting.
template <class SetPreference>
void keep_sums_in_f32([[maybe_unused]] SetPreference set) {
#ifdef EP_PLATFORM_CUDA
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
#endif
}

}  // namespace ep::lt
