// Fetching the scales and biases of a block's weight rows. Thread t looks after the t-th row.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/moe/one_token/share.cuh"

namespace g8::one_token {

// Starts copying the scales of the row group that this thread and its seven neighbours look after.
template <Scaling kScaling>
__device__ __forceinline__ void copy_scales(const Projection& projection, int group, unsigned row,
                                            int shared_offset) {
  const InputFactors& scales = projection.scale;
  const unsigned count = group_scale_words(kScaling, projection.k), lane = threadIdx.x % kGroupRows;
  const uint32_t target =
      cute::cast_smem_ptr_to_uint(shared_at<float>(shared_offset) + threadIdx.x / kGroupRows * count);
  const int64_t first = group * scales.group_stride +
                        (kScaling == Scaling::kBlock128 ? row / kBlockwiseBlock : row) * scales.row_stride;
  if constexpr (kScaling == Scaling::kBlock128) {
#pragma unroll 1
    for (unsigned i = lane; i < count; i += kGroupRows)
      sm90::copy_word_async(target + 4 * i,
                            static_cast<const float*>(scales.data) + first + i * scales.k_stride, 4);
  } else {
    sm90::copy_word_async(target + 4 * lane, static_cast<const float*>(scales.data) + first, 4);
  }
}

// Starts on a row's bias and, unless its weights are 4-bit, on its scales.
template <Scaling kScaling>
__device__ __forceinline__ PendingFloat fetch_factors(const Projection& projection, int group, unsigned row,
                                                      int shared_offset) {
  if constexpr (kScaling != Scaling::kMxfp4) copy_scales<kScaling>(projection, group, row, shared_offset);
  const InputFactors& biases = projection.bias;
  PendingFloat bias;
  if (biases.data)
    bias.load(biases.data, projection.bias_dtype, group * biases.group_stride + row * biases.row_stride);
  return bias;
}

template <Scaling kScaling>
__device__ __forceinline__ bool has_factors(const Projection& projection) {
  return kScaling != Scaling::kMxfp4 || projection.bias.data;
}

template <Scaling kScaling>
__device__ __forceinline__ PendingFloat fetch_up_factors(const Params& params, const Picks& picks,
                                                         const UpShare& share) {
  const Layer& layer = params.layer;
  if (!has_factors<kScaling>(layer.up) || !is_warp_among(share.units * kUnitRows)) return {};
  const unsigned unit = share.first + threadIdx.x / kUnitRows, half = threadIdx.x / kGroupRows % 2;
  const int group = picks.group(params.pick_units.quotient(unit));
  const unsigned column = params.pick_units.remainder(unit) * kGroupRows + threadIdx.x % kGroupRows;
  const unsigned row = weight_row(halves_of(layer.activation), layer.down.k, half, column);
  PendingFloat bias;
  if (threadIdx.x < share.units * kUnitRows)
    bias = fetch_factors<kScaling>(layer.up, group, row, params.layout.up_scales);
  __syncwarp();
  return bias;
}

template <Scaling kScaling>
__device__ __forceinline__ PendingFloat fetch_down_factors(const Params& params, const Picks& picks,
                                                           const DownShare& share) {
  const Projection& down = params.layer.down;
  if (!has_factors<kScaling>(down) || !is_warp_among(share.row_groups(picks.count) * kGroupRows)) return {};
  const int row_group = threadIdx.x / kGroupRows, group = picks.group(share.eights.quotient(row_group));
  const unsigned row = share.first_row(row_group) + threadIdx.x % kGroupRows;
  PendingFloat bias;
  if (row_group < share.row_groups(picks.count))
    bias = fetch_factors<kScaling>(down, group, row, params.layout.down_scales);
  __syncwarp();
  return bias;
}

// Lane i fetches the weight of the i-th pick.
__device__ __forceinline__ PendingFloat fetch_weight(const Layer& layer, const Picks& picks) {
  PendingFloat weight;
  if (threadIdx.x % kWarp < picks.count) weight.load(layer.weights, layer.weight_dtype, picks.slot);
  __syncwarp();
  return weight;
}

}  // namespace g8::one_token
