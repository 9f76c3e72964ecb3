// The whole expert layer for one token, as one Hopper kernel with the bits of the five.
#pragma once

#include <optional>

#include "kernels/gemm/gemm.h"
#include "kernels/moe/moe.h"

namespace g8::one_token {

// Blocks pass the gated values to each other through an exchange, which no two launches may use at once. Each
// device has this many.
inline constexpr int kExchanges = 128;

struct Projection {
  InputView w;  // [G, N, K]
  InputFactors scale;
  InputFactors bias;
  Dtype bias_dtype;
  int k;
};

struct Args {
  ExpertIds picks;
  int groups;
  const void* weights;  // one for each pick
  Dtype weight_dtype;
  bool weight_input;
  QuantizeArgs token;    // plain, or e4m3
  InputFactors x_scale;  // of an e4m3 token
  Projection up, down;
  Scaling scaling;
  Activation activation;
  bool fold, floor;
  bool shares_scale;  // all picks' gated values have one scale
  Dtype gemm_dtype;
  void* out;  // which must not overlap the token
  Dtype out_dtype;
};

// Byte offsets into a block's shared memory. The ring of weights comes first.
struct Layout {
  int blocks;
  int table;
  int up_scales, down_scales;
  int control;
  int bytes;
};

// Null if the kernel does not serve this layer.
std::optional<Layout> lay_out(const Args& args, const Gpu& gpu);

void launch_layer(const Args& args, const Layout& layout, int exchange, cudaStream_t stream);

}  // namespace g8::one_token
