// Quantizing the columns of a staged bfloat16 square, each as one block of a transposed copy.
#pragma once

#include "kernels/common/staged_tile.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8::quantize {

// The square starts at `first_column` of `columns`. With `shares_scale`, all its columns take the largest.
__device__ __forceinline__ void quantize_columns(StagedTile& tile, const SquarePlace& place, int first_column,
                                                 int columns, const QuantizedView& transposed,
                                                 bool shares_scale = false) {
  const auto& [data, scales] = transposed;
  using Pair = __nv_bfloat162;
  constexpr int kColumns = Strip::kBytes / sizeof(__nv_bfloat16);
  const auto element = [](uint2 row, int index) {
    const uint32_t word = index < 2 ? row.x : row.y;
    return __uint_as_float(index % 2 ? word & 0xffff0000 : word << 16);
  };
  const auto widest = [](uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmax2_nan(__habs2(bit_cast<Pair>(a)), __habs2(bit_cast<Pair>(b))));
  };
  const Strip strip = tile.strip();
  uint2 maxima{};
#pragma unroll
  for (const uint2& row : strip.rows) maxima = {widest(maxima.x, row.x), widest(maxima.y, row.y)};
#pragma unroll
  for (int distance = 1; distance < Strip::kLanes; distance *= 2) {
    maxima = {widest(maxima.x, __shfl_xor_sync(kAllLanes, maxima.x, distance)),
              widest(maxima.y, __shfl_xor_sync(kAllLanes, maxima.y, distance))};
  }

  // The lanes share out the divisions, a column each.
  const int column = first_column + Strip::first_byte() / sizeof(__nv_bfloat16), own = threadIdx.x % kColumns;
  const uint32_t amax = __float_as_uint(element(maxima, own));
  const float scale = float_scale(shares_scale ? max_over_block(amax) : amax), reciprocal = __frcp_rn(scale);
  if (threadIdx.x % Strip::kLanes < kColumns && column + own < columns) {
    const int block = place.transposed_column() / kBlockwiseBlock;
    static_cast<float*>(scales.data)[(column + own) * scales.row_stride + block * scales.k_stride] = scale;
  }
  uint8_t* target = static_cast<uint8_t*>(data.data) + column * data.row_stride + place.transposed_column() +
                    Strip::first_row();
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    Vector values;
#pragma unroll
    for (int row = 0; row < Strip::kRows; ++row) values.values[row] = element(strip.rows[row], i);
    const uint4 bytes = values.to_e4m3(__shfl_sync(kAllLanes, reciprocal, i, kColumns));
    if (column + i < columns) *reinterpret_cast<uint4*>(target + i * data.row_stride) = bytes;
  }
}

}  // namespace g8::quantize
