// An expert layer as the Hopper kernels for one token and for a few tokens take it.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/moe/moe.h"

namespace g8::decode {

struct Projection {
  InputView w;  // [G, N, K]
  InputFactors scale;
  InputFactors bias;
  Dtype bias_dtype;
  int k;
  Scaling scaling;
};

struct Layer {
  ExpertIds picks;
  int groups;
  const void* weights;  // one for each slot
  Dtype weight_dtype;
  bool weight_input;
  QuantizeArgs tokens;   // plain, or e4m3
  InputFactors x_scale;  // of e4m3 tokens
  Projection up, down;
  Activation activation;
  bool fold, floor;
  bool shares_scale;  // all picks' gated values have one scale
  Dtype gemm_dtype;
};

struct Result {
  void* data;  // [tokens, H]
  int64_t row_stride;
  Dtype dtype;
};

}  // namespace g8::decode
