// The plainest kernel that can serve as an engine: a thread for each element of the result, on any
// grid. It shows the interface, and is slow.
//
//   nvcc -cubin -arch=sm_90 simple_gemm.cu -o simple_gemm.cubin
//   hipcc --genco --offload-arch=gfx942 simple_gemm.cu -o simple_gemm.hsaco
#ifdef __HIP__
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
using BFloat16 = __hip_bfloat16;
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using BFloat16 = __nv_bfloat16;
#endif

#include "ep_gemm.h"

template <class T>
__device__ float dot(const T* a, int64_t a_step, const T* b, int64_t b_step, int64_t terms) {
  float sum = 0;
  for (int64_t i = 0; i < terms; ++i) sum += float(a[i * a_step]) * float(b[i * b_step]);
  return sum;
}

template <class T>
__device__ void multiply(const EpGemmArguments& a) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  const T* const bias = static_cast<const T*>(a.bias);

  for (int expert = 0; expert < a.experts; ++expert) {
    const int64_t first = a.offsets[expert];
    const int64_t rows = a.offsets[expert + 1] - first;
    const T* const x = static_cast<const T*>(a.x) + first * a.x_stride;
    T* const y = static_cast<T*>(a.y) + first * a.y_stride;
    T* const weights = static_cast<T*>(a.weights) + expert * a.expert_stride;

    if (a.product == EP_GEMM_ROWS) {
      for (int64_t i = thread; i < rows * a.outputs; i += threads) {
        const int64_t row = i / a.outputs;
        const int64_t output = i % a.outputs;
        const T* const terms = weights + output * a.output_stride;
        float sum = dot(x + row * a.x_stride, 1, terms, a.input_stride, a.inputs);
        if (bias != nullptr) sum += float(bias[expert * a.outputs + output]);
        y[row * a.y_stride + output] = T(sum);
      }
    } else {
      for (int64_t i = thread; i < a.outputs * a.inputs; i += threads) {
        const int64_t output = i / a.inputs;
        const int64_t input = i % a.inputs;
        const float sum = dot<T>(y + output, a.y_stride, x + input, a.x_stride, rows);
        weights[output * a.output_stride + input * a.input_stride] = T(sum);
      }
    }
  }
}

extern "C" __global__ void simple_gemm(const EpGemmArguments arguments) {
  if (arguments.dtype == EP_GEMM_BFLOAT16) multiply<BFloat16>(arguments);
  if (arguments.dtype == EP_GEMM_FLOAT32) multiply<float>(arguments);
  if (arguments.dtype == EP_GEMM_FLOAT16) multiply<__half>(arguments);
}
