// The activations and their gradients, for the 16 adjacent columns that a thread holds.
#pragma once

#include "kernels/quantize/vectors.cuh"

namespace g8::backward {

using namespace quantize;

// Calls `each` with the activation's function, which gives its value and its derivative.
template <class Each>
__device__ __forceinline__ void with_function(const Activation& activation, Each each) {
  // x * sigmoid(x * factor), where the sigmoid's argument has the derivative `inner_slope`.
  const auto times_sigmoid = [](float x, float factor, float inner_slope) {
    const float share = sigmoid(x, factor), value = x * share;
    return float2{value, fmaf(value * (1.0f - share), inner_slope, share)};
  };
  const ActivationFunction function = activation.function;
  if (function == ActivationFunction::kSilu) {
    each([&](float x) { return times_sigmoid(x, activation.alpha, activation.alpha); });
  } else if (function == ActivationFunction::kGeluTanh) {
    each([&](float x) {
      return times_sigmoid(x, fmaf(x * x, kGeluCubic, kGeluLinear), fmaf(x * x, 3 * kGeluCubic, kGeluLinear));
    });
  } else if (function == ActivationFunction::kGelu) {
    each([](float x) {
      const float share = normal_cdf(x), density = 0.3989422804f * exp2_approx(x * x * -0.7213475204f);
      return float2{x * share, fmaf(x, density, share)};
    });
  } else {
    const bool squares = function == ActivationFunction::kRelu2;
    each([&](float x) {
      const float value = max_or_nan(x, 0.0f);
      return squares ? float2{value * value, 2 * value} : float2{value, x > 0 ? 1.0f : value};
    });
  }
}

// What the input that is loaded into `Input` gives, under the gradient of the activation's result.
template <bool kGated>
struct Derivatives {
  Vector activated;
  Vector grads[kGated ? 2 : 1];  // gate's, then up's
  float dot = 0.0f;              // of `activated` and the gradient

  // All but `dot` are multiplied by `weight`.
  template <class Input, class Grad>
  __device__ __forceinline__ Derivatives(const Input& input, const Grad& grad, float weight,
                                         const Activation& activation, bool clamps) {
    Vector gate, up;
    uint32_t clamped = 0;  // a bit for each gate, and then for each up
    if constexpr (kGated) {
      input.split(activation.gate, gate, up);
    } else {
      gate = input.widen();
    }
    if (clamps) {
      const float limit = activation.limit;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        clamped |= uint32_t{gate.values[i] > limit} << i | uint32_t{fabsf(up.values[i]) > limit}
                                                               << kVector + i;
        gate.values[i] = min_or_nan(gate.values[i], limit);
        up.values[i] = max_or_nan(min_or_nan(up.values[i], limit), -limit) + activation.up_bias;
      }
    }
    with_function(activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const auto [value, slope] = function(gate.values[i]);
        const float factor = kGated ? up.values[i] : 1.0f, weighted = grad[i] * weight;
        dot = fmaf(value * factor, grad[i], dot);
        activated.values[i] = value * factor * weight;
        grads[0].values[i] = weighted * factor * slope;
        if constexpr (kGated) grads[1].values[i] = weighted * value;
      }
    });
    if (clamps) {
#pragma unroll
      for (int i = 0; i < kVector * (kGated ? 2 : 1); ++i) {
        if (clamped >> i & 1) grads[i / kVector].values[i % kVector] = 0.0f;
      }
    }
  }

  // The two vectors of gate, up, gate, up.
  __device__ __forceinline__ Vector interleaved(int half) const {
    Vector result;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      result.values[i] = grads[kGated ? i % 2 : 0].values[(half * kVector + i) / 2];
    return result;
  }
};

}  // namespace g8::backward
