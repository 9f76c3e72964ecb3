// Turning a tile's sums into output rows, and filling the rows that no tile covers.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <type_traits>

#include "kernels/numeric.cuh"
#include "kernels/output_rows.cuh"
#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/staging.cuh"

namespace g8::sm90 {

template <class Out>
__device__ __forceinline__ uint32_t pack(float2 values) {
  if constexpr (std::is_same_v<Out, __half>) {
    return bit_cast<uint32_t>(__float22half2_rn(values));
  } else {
    return bit_cast<uint32_t>(__float22bfloat162_rn(values));
  }
}

// Picks an epilogue's route and output type.
template <class T, class AnyEpilogue>
__device__ __forceinline__ void store_tile(const Params& params, const AnyEpilogue& epilogue,
                                           Pipeline<T>& pipeline, const Tile& tile, int rows, int warpgroup,
                                           uint32_t staging_phase) {
  const Dtype dtype = params.args.out_dtype;
  if constexpr (T::kStagedTokens > 0) {
    const auto write = [&](const Staging<T>& staging) {
      if (dtype == Dtype::kBfloat16) return epilogue.template store_staged<__nv_bfloat16>(staging);
      epilogue.template store_staged<__half>(staging);
    };
    if (params.staged) return fill_staging(params, pipeline, tile, rows, warpgroup, staging_phase, write);
  }
  if (dtype == Dtype::kBfloat16) return epilogue.template store_direct<__nv_bfloat16>();
  if (dtype == Dtype::kFloat16) return epilogue.template store_direct<__half>();
  epilogue.template store_direct<float>();
}

template <class T>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, const TileSlot<T>& slot, const Fragment& fragment,
                      const float* sums)
      : params_(params), slot_(slot), tile_(slot.tile), fragment_(fragment), sums_(sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = fragment.row % T::kFeatures + 8 * half;
      if constexpr (T::kRowScaled) feature_scales_[half] = slot.feature_scales[row];
      bias_[half] = slot.bias[row];
    }
  }

  template <class Out>
  __device__ __forceinline__ void store_direct() const {
    const OutputView& out = params_.args.out;
    const int features = min(T::kFeatures, params_.args.problem.n - tile_.feature) - fragment_.row;
    const int rows = tile_.rows - fragment_.column;
    Out* target = static_cast<Out*>(out.data) + (tile_.row + fragment_.column) * out.row_stride +
                  tile_.feature + fragment_.row;
#pragma unroll
    for (int token = 0; token < T::kTokens; token += 8, target += 8 * out.row_stride) {
      if (token >= tile_.rows) break;
      const float4 scales = token_scales(token);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 values = finish(token, half, scales);
        if (8 * half < features && token < rows) target[8 * half] = Out(values.x);
        if (8 * half < features && token + 1 < rows) target[out.row_stride + 8 * half] = Out(values.y);
      }
    }
  }

  // Transposes into shared memory.
  template <class Out>
  __device__ __forceinline__ void store_staged(const Staging<T>& staging) const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp;
    // A load cannot pass a store to shared memory, so each box's scales are asked for well ahead.
    constexpr int kAhead = 4;
    float4 scales[Staging<T>::kBoxes];
#pragma unroll
    for (int box = 0; box < kAhead; ++box) scales[box] = token_scales(box * kStoreBoxRows);
#pragma unroll
    for (int box = 0; box < Staging<T>::kBoxes; ++box) {
      const int token = box * kStoreBoxRows;
      if (box % 2 == 0 && token >= tile_.rows) break;
      if (box + kAhead < Staging<T>::kBoxes)
        scales[box + kAhead] = token_scales(token + kAhead * kStoreBoxRows);
      const auto packed = [&](int first, int half) { return pack<Out>(finish(first, half, scales[box])); };
      cute::SM90_U16x8_STSM_T::copy(packed(token, 0), packed(token, 1), packed(token + 8, 0),
                                    packed(token + 8, 1),
                                    staging.at(box, lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2));
    }
  }

 private:
  // Of the thread's four tokens among the 16 that `token` is in.
  __device__ __forceinline__ float4 token_scales(int token) const {
    if constexpr (!T::kRowScaled) return {};
    return *reinterpret_cast<const float4*>(slot_.token_scales + token / 16 * 16 + fragment_.column * 2);
  }

  // Final values of two adjacent tokens, from the 8 that start at `token`, in one of the thread's rows.
  __device__ __forceinline__ float2 finish(int token, int half, float4 scales) const {
    const float* pair = sums_ + token / 2 + 2 * half;
    if constexpr (T::kRowScaled) {
      return {fmaf(pair[0] * feature_scales_[half], token % 16 ? scales.z : scales.x, bias_[half]),
              fmaf(pair[1] * feature_scales_[half], token % 16 ? scales.w : scales.y, bias_[half])};
    } else {
      return {pair[0] + bias_[half], pair[1] + bias_[half]};
    }
  }

  const Params& params_;
  const TileSlot<T>& slot_;
  const Tile tile_;
  const Fragment& fragment_;
  const float* sums_;
  float feature_scales_[2];
  float bias_[2];
};

// Zeros the rows outside every group or, if the groups are not valid, makes every row NaN. The consumer
// warps of the whole grid share the rows.
template <class T>
__device__ __forceinline__ void fill_unused_rows(const GemmArgs& args, const GroupTable& table,
                                                 int slab_rows) {
  const bool valid = table.total_rows() <= args.problem.m;
  if (valid && (!args.zero_unused_rows || table.total_rows() == args.problem.m)) return;
  constexpr int kWarps = T::kConsumerThreads / kWarp;
  const unsigned first = valid && !slab_rows ? table.total_rows() : 0;
  for (unsigned row = first + blockIdx.x * kWarps + threadIdx.x / kWarp; row < args.problem.m;
       row += gridDim.x * kWarps) {
    if (valid && slab_rows && row % slab_rows < table.rows(row / slab_rows)) continue;
    fill_row(args, row, valid);
  }
  __syncwarp();
}

}  // namespace g8::sm90
