// The whole expert layer for one token, as one Hopper kernel with the bits of the five.
#pragma once

#include <optional>

#include "kernels/moe/decode/layer.h"

namespace g8::one_token {

// Blocks pass the gated values to each other through an exchange, which no two launches may use at once. Each
// device has this many.
inline constexpr int kExchanges = 128;

// Byte offsets into a block's shared memory. The ring of weights comes first.
struct Layout {
  int blocks;
  int table;
  int up_scales, down_scales;
  int control;
  int bytes;
};

// Null if the kernel does not serve this layer.
std::optional<Layout> lay_out(const decode::Layer& layer, const Gpu& gpu);

// `out` must not overlap the token.
void launch_layer(const decode::Layer& layer, const Layout& layout, int exchange, void* out, Dtype out_dtype,
                  cudaStream_t stream);

}  // namespace g8::one_token
