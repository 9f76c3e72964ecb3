// One scale a row. A row waits in registers between finding its maximum and scaling it.
#pragma once

#include "kernels/common/fp8_rows.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8::quantize {

inline constexpr int kMaxRowThreads = 512;

// blockDim.x threads share a row. A row too long for their registers is read again, from L2. `place` is
// whatever else Input needs to load it.
template <class Input, bool kFoldMx, bool kLong, int kVectors, class... Place>
__device__ __forceinline__ void quantize_row(const QuantizeArgs& args, int row, bool exists,
                                             const Place&... place) {
  const int step = blockDim.x * kVector, pass_columns = step * kVectors;
  const int passes = kLong ? ceil_div(args.columns, pass_columns) : 1;
  const auto column = [&](int index, int i) {
    return index * pass_columns + i * step + threadIdx.x * kVector;
  };

  Vector vectors[kVectors];
  uint32_t vector_amax[kVectors];
  const auto read_pass = [&](int index) {
    Input inputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) inputs[i].load(args, row, column(index, i), exists, place...);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = inputs[i].activate(args.activation);
      vector_amax[i] = vectors[i].amax_bits();
    }
  };

  uint32_t amax = 0;
#pragma unroll 1
  for (int index = passes - 1; index >= 0; --index) {
    read_pass(index);
#pragma unroll
    for (uint32_t bits : vector_amax) amax = max(amax, bits);
  }
  amax = blockDim.x > kWarp ? max_over_block(amax) : max_over_lanes(amax, blockDim.x);
  const RowScale<kFoldMx> scale(amax, args);
  if (threadIdx.x == 0 && exists) static_cast<float*>(args.scale.data)[row] = scale.value;

#pragma unroll 1
  for (int index = 0; index < passes; ++index) {
    if (index > 0) read_pass(index);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 data = scale.encode(vectors[i], vector_amax[i]);
      if (exists) store_fp8_vector(args.data, row, column(index, i), args.columns, data);
    }
  }
}

}  // namespace g8::quantize
