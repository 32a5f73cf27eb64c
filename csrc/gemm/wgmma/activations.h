// The activations of ep/gemm/activations.py. Comparisons are written so that NaN passes through.
#pragma once

#include "gemm/wgmma/problem.h"
#include "platform/cuda/hopper.h"

namespace ep::wgmma {

// A function at one point. Where only the value is used, the compiler drops the slope.
struct Point {
  float value;
  float slope;
};

// x * sigmoid(z), for a z that has the given slope in x.
EP_DEVICE Point weigh_by_sigmoid(float x, float z, float slope) {
  const float sigmoid = platform::fast_reciprocal(1 + platform::fast_exp(-z));
  const float value = x * sigmoid;
  return {value, fmaf(value * slope, 1 - sigmoid, sigmoid)};
}

// bound * tanh(x / bound)
EP_DEVICE Point soft_cap(float x, float bound) {
  const float share = tanhf(x * platform::fast_reciprocal(bound));
  return {bound * share, fmaf(-share, share, 1)};
}

template <ActivationKind kKind>
inline constexpr bool kClamps =
    kKind == ActivationKind::kClampedGlu || kKind == ActivationKind::kClampedSwiglu;

// A gated activation is the product of these two. One without a gate is the first alone.
template <ActivationKind kKind>
EP_DEVICE Point of_gate(const Activation& activation, float x) {
  if constexpr (kKind == ActivationKind::kSwiglu) {
    return weigh_by_sigmoid(x, x, 1);
  } else if constexpr (kKind == ActivationKind::kGeglu) {
    const float below = fmaf(0.5f, erff(0.70710678f * x), 0.5f);
    return {x * below, fmaf(0.39894228f * x, platform::fast_exp(-0.5f * x * x), below)};
  } else if constexpr (kKind == ActivationKind::kGegluTanh) {
    constexpr float kLinear = 1.59576912f;  // (1 + tanh(u)) / 2 is sigmoid(2u)
    constexpr float kCubic = 0.044715f * kLinear;
    return weigh_by_sigmoid(x, x * fmaf(kCubic * x, x, kLinear), fmaf(3 * kCubic * x, x, kLinear));
  } else if constexpr (kKind == ActivationKind::kSitu) {
    const Point capped = soft_cap(x, activation.alpha);
    const float sigmoid = weigh_by_sigmoid(1, x, 0).value, value = capped.value * sigmoid;
    return {value, fmaf(value, 1 - sigmoid, capped.slope * sigmoid)};
  } else if constexpr (kClamps<kKind>) {
    const float alpha = kKind == ActivationKind::kClampedGlu ? activation.alpha : 1;
    const bool over = x > activation.limit;
    const float clamped = over ? activation.limit : x;
    const Point point = weigh_by_sigmoid(clamped, alpha * clamped, alpha);
    return {point.value, over ? 0 : point.slope};
  } else {
    const float positive = x < 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  }
}

template <ActivationKind kKind>
EP_DEVICE Point of_up(const Activation& activation, float x) {
  if constexpr (kKind == ActivationKind::kSitu) {
    return soft_cap(x, activation.limit);
  } else if constexpr (kClamps<kKind>) {
    const bool over = fabsf(x) > activation.limit;
    const float clamped = over ? copysignf(activation.limit, x) : x;
    return {kKind == ActivationKind::kClampedGlu ? clamped + 1 : clamped, over ? 0.0f : 1.0f};
  } else {
    return {kKind == ActivationKind::kRelu2 ? 1 : x, 1};
  }
}

}  // namespace ep::wgmma
