// From the gradients of the weights and of the loss to that of the logits, with a warp for each
// token. It goes by way of the scores' logarithms, which keeps it finite where scores underflow.
#pragma once

#include "fused/scores.h"

namespace ep::router {

struct LogitGradients : Body<4> {
  EP_DEVICE static void run(const Team& team, const Args& args) {
    for (int64_t token = team.warp(); token < args.sets * args.set_tokens; token += team.warps()) {
      if (args.ids[token * args.top_k] >= 0) {
        differentiate(team, args, token);
        continue;
      }
      for_each(team, args.experts, [&](int expert) { store(args, token, expert, 0); });
    }
  }

  EP_DEVICE static void differentiate(const Team& team, const Args& args, int64_t token) {
    const Scores scores(team, args, token);
    const int64_t* const ids = args.ids + token * args.top_k;

    // Through the weights, to a chosen expert's log-score.
    const auto score_in = [&](int slot) { return scores.score(int(ids[slot])); };
    const auto given = [&](int slot) {
      return args.weights != nullptr ? args.weights[token * args.top_k + slot] * args.scale : 0;
    };
    float divisor = 1, mean = 0;
    if (args.normalizes) {
      divisor = sum_of(team, args.top_k, score_in) + kTiny;
      mean = sum_of(team, args.top_k, [&](int s) { return score_in(s) / divisor * given(s); });
    }
    const auto of_slot = [&](int slot) { return score_in(slot) / divisor * (given(slot) - mean); };
    const float of_slots = sum_of(team, args.top_k, of_slot);

    // Through the losses.
    const float* shares = nullptr;
    float balance = 0, z = 0, mean_share = 0;
    if (args.losses != nullptr) {
      const float factor = *args.loss_gradient * args.losses[kGradientFactor];
      balance = factor * args.balance_coefficient * args.experts;
      z = factor * args.z_coefficient * 2 * scores.log_sum_exp();
      shares = args.losses + kShares + token / args.set_tokens * args.experts;
      mean_share =
          sum_of(team, args.experts, [&](int e) { return scores.probability(e) * shares[e]; });
    }

    const auto finish = [&](int expert, float sum) {
      if (balance != 0) sum += balance * scores.probability(expert) * (shares[expert] - mean_share);
      const float score = scores.score(expert);
      sum = args.is_sigmoid ? sum * (1 - score) : sum - score * of_slots;
      if (z != 0 && args.z_coefficient != 0) sum += z * scores.softmax(expert);
      store(args, token, expert, sum);
    };
    for_each(team, args.experts, [&](int expert) { finish(expert, 0); });
    team.sync_warp();  // other lanes now write the chosen experts again
    for_each(team, args.top_k, [&](int slot) { finish(int(ids[slot]), of_slot(slot)); });
  }

  EP_DEVICE static void store(const Args& args, int64_t token, int expert, float value) {
    const int64_t at = token * args.experts + expert;
    if (args.gradient_type == DType::kFloat32) {
      static_cast<float*>(args.logit_gradients)[at] = value;
      return;
    }
    const uint32_t bits = platform::bits_of(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    static_cast<uint16_t*>(args.logit_gradients)[at] = value == value ? nearest_even : 0x7fff;
  }
};

}  // namespace ep::router
