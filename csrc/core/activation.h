// The function that a quantizer applies to its input first.
#pragma once

#include <limits>

#include "core/arithmetic.h"

namespace g8 {

enum class ActivationFunction { kNone, kRelu, kRelu2, kGelu, kGeluTanh, kSilu };

// Where a gated activation finds gate and up in a row: as its two halves, or as its even and odd columns.
enum class GateLayout { kNone, kHalves, kInterleaved };

// Gated, it is function(min(gate, limit)) * (clamp(up, -limit, limit) + up_bias).
struct Activation {
  ActivationFunction function = ActivationFunction::kNone;
  GateLayout gate = GateLayout::kNone;
  float alpha = 1.0f;  // kSilu is x * sigmoid(alpha * x)
  float limit = std::numeric_limits<float>::infinity();
  float up_bias = 0.0f;

  G8_HOST_DEVICE constexpr bool is_gated() const { return gate != GateLayout::kNone; }
};

}  // namespace g8
