// An expert layer on a few tokens, as two Hopper kernels with the bits of the five.
#pragma once

#include <optional>

#include "kernels/moe/decode/layer.h"

namespace g8::few_tokens {

inline constexpr int kMaxTokens = 4;  // with more, the five kernels are as fast

// Byte offsets into a block's shared memory. The ring of weights comes first.
struct SharedLayout {
  int operand, token_scales;
  int scales, biases;
  int control;
  int bytes;
};

struct Layout {
  int blocks;
  SharedLayout up, down;
};

struct Scratch {
  float* results;      // [slots, H]
  void* gated;         // [slots, I], with room for float32
  unsigned* arrivals;  // one for each block
};

// Null if the kernels do not serve this layer.
std::optional<Layout> lay_out(const decode::Layer& layer, const Gpu& gpu);

void launch_layer(const decode::Layer& layer, const Layout& layout, const Scratch& scratch,
                  const decode::Result& out, cudaStream_t stream);

}  // namespace g8::few_tokens
