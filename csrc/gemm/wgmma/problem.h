// What the wgmma engine is asked to compute. ep/gemm/problems.py gives the meaning.
#pragma once

#include "protocol/row_transfer.h"

namespace ep::wgmma {

enum class Form : int32_t {
  kPlain,           // 16-bit rows and weights [experts, outputs, inputs]
  kTransposed,      // the weights lie as [experts, inputs, outputs]
  kWeightGradient,  // out[e] = x[rows of e]^T * weights[rows of e]; both are [rows, columns]
  kFp8Weights,
  kFp8,                // rows and weights
  kFp8WeightGradient,  // both are [blocks, columns, 128 rows], with a scale for each line
  kInt4Weights,
  kMxfp4Weights,
};

// In the order of KINDS in ep/gemm/activations.py.
enum class ActivationKind : int32_t {
  kSwiglu,
  kGeglu,
  kGegluTanh,
  kClampedGlu,
  kClampedSwiglu,
  kSitu,
  kRelu2,
  kNone
};

struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  bool interleaved = false;
  bool backward = false;
  float alpha = 0;  // for kSitu, the gate's bound
  float limit = 0;  // and the other's

  EP_ANYWHERE bool gated() const { return kind < ActivationKind::kRelu2; }
};

// Strides are in bytes. Those of all operands but scales, and their addresses, are multiples of 16.
struct Operand {
  char* data = nullptr;
  int64_t row_stride = 0;
  int64_t other_stride = 0;  // between experts; for the rows' scales, between columns
};

struct Problem {
  Form form = Form::kPlain;
  DType dtype = DType::kBFloat16;
  int32_t experts = 0;
  int32_t rows = 0;     // surplus included; or their blocks
  int32_t inputs = 0;   // the columns of x
  int32_t outputs = 0;  // the columns of the sums
  const int32_t* offsets = nullptr;
  Operand x{}, weights{}, out{}, bias{}, preactivation{}, x_scales{}, weight_scales{};
  int32_t group = 0;  // 4-bit weights to a scale
  Activation activation{};
  // Any of these may be given in a backward GEMM.
  const float* row_weights = nullptr;
  Operand activated{}, dots{};
  // If given, they take a gated activation's result as FP8, in place of `out`. That needs clusters.
  Operand cast{}, cast_scales{};
  // If it has `signals_per_row`, its rows are this GEMM's x or its result.
  RowTransfer transfer{};

  EP_ANYWHERE bool awaits_rows() const {
    return transfer.signals_per_row != 0 && transfer.direction != Direction::kCombine;
  }
  EP_ANYWHERE bool signals_rows() const { return transfer.signals_per_row != 0 && !awaits_rows(); }
};

struct Traits {
  int32_t tile_rows = 0;  // at most; a multiple of `load_unit`
  int32_t stages = 0;     // at most
  int32_t cluster = 0;    // 1 or 2
  int32_t sms = 0;        // at most, or 0 for all
};

inline constexpr int kTileColumns = 128;
inline constexpr int kMostTileRows = 256;
inline constexpr int kMostStages = 12;
inline constexpr int kSharedBytes = 227 << 10;
inline constexpr int kSharedStorageBytes = 2 << 10;

EP_ANYWHERE constexpr bool is_quantized(Form form) { return form >= Form::kFp8Weights; }
EP_ANYWHERE constexpr bool has_nibbles(Form form) { return form >= Form::kInt4Weights; }
EP_ANYWHERE constexpr bool has_fp8_rows(Form form) {
  return form == Form::kFp8 || form == Form::kFp8WeightGradient;
}
EP_ANYWHERE constexpr bool sums_over_rows(Form form) {
  return form == Form::kWeightGradient || form == Form::kFp8WeightGradient;
}

// A tile's rows are loaded in multiples of this,
EP_ANYWHERE constexpr int load_unit(Form form) { return form == Form::kWeightGradient ? 64 : 16; }
// and multiplied in multiples of this.
EP_ANYWHERE constexpr int row_unit(Form form) { return has_fp8_rows(form) ? 64 : load_unit(form); }

// A step takes 128 bytes of each line of the weights.
EP_ANYWHERE constexpr int step_terms(Form form) {
  return !is_quantized(form) ? 64 : has_nibbles(form) ? 256 : 128;
}

// The lines of 128 bytes that a step takes of each row.
EP_ANYWHERE constexpr int row_lines(Form form) {
  return has_fp8_rows(form) ? 1 : step_terms(form) / 64;
}

// A step's weights and their scales.
EP_ANYWHERE constexpr int weight_stage_bytes(Form form) {
  return 128 * kTileColumns + (form == Form::kFp8 ? 5 << 10 : is_quantized(form) ? 2 << 10 : 0);
}

// Above this height too few whole steps would fit. A stage then has one line of each row, and the
// weights come with a step's first stage.
inline constexpr int kMostWholeStepRows = 96;

// What follows the SharedStorage in shared memory, for tiles of a height: their sums, the stages of
// rows, and those of weights.
struct SharedMemoryLayout {
  int sums_bytes;
  int stages_a_step;
  int stage_bytes;
  int stages;
  int weight_stages;

  EP_ANYWHERE constexpr SharedMemoryLayout(Form form, int height, int most_stages = kMostStages)
      : sums_bytes(2 * kTileColumns * height),
        stages_a_step(height > kMostWholeStepRows ? row_lines(form) : 1),
        stage_bytes(128 * height * row_lines(form) / stages_a_step),
        stages(smaller(fitting(weight_stage_bytes(form) / stages_a_step), most_stages)),
        weight_stages((stages + 2 * stages_a_step - 2) / stages_a_step) {}

 private:
  EP_ANYWHERE constexpr int fitting(int weights_share) const {
    const int room = kSharedBytes - kSharedStorageBytes - sums_bytes;
    return (room - (2 * stages_a_step - 2) * weights_share) / (stage_bytes + weights_share);
  }
};

class Engine {
 public:
  virtual ~Engine() = default;
  virtual void run(const Problem&, const Traits&, int device, Stream) = 0;
};

}  // namespace ep::wgmma

// The caller owns the engine.
extern "C" EP_EXPORT ep::wgmma::Engine* ep_create_wgmma_engine();
