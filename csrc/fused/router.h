// What the router's kernels take, and how the bindings launch them. docs/layers.md has the
// formulas.
#pragma once

#include <cstddef>

#include "types.h"

namespace ep::router {

inline constexpr int kBlockWarps = 8;

// Sums over some tokens, of which the losses are made. Two rows of [experts] follow them: the slots
// that each expert got, and its probabilities. They are all floats, so that one loop adds them.
enum Sum { kImbalance, kRanks, kTokens, kSquaredLogSumExps, kExpertSums };

// A call's losses. Each expert's share of each set's slots follows them, [sets, experts].
enum Loss { kTotal, kBalance, kZ, kGradientFactor, kShares };

struct Args {
  int top_k;
  bool is_sigmoid;
  bool normalizes;
  float scale;
  int groups;
  int top_groups;
  bool rates_by_top2;
  bool is_by_sequence;
  float balance_coefficient;
  float z_coefficient;

  int experts;
  Divisor group_size;
  // Tokens come in sets, each balanced on its own. A block takes a tile, which lies within one set.
  int64_t sets;
  int64_t set_tokens;
  int64_t set_tiles;
  int64_t tile_tokens;

  // Any but the first three may be null.
  const float* logits;  // [tokens, experts]
  int64_t* ids;         // [tokens, top_k]
  float* weights;       // the same; in the backward pass their gradient, which may be null
  const float* bias;
  const uint8_t* mask;
  uint64_t* load;     // is added to
  uint64_t* scratch;  // for each warp of the grid, if shared memory is too small

  float* tile_sums;
  float* rank_sums;  // without the experts' rows if `is_by_sequence`
  const float* loss_scale;
  float* losses;
  float* loss;    // the total again, as the tensor that gets a gradient
  float* logged;  // gets the losses up to kZ. The total is added, and only together with `load`.

  const float* loss_gradient;
  void* logit_gradients;
  DType gradient_type;

  EP_ANYWHERE int64_t tiles() const { return sets * set_tiles; }
  EP_ANYWHERE int sums() const { return kExpertSums + 2 * experts; }
  // Of one warp: a key for each expert and group, the chosen experts, and the sums.
  EP_ANYWHERE size_t scratch_words() const {
    return experts + groups + top_k + (tile_sums != nullptr ? sums() / 2 : 0);
  }
};

inline constexpr int kLogitsTile = 32;       // tokens and experts
inline constexpr int kLogitsStepBytes = 64;  // rows are a multiple of this

struct LogitsArgs {
  const char* x;       // [tokens, hidden], of 16 bits
  const char* weight;  // [experts, hidden], of the same type
  float* logits;
  int tokens;
  int experts;
  int row_bytes;
  DType dtype;
};

enum class Kernel {
  kSelectExperts,
  kLosses,         // from the tiles' sums; it stops at `rank_sums` if there are any
  kLossesOfRanks,  // from `rank_sums`, once they have been added up over the ranks
  kLogitGradients
};

}  // namespace ep::router

extern "C" EP_EXPORT void ep_launch_router(ep::router::Kernel, const ep::router::Args&, int blocks,
                                           int device, ep::Stream);
// False on a platform that has no such kernel.
extern "C" EP_EXPORT bool ep_launch_logits(const ep::router::LogitsArgs&, int device, ep::Stream);
