// Turning a tile's sums into output rows, and filling the rows that no tile covers.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <type_traits>

#include "kernels/numeric.cuh"
#include "kernels/output_rows.cuh"
#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace g8::sm90 {

inline constexpr int kStagedRowBytes = kMmaRows * 2;

template <class Out>
__device__ __forceinline__ uint32_t pack(float2 values) {
  if constexpr (std::is_same_v<Out, __half>) {
    return bit_cast<uint32_t>(__float22half2_rn(values));
  } else {
    return bit_cast<uint32_t>(__float22bfloat162_rn(values));
  }
}

__device__ __forceinline__ uint8_t* swizzled(uint8_t* staging, int row, int vector) {
  return staging + row * kStagedRowBytes + (vector ^ row % 8) * kVectorBytes;
}

// Stores one vector of staged rows, whose corner belongs at (first_row, first_feature).
__device__ __forceinline__ void store_staged_vector(const GemmArgs& args, uint8_t* staging, int row,
                                                    int vector, int first_row, int first_feature) {
  const int feature = first_feature + vector * kVectorBytes / 2;
  if (feature >= args.problem.n) return;
  uint16_t* target =
      static_cast<uint16_t*>(args.out.data) + (first_row + row) * args.out.row_stride + feature;
  *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(swizzled(staging, row, vector));
}

// Picks an epilogue's route and output type.
template <class T, class AnyEpilogue>
__device__ __forceinline__ void store_tile(const Params& params, const AnyEpilogue& epilogue,
                                           uint8_t* staging) {
  const Dtype dtype = params.args.out_dtype;
  if constexpr (T::kStagedTokens > 0) {
    if (params.staged && dtype == Dtype::kBfloat16)
      return epilogue.template store_staged<__nv_bfloat16>(staging);
    if (params.staged) return epilogue.template store_staged<__half>(staging);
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
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 values = finish(token, half);
        if (8 * half < features && token < rows) target[8 * half] = Out(values.x);
        if (8 * half < features && token + 1 < rows) target[out.row_stride + 8 * half] = Out(values.y);
      }
    }
  }

  // Transposes through shared memory. TMA then drains it while the next tile's MMAs run.
  template <class Out>
  __device__ __forceinline__ void store_staged(uint8_t* staging) const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp;
    staging += fragment_.warpgroup * T::kStagedTokens * kStagedRowBytes;
    uint8_t* target = swizzled(staging, lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2);
#pragma unroll
    for (int first = 0; first < T::kTokens; first += T::kStagedTokens) {
      if (first >= tile_.rows) break;
      cute::tma_store_wait<0>();
      sync_warpgroup();
#pragma unroll
      for (int token = first; token < smaller(first + T::kStagedTokens, T::kTokens); token += 16) {
        if (token % 32 == 0 && token >= tile_.rows) break;
        cute::SM90_U16x8_STSM_T::copy(
            pack<Out>(finish(token, 0)), pack<Out>(finish(token, 1)), pack<Out>(finish(token + 8, 0)),
            pack<Out>(finish(token + 8, 1)),
            *reinterpret_cast<cute::uint128_t*>(target + (token - first) * kStagedRowBytes));
      }
      cute::tma_store_fence();
      sync_warpgroup();
      flush(staging, tile_.row + first, min(T::kStagedTokens, tile_.rows - first));
    }
  }

 private:
  // Final values of two adjacent tokens, from the 8 that start at `token`, in one of the thread's rows.
  __device__ __forceinline__ float2 finish(int token, int half) const {
    const float* pair = sums_ + token / 2 + 2 * half;
    if constexpr (T::kRowScaled) {
      const float2 scales = *reinterpret_cast<const float2*>(slot_.token_scales + token + fragment_.column);
      return {fmaf(pair[0] * feature_scales_[half], scales.x, bias_[half]),
              fmaf(pair[1] * feature_scales_[half], scales.y, bias_[half])};
    } else {
      return {pair[0] + bias_[half], pair[1] + bias_[half]};
    }
  }

  __device__ void sync_warpgroup() const {
    cutlass::arch::NamedBarrier::sync(kWarpgroup, fragment_.warpgroup);
  }

  __device__ __forceinline__ void flush(uint8_t* staging, int first_row, int rows) const {
    const int thread = threadIdx.x % kWarpgroup;
    const int feature = tile_.feature + fragment_.warpgroup * kMmaRows;
    const int boxed_rows = rows / kStoreBoxRows * kStoreBoxRows;
    if (thread % kWarp == 0) {
      constexpr int kWarps = kWarpgroup / kWarp;
#pragma unroll 1
      for (int row = thread / kWarp * kStoreBoxRows; row < boxed_rows; row += kWarps * kStoreBoxRows) {
        cute::SM90_TMA_STORE_2D::copy(&params_.out_map, staging + row * kStagedRowBytes, feature,
                                      first_row + row);
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
    // A box would spill into the next group, so a group's last few rows go one vector a thread.
    const int row = boxed_rows + thread / 8;
    if (row < rows) store_staged_vector(params_.args, staging, row, thread % 8, first_row, feature);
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
