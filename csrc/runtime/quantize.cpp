#include "runtime/quantize.h"

namespace g8 {

void run_quantizer(const QuantizeArgs& args, Recipe recipe, bool is_weight, bool fold,
                   const GroupsView& groups, const Gpu& gpu, cudaStream_t stream) {
  const int slabs = is_weight ? groups.count : 1;
  switch (recipe) {
    case Recipe::kTensorwise: return quantize_slabs(args, slabs, groups, gpu.sm_count, stream);
    case Recipe::kRowwise: return quantize_rows(args, false, stream);
    case Recipe::kBlockwise:
      return is_weight ? quantize_squares(args, slabs, stream) : quantize_blockwise(args, stream);
    case Recipe::kMxfp8: return fold ? quantize_rows(args, true, stream) : quantize_mx(args, stream);
  }
}

}  // namespace g8
