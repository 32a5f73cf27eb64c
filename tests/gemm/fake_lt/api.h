// The part of cuBLASLt or hipBLASLt, and of its runtime, that the Lt engine calls. It stands in
// for every vendor header. The constants' values are our own.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef EP_PLATFORM_CUDA
#define EP_GPU(name) cuda##name
#define LT(name) cublasLt##name
#define LT_CONSTANT(name) CUBLASLT_##name
#define BLAS(name) cublas##name
#define BLAS_CONSTANT(name) CUBLAS_##name
#define REAL(name) CUDA_R_##name
#else
#define EP_GPU(name) hip##name
#define LT(name) hipblasLt##name
#define LT_CONSTANT(name) HIPBLASLT_##name
#define BLAS(name) hipblas##name
#define BLAS_CONSTANT(name) HIPBLAS_##name
#define REAL(name) HIP_R_##name
#endif
#define FAKE_EVENT fake::Event

namespace fake {

struct Event;
struct Stream;
struct Library;
struct Operation;
struct Layout;
struct Preference;

struct Algorithm {
  int32_t magic, number, alignment, split_k;
  uint32_t reduction;
};

}  // namespace fake

namespace ep::platform {
struct KeptDevice {};
}  // namespace ep::platform

enum EP_GPU(Error_t) { EP_GPU(Success), EP_GPU(ErrorMemoryAllocation), EP_GPU(ErrorUnknown) };
enum FakeCapture { EP_GPU(StreamCaptureStatusNone), EP_GPU(StreamCaptureStatusActive) };
using EP_GPU(Event_t) = fake::Event*;
using EP_GPU(Stream_t) = fake::Stream*;
using FakeError = EP_GPU(Error_t);

const char* EP_GPU(GetErrorString)(FakeError);
FakeError EP_GPU(GetLastError)();
FakeError EP_GPU(GetDevice)(int*);
FakeError EP_GPU(SetDevice)(int);
FakeError EP_GPU(Memset)(void*, int, size_t);
FakeError EP_GPU(MemsetAsync)(void*, int, size_t, fake::Stream*);
FakeError EP_GPU(StreamSynchronize)(fake::Stream*);
FakeError EP_GPU(StreamIsCapturing)(fake::Stream*, FakeCapture*);
FakeError EP_GPU(EventCreate)(fake::Event**);
FakeError EP_GPU(EventDestroy)(fake::Event*);
FakeError EP_GPU(EventRecord)(fake::Event*, fake::Stream*);
FakeError EP_GPU(EventSynchronize)(fake::Event*);
FakeError EP_GPU(EventElapsedTime)(float*, fake::Event*, fake::Event*);

enum BLAS(Status_t) {
  BLAS_CONSTANT(STATUS_SUCCESS) = 0,
  BLAS_CONSTANT(STATUS_INVALID_VALUE) = 7,
  BLAS_CONSTANT(STATUS_ARCH_MISMATCH) = 8,
  BLAS_CONSTANT(STATUS_INTERNAL_ERROR) = 14,
  BLAS_CONSTANT(STATUS_NOT_SUPPORTED) = 15,
};
using FakeStatus = BLAS(Status_t);
enum FakeType { REAL(16BF), REAL(16F), REAL(32F) };
enum FakeCompute { BLAS_CONSTANT(COMPUTE_32F) };
enum FakeTranspose { BLAS_CONSTANT(OP_N) = 5, BLAS_CONSTANT(OP_T) };
enum FakeEpilogue { LT_CONSTANT(EPILOGUE_DEFAULT) = 9, LT_CONSTANT(EPILOGUE_BIAS) };
enum FakeLayoutAttribute {
  LT_CONSTANT(MATRIX_LAYOUT_BATCH_COUNT),
  LT_CONSTANT(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
};
enum FakeOperationAttribute {
  LT_CONSTANT(MATMUL_DESC_TRANSA),
  LT_CONSTANT(MATMUL_DESC_TRANSB),
  LT_CONSTANT(MATMUL_DESC_EPILOGUE),
  LT_CONSTANT(MATMUL_DESC_BIAS_POINTER),
  CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE,
};
enum FakePreferenceAttribute {
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
  LT_CONSTANT(MATMUL_PREF_MAX_WORKSPACE_BYTES),
};
enum FakeReduction { CUBLASLT_REDUCTION_SCHEME_NONE, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };
enum FakeCapability { CUBLASLT_ALGO_CAP_SPLITK_SUPPORT };
enum FakeConfig { CUBLASLT_ALGO_CONFIG_SPLITK_NUM, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME };

using LT(Handle_t) = fake::Library*;
using LT(MatmulDesc_t) = fake::Operation*;
using LT(MatrixLayout_t) = fake::Layout*;
using LT(MatmulPreference_t) = fake::Preference*;
using LT(MatmulAlgo_t) = fake::Algorithm;

struct LT(MatmulHeuristicResult_t) {
  fake::Algorithm algo;
  size_t workspaceSize;
  FakeStatus state;
};
using FakeOffer = LT(MatmulHeuristicResult_t);

FakeStatus LT(Create)(fake::Library**);
FakeStatus LT(Destroy)(fake::Library*);
FakeStatus LT(MatmulDescCreate)(fake::Operation**, FakeCompute, FakeType scale);
FakeStatus LT(MatmulDescDestroy)(fake::Operation*);
FakeStatus LT(MatmulDescSetAttribute)(fake::Operation*, FakeOperationAttribute, const void*,
                                      size_t);
FakeStatus LT(MatrixLayoutCreate)(fake::Layout**, FakeType, uint64_t rows, uint64_t columns,
                                  int64_t leading);
FakeStatus LT(MatrixLayoutDestroy)(fake::Layout*);
FakeStatus LT(MatrixLayoutSetAttribute)(fake::Layout*, FakeLayoutAttribute, const void*, size_t);
FakeStatus LT(MatmulPreferenceCreate)(fake::Preference**);
FakeStatus LT(MatmulPreferenceDestroy)(fake::Preference*);
FakeStatus LT(MatmulPreferenceSetAttribute)(fake::Preference*, FakePreferenceAttribute, const void*,
                                            size_t);
FakeStatus LT(MatmulAlgoGetHeuristic)(fake::Library*, fake::Operation*, fake::Layout* a,
                                      fake::Layout* b, fake::Layout* c, fake::Layout* d,
                                      fake::Preference*, int wanted, FakeOffer*, int* found);
FakeStatus LT(Matmul)(fake::Library*, fake::Operation*, const void* alpha, const void* a,
                      fake::Layout*, const void* b, fake::Layout*, const void* beta, const void* c,
                      fake::Layout*, void* d, fake::Layout*, const fake::Algorithm*,
                      void* workspace, size_t workspace_bytes, fake::Stream*);

#ifdef EP_PLATFORM_CUDA
size_t cublasLtGetVersion();
FakeStatus cublasLtMatmulAlgoCheck(fake::Library*, fake::Operation*, fake::Layout* a,
                                   fake::Layout* b, fake::Layout* c, fake::Layout* d,
                                   const fake::Algorithm*, FakeOffer*);
FakeStatus cublasLtMatmulAlgoCapGetAttribute(const fake::Algorithm*, FakeCapability, void*, size_t,
                                             size_t* written);
FakeStatus cublasLtMatmulAlgoConfigSetAttribute(fake::Algorithm*, FakeConfig, const void*, size_t);
#else
FakeStatus hipblasLtGetVersion(fake::Library*, int*);
namespace hipblaslt_ext {
FakeStatus matmulIsAlgoSupported(fake::Library*, fake::Operation*, const void* alpha,
                                 fake::Layout* a, fake::Layout* b, const void* beta,
                                 fake::Layout* c, fake::Layout* d, fake::Algorithm&,
                                 size_t& workspace);
}
#endif
