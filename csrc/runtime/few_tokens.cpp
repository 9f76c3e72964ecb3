#include "runtime/few_tokens.h"

namespace g8 {

std::optional<FewTokensLayer> FewTokensLayer::plan(const decode::Layer& layer, const Gpu& gpu) {
#ifdef G8_HAS_SM90
  if (gpu.architecture != Architecture::kSm90) return std::nullopt;
  if (const std::optional<few_tokens::Layout> layout = few_tokens::lay_out(layer, gpu))
    return FewTokensLayer(*layout);
#endif
  return std::nullopt;
}

void FewTokensLayer::run(const decode::Layer& layer, const few_tokens::Scratch& scratch,
                         const decode::Result& out, cudaStream_t stream) const {
#ifdef G8_HAS_SM90
  few_tokens::launch_layer(layer, layout_, scratch, out, stream);
#endif
}

}  // namespace g8
