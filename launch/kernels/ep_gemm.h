// The one parameter, passed by value, of a kernel that serves as a GEMM engine of ep.
#pragma once

#include <stdint.h>

enum { EP_GEMM_VERSION = 1 };

enum {
  EP_GEMM_ROWS,    // y[rows of e] = x[rows of e] * weights[e]^T + bias[e]
  EP_GEMM_WEIGHTS  // weights[e] = y[rows of e]^T * x[rows of e], zero if e has no rows
};

enum { EP_GEMM_BFLOAT16, EP_GEMM_FLOAT32, EP_GEMM_FLOAT16 };

// Sizes and strides count elements.
struct EpGemmArguments {
  int32_t version;
  int32_t product;
  int32_t dtype;  // of x, weights, y and bias
  int32_t experts;
  int64_t rows;  // of x and y. Those from offsets[experts] on must be left alone.
  int64_t outputs;
  int64_t inputs;
  const int32_t* offsets;  // on the device: expert e has rows offsets[e] to offsets[e + 1] - 1
  const void* x;           // [rows, inputs]
  void* weights;           // [experts, outputs, inputs]
  void* y;                 // [rows, outputs]
  const void* bias;        // [experts, outputs], contiguous, or null
  int64_t x_stride;        // from row to row
  int64_t y_stride;
  int64_t expert_stride;  // The weights' three. One of the last two is 1.
  int64_t output_stride;
  int64_t input_stride;
};
