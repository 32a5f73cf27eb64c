// In place of ../api.h where ROCm's own headers are at hand. Types and constants are then theirs.
#pragma once

#include <hipblaslt/hipblaslt.h>

#include <hipblaslt/hipblaslt-ext.hpp>

#define EP_GPU(name) hip##name
#define LT(name) hipblasLt##name
#define LT_CONSTANT(name) HIPBLASLT_##name
#define BLAS_CONSTANT(name) HIPBLAS_##name
#define REAL(name) HIP_R_##name
#define FAKE_EVENT ihipEvent_t

namespace fake {

using Event = ihipEvent_t;
using Stream = ihipStream_t;
struct Library;
struct Operation;
struct Layout;

struct Algorithm {
  int32_t magic, number, alignment, split_k;
  uint32_t reduction;
};

}  // namespace fake

using FakeError = hipError_t;
using FakeCapture = hipStreamCaptureStatus;
using FakeStatus = hipblasStatus_t;
using FakeType = hipDataType;
using FakeCompute = hipblasComputeType_t;
using FakeLayoutAttribute = hipblasLtMatrixLayoutAttribute_t;
using FakeOperationAttribute = hipblasLtMatmulDescAttributes_t;
using FakePreferenceAttribute = hipblasLtMatmulPreferenceAttributes_t;

struct FakeOffer {
  fake::Algorithm algo;
  size_t workspaceSize;
  FakeStatus state;
};

// The stand-in's checks name it for both vendors.
inline constexpr uint32_t CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2;

namespace hipblaslt_ext {
FakeStatus matmulIsAlgoSupported(fake::Library*, fake::Operation*, const void* alpha,
                                 fake::Layout* a, fake::Layout* b, const void* beta,
                                 fake::Layout* c, fake::Layout* d, fake::Algorithm&,
                                 size_t& workspace);
}
