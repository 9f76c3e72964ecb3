// Running a layer on a few tokens, where that can be done.
#pragma once

#include "kernels/moe/few_tokens/few_tokens.h"

namespace g8 {

class FewTokensLayer {
 public:
  // Null if the five kernels must run.
  static std::optional<FewTokensLayer> plan(const decode::Layer& layer, const Gpu& gpu);

  int counters() const { return layout_.blocks; }  // that the scratch needs
  void run(const decode::Layer& layer, const few_tokens::Scratch& scratch, const decode::Result& out,
           cudaStream_t stream) const;

 private:
  explicit FewTokensLayer(const few_tokens::Layout& layout) : layout_(layout) {}

  few_tokens::Layout layout_;
};

}  // namespace g8
