// Fetching the scales and biases of a block's weight rows. Thread t looks after the t-th
// row.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/moe/one_token/share.cuh"

namespace g8::one_token {

// Starts copying the scales of the row group that this thread and its seven neighbours look after.
template <bool kHasBlocks>
__device__ __forceinline__ void copy_scales(const Projection& projection, int group, unsigned row,
                                            int shared_offset) {
  const InputFactors& scales = projection.scale;
  const unsigned count = group_scales(kHasBlocks, projection.k), lane = threadIdx.x % kGroupRows;
  const uint32_t target =
      cute::cast_smem_ptr_to_uint(shared_at<float>(shared_offset) + threadIdx.x / kGroupRows * count);
  const float* source = static_cast<const float*>(scales.data) + group * scales.group_stride +
                        (kHasBlocks ? row / kBlockwiseBlock : row) * scales.row_stride;
  if constexpr (kHasBlocks) {
#pragma unroll 1
    for (unsigned i = lane; i < count; i += kGroupRows)
      sm90::copy_word_async(target + 4 * i, source + i * scales.k_stride, 4);
  } else {
    sm90::copy_word_async(target + 4 * lane, source, 4);
  }
}

// An element of any float dtype, or zero. Nothing waits for it until it is widened.
class PendingFloat {
 public:
  __device__ __forceinline__ void load(const void* data, Dtype dtype, int64_t index) {
    if (dtype == Dtype::kFloat32) word_ = static_cast<const uint32_t*>(data)[index];
    if (dtype != Dtype::kFloat32) word_ = static_cast<const uint16_t*>(data)[index];
  }

  __device__ __forceinline__ float widen(Dtype dtype) const {
    if (dtype == Dtype::kFloat16) return __half2float(__ushort_as_half(word_));
    return __uint_as_float(dtype == Dtype::kFloat32 ? word_ : word_ << 16);
  }

 private:
  uint32_t word_ = 0;
};

// Starts on a row's scales, and on its bias.
template <bool kHasBlocks>
__device__ __forceinline__ PendingFloat fetch_factors(const Projection& projection, int group, unsigned row,
                                                      int shared_offset) {
  copy_scales<kHasBlocks>(projection, group, row, shared_offset);
  const InputFactors& biases = projection.bias;
  PendingFloat bias;
  if (biases.data)
    bias.load(biases.data, projection.bias_dtype, group * biases.group_stride + row * biases.row_stride);
  return bias;
}

template <bool kHasBlocks>
__device__ __forceinline__ PendingFloat fetch_up_factors(const Params& params, const Picks& picks,
                                                         const UpShare& share) {
  const Args& args = params.args;
  if (!is_warp_among(share.units * kUnitRows)) return {};
  const unsigned unit = share.first + threadIdx.x / kUnitRows, half = threadIdx.x / kGroupRows % 2;
  const int group = picks.group(params.pick_units.quotient(unit));
  const unsigned column = params.pick_units.remainder(unit) * kGroupRows + threadIdx.x % kGroupRows;
  const bool alternates = args.activation.gate == GateLayout::kInterleaved;
  const unsigned row = alternates ? 2 * column + half : column + half * args.down.k;
  PendingFloat bias;
  if (threadIdx.x < share.units * kUnitRows)
    bias = fetch_factors<kHasBlocks>(args.up, group, row, params.layout.up_scales);
  __syncwarp();
  return bias;
}

template <bool kHasBlocks>
__device__ __forceinline__ PendingFloat fetch_down_factors(const Params& params, const Picks& picks,
                                                           const DownShare& share) {
  if (!is_warp_among(share.row_groups(picks.count) * kGroupRows)) return {};
  const int row_group = threadIdx.x / kGroupRows, group = picks.group(share.eights.quotient(row_group));
  const unsigned row = share.first_row(row_group) + threadIdx.x % kGroupRows;
  PendingFloat bias;
  if (row_group < share.row_groups(picks.count))
    bias = fetch_factors<kHasBlocks>(params.args.down, group, row, params.layout.down_scales);
  __syncwarp();
  return bias;
}

// Lane i fetches the weight of the i-th pick.
__device__ __forceinline__ PendingFloat fetch_weight(const Args& args, const Picks& picks) {
  PendingFloat weight;
  if (threadIdx.x % kWarp < picks.count) weight.load(args.weights, args.weight_dtype, picks.slot);
  __syncwarp();
  return weight;
}

}  // namespace g8::one_token
