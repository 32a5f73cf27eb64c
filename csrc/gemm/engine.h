// What a GEMM library offers. Like a back end, it is loaded on demand.
#pragma once

#include <memory>
#include <vector>

#include "types.h"

namespace ep {

// A layer has three matrices, and each product writes one of them from the other two. In the
// gradients, y and the matrix that is written stand for the gradients of that shape.
enum class Product {
  kForward,         // y[rows of e] = x[rows of e] * weights[e]^T + bias[e]
  kInputGradient,   // x[rows of e] = y[rows of e] * weights[e]
  kWeightGradient,  // weights[e] = y[rows of e]^T * x[rows of e]
};

// One product for each expert e that has rows; the others are left alone. All row-major.
struct ExpertGemm {
  Product product = Product::kForward;
  int device = 0;
  DType dtype = DType::kBFloat16;
  int64_t inputs = 0;
  int64_t outputs = 0;
  char* x = nullptr;            // [rows, inputs], ordered by expert
  char* weights = nullptr;      // [experts, outputs, inputs]
  char* y = nullptr;            // [rows, outputs]
  char* bias = nullptr;         // [experts, outputs] in the forward product, or null
  std::vector<int64_t> counts;  // rows of each expert
};

struct GemmStatistics {
  uint64_t plans = 0;
  uint64_t hits = 0;
  uint64_t queries = 0;
  uint64_t misses = 0;  // queries that found no algorithm
};

class GemmEngine {
 public:
  virtual ~GemmEngine() = default;

  // Returns how many shapes the library turned out to have no algorithm for.
  virtual int run(const ExpertGemm&, Stream) = 0;
  virtual GemmStatistics statistics() const = 0;
};

}  // namespace ep

// The caller owns the engine.
extern "C" EP_EXPORT ep::GemmEngine* ep_create_gemm_engine();
