#include "runtime/quantize.h"

namespace g8 {

void run_quantizer(const QuantizeArgs& args, FormatId format, bool fold, const Gpu& gpu,
                   cudaStream_t stream) {
  switch (format) {
    case FormatId::kFp8Tensor: return quantize_slabs(args, false, gpu.sm_count, stream);
    case FormatId::kFp8Matrix: return quantize_slabs(args, true, gpu.sm_count, stream);
    case FormatId::kFp8Row: return quantize_rows(args, false, stream);
    case FormatId::kFp8Block: return quantize_blockwise(args, stream);
    case FormatId::kFp8Square: return quantize_squares(args, stream);
    case FormatId::kMxfp8: return fold ? quantize_rows(args, true, stream) : quantize_mx(args, stream);
    case FormatId::kMxfp4: return quantize_mxfp4(args, stream);
  }
}

}  // namespace g8
