// One token's scores, which a warp computes from its logits wherever it needs them.
#pragma once

#include <math.h>

#include "fused/router.h"
#include "platform/reduce.h"

namespace ep::router {

using platform::kLanes, platform::Team, platform::warp_max, platform::warp_sum;

inline constexpr float kTiny = 1e-20f;  // sigmoids can all underflow to zero

// How many blocks should fit on an SM, which bounds a thread's registers.
template <int kBlocks>
struct Body {
  using Params = Args;
  static constexpr int kWarps = kBlockWarps;
  static constexpr int kBlocksPerSm = kBlocks;
};

// A number above 0 that compares as torch sorts: both zeros are equal, and NaN is the largest.
EP_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = platform::bits_of(value + 0.0f);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

EP_DEVICE float value_of(uint32_t key) {
  return platform::float_of(key >> 31 ? key ^ 1u << 31 : ~key);
}

// Shares the indices out, so that a lane always takes the same ones. Unrolling measures slower.
template <class Step>
EP_DEVICE void for_each(const Team& team, int count, Step step) {
  EP_NO_UNROLL
  for (int index = team.lane(); index < count; index += kLanes) step(index);
}

template <class Term>
EP_DEVICE float sum_of(const Team& team, int count, Term term) {
  float sum = 0;
  for_each(team, count, [&](int index) { sum += term(index); });
  return warp_sum(team, sum);
}

class Scores {
 public:
  EP_DEVICE Scores(const Team& team, const Args& args, int64_t token)
      : logits_(args.logits + token * args.experts), is_sigmoid_(args.is_sigmoid) {
    const bool has_losses = args.losses != nullptr;
    if (!is_sigmoid_ || (has_losses && args.z_coefficient != 0)) {
      uint32_t top = 0;
      for_each(team, args.experts, [&](int expert) { top = larger(top, key_of(logit(expert))); });
      top_ = value_of(warp_max(team, top));
      exp_sum_ = sum_of(team, args.experts, [&](int expert) { return expf(logit(expert) - top_); });
    }
    if (is_sigmoid_ && has_losses) {
      score_sum_ = sum_of(team, args.experts, [&](int expert) { return score(expert); }) + kTiny;
    }
  }

  EP_DEVICE float logit(int expert) const { return logits_[expert]; }
  EP_DEVICE float score(int expert) const {
    return is_sigmoid_ ? 1 / (1 + expf(-logit(expert))) : softmax(expert);
  }
  // The rest is for the losses.
  EP_DEVICE float probability(int expert) const { return score(expert) / score_sum_; }
  EP_DEVICE float softmax(int expert) const { return expf(logit(expert) - top_) / exp_sum_; }
  EP_DEVICE float log_sum_exp() const { return top_ + logf(exp_sum_); }

 private:
  const float* logits_;
  bool is_sigmoid_;
  float top_ = 0;
  float exp_sum_ = 1;
  float score_sum_ = 1;
};

}  // namespace ep::router
