// The activation functions, one element at a time. Each leaves zero at zero, and keeps NaN.
#pragma once

#include "core/activation.h"
#include "kernels/common/numeric.cuh"

namespace g8::quantize {

// Unlike fmaxf and fminf, these keep NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_or_nan(float a, float b) { return -max_or_nan(-a, -b); }

__device__ __forceinline__ float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float reciprocal_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Of alpha * x.
__device__ __forceinline__ float sigmoid(float x, float alpha) {
  return reciprocal_approx(1.0f + exp2_approx(x * (alpha * -1.442695041f)));
}

__device__ __forceinline__ float silu(float x, float alpha) { return x * sigmoid(x, alpha); }

// erff alone would take most of the instructions that memory bandwidth leaves time for. This is a fit of
// log2 of the normal tail on [0, 6], within 1e-7 of the true distribution function everywhere.
__device__ __forceinline__ float normal_cdf(float x) {
  constexpr float kFit[] = {-8.472140962e-07f, 1.493683249e-05f,  -6.948141527e-05f,
                            -4.125334672e-04f, 7.403707597e-03f,  -5.270939693e-02f,
                            -4.591482580e-01f, -1.151110530e+00f, -1.0f};
  const float distance = fabsf(x);
  float exponent = kFit[0];
#pragma unroll
  for (int i = 1; i < sizeof(kFit) / sizeof(float); ++i) exponent = fmaf(exponent, distance, kFit[i]);
  const float tail = exp2_approx(exponent);
  return x < 0 ? tail : 1.0f - tail;
}

__device__ __forceinline__ float gelu(float x) { return x * normal_cdf(x); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u, and 2u is x * (kGeluLinear + kGeluCubic * x^2).
inline constexpr float kGeluLinear = 1.595769122f, kGeluCubic = kGeluLinear * 0.044715f;

__device__ __forceinline__ float gelu_tanh(float x) { return silu(x, fmaf(x * x, kGeluCubic, kGeluLinear)); }

// Whether a gate has a limit or a bias to apply.
G8_HOST_DEVICE bool clamps(const Activation& activation) {
  return activation.limit < INFINITY || activation.up_bias != 0;
}

template <int kCount, class Function>
__device__ __forceinline__ void apply(float (&values)[kCount], Function function) {
#pragma unroll
  for (float& value : values) value = function(value);
}

// Only a gate may take kGeluTanh, and only an ungated input kRelu2 or kNone.
template <bool kGated, int kCount>
__device__ __forceinline__ void apply_function(float (&values)[kCount], const Activation& activation) {
  const ActivationFunction function = activation.function;
  if (!kGated && function == ActivationFunction::kNone) return;
  if (function == ActivationFunction::kSilu) {
    apply(values, [&](float x) { return silu(x, activation.alpha); });
  } else if (function == ActivationFunction::kGelu) {
    apply(values, [](float x) { return gelu(x); });
  } else if (kGated && function == ActivationFunction::kGeluTanh) {
    apply(values, [](float x) { return gelu_tanh(x); });
  } else {
    apply(values, [](float x) { return max_or_nan(x, 0.0f); });
    if (!kGated && function == ActivationFunction::kRelu2) apply(values, [](float x) { return x * x; });
  }
}

// Leaves the results in `gates`.
template <int kCount>
__device__ __forceinline__ void apply_gate(float (&gates)[kCount], float (&ups)[kCount],
                                           const Activation& activation, bool is_clamped) {
  if (is_clamped) {
    apply(gates, [&](float x) { return min_or_nan(x, activation.limit); });
    apply(ups, [&](float x) {
      return max_or_nan(min_or_nan(x, activation.limit), -activation.limit) + activation.up_bias;
    });
  }
  apply_function<true>(gates, activation);
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] *= ups[i];
}

}  // namespace g8::quantize
