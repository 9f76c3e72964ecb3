// Filling the output rows that no tile covers.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/gemm/gemm.h"

namespace g8 {

// A warp makes one row zero or, if the groups are not valid, NaN.
__device__ __forceinline__ void fill_row(const GemmArgs& args, unsigned row, bool valid) {
  const uint32_t bits = valid ? 0 : ~0u;  // all ones is NaN in each output type
  const int lane = threadIdx.x % kWarp, element_bytes = float_bytes(args.out_dtype);
  const int64_t bytes = int64_t{args.problem.n} * element_bytes;
  uint8_t* target = static_cast<uint8_t*>(args.out.data) + row * args.out.row_stride * element_bytes;
  if (is_aligned(target, bytes)) {
#pragma unroll 1
    for (int64_t i = lane; i < bytes / kVectorBytes; i += kWarp) {
      reinterpret_cast<uint4*>(target)[i] = {bits, bits, bits, bits};
    }
  } else {
#pragma unroll 1
    for (int64_t i = lane; i < bytes / 2; i += kWarp) reinterpret_cast<uint16_t*>(target)[i] = bits;
  }
}

}  // namespace g8
