// What a GEMM library offers. Like a back end, it is loaded on demand.
#pragma once

#include <memory>
#include <vector>

#include "types.h"

namespace ep {

// For each expert e: out[rows of e] = x[rows of e] * weights[e]^T + bias[e]. All row-major.
struct ExpertGemm {
  int device = 0;
  DType dtype = DType::kBFloat16;
  int64_t inputs = 0;
  int64_t outputs = 0;
  const char* x = nullptr;        // [rows, inputs], ordered by expert
  const char* weights = nullptr;  // [experts, outputs, inputs]
  const char* bias = nullptr;     // [experts, outputs], or null
  char* out = nullptr;            // [rows, outputs]
  std::vector<int64_t> counts;    // rows of each expert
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
