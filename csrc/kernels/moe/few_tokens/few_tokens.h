// An expert layer on a few tokens, as two Hopper kernels with the bits of the first four of the five.
#pragma once

#include <optional>

#include "kernels/moe/decode/layer.h"

namespace g8::few_tokens {

inline constexpr int kMaxTokens = 8;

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

// Scratch memory, with a row for each slot.
struct Rows {
  int* row_of_slot;  // the slot itself, or -1 if it was dropped
  void* gated;       // [slots, I], with room for float32
  void* results;     // [slots, H], in the GEMMs' dtype
};

// Null if the kernels do not serve this layer.
std::optional<Layout> lay_out(const decode::Layer& layer, const Gpu& gpu);

// Leaves it to the caller to sum each token's results.
void launch_layer(const decode::Layer& layer, const Layout& layout, const Rows& rows, cudaStream_t stream);

}  // namespace g8::few_tokens
