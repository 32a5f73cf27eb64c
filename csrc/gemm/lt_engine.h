// The engine over cuBLASLt or hipBLASLt. Like a back end, it is loaded on demand.
#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "types.h"

namespace ep {

// All matrices are row-major: x is [rows, inputs] and y is [rows, outputs].
enum class GemmKind {
  kForward,         // y = x * weights^T + bias, with weights [outputs, inputs]
  kTransposed,      // y = x * weights + bias, with weights [inputs, outputs]
  kWeightGradient,  // weights [outputs, inputs] = y^T * x
};

// What an algorithm is chosen for. Strides are in elements.
struct PlanKey {
  int device = 0;
  GemmKind kind = GemmKind::kForward;
  DType dtype = DType::kBFloat16;
  bool bias = false;
  uint32_t alignment = 0;  // bytes, common to all pointers and strides
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t x_stride = 0;
  int64_t weights_stride = 0;
  int64_t y_stride = 0;
  int64_t expert_stride = 0;  // of the weights; 0 unless batched
  int32_t batch = 1;          // experts in one call
  int32_t split_k = 0;        // 0 leaves it to the library
  int64_t rows = 0;  // a bucket, or the exact count where the bucket's algorithms do not take it

  auto operator<=>(const PlanKey&) const = default;
};

struct Operands {
  char* x;
  char* weights;
  char* y;
  const char* bias;  // [experts, outputs], or null
};

// One GEMM for each expert that has rows; the others are left alone.
struct ExpertGemm {
  PlanKey shape;  // the engine works out bias, alignment, batch and rows
  Operands operands;
  std::vector<int64_t> counts;  // rows of each expert
  bool batched;                 // neighbours with equal counts share a call
  bool launch;                  // false only finds out whether there are algorithms
  char* workspace;              // for this call alone, and aligned to 256 bytes
  // Null unless algorithms are to be timed. It is filled before each run, to empty the GPU's
  // caches.
  char* flush;
  int64_t flush_bytes;
  Stream stream;
};

inline constexpr uint64_t kGemmWorkspaceBytes = uint64_t{32} << 20;

struct GemmOutcome {
  std::vector<int64_t> unserved;  // experts that the library has no algorithm for
  // In this call. The bytes are the library's own, valid for its version on one kind of GPU.
  std::vector<std::pair<PlanKey, std::string>> tuned;
  int rejected = 0;  // adopted algorithms that the library did not accept
};

// Plans, hits, queries, queries that found no algorithm, and timings.
using GemmStatistics = std::tuple<uint64_t, uint64_t, uint64_t, uint64_t, uint64_t>;

// Thread-safe. A failure throws a std::runtime_error that names the call and the shape.
class GemmEngine {
 public:
  virtual ~GemmEngine() = default;

  // While the stream is being captured nothing is timed, and a need to query is an error.
  virtual GemmOutcome run(const ExpertGemm&) = 0;
  // Prefers an algorithm from now on, once the library has checked it.
  virtual void adopt(const PlanKey&, std::string_view algorithm) = 0;
  virtual void clear() = 0;
  virtual GemmStatistics statistics() const = 0;
  virtual int64_t version() = 0;
  virtual bool splits_sums() const = 0;
  virtual bool batches_biases() const = 0;
};

}  // namespace ep

// The caller owns the engine.
extern "C" EP_EXPORT ep::GemmEngine* ep_create_gemm_engine();
