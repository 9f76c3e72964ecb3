// Running a layer on one token as one kernel, where that can be done.
#pragma once

#include "kernels/moe/one_token/one_token.h"

namespace g8 {

class OneTokenLayer {
 public:
  // Null if the five kernels must run: this one does not serve the layer, or no exchange is free.
  static std::optional<OneTokenLayer> plan(const decode::Layer& layer, const Gpu& gpu, int device,
                                           cudaStream_t stream);

  void run(const decode::Layer& layer, void* out, Dtype out_dtype, cudaStream_t stream) const;

 private:
  OneTokenLayer(const one_token::Layout& layout, int exchange) : layout_(layout), exchange_(exchange) {}

  one_token::Layout layout_;
  int exchange_;
};

}  // namespace g8
