// The epilogue of tiles whose weights take the wgmma's 64-row side. wgmma.cuh gives their accumulators'
// order.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/common/e2m1.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/gemm/sm90/epilogue/staging.cuh"

namespace g8::sm90 {

template <class C>
class WeightRowsEpilogue {
 public:
  __device__ WeightRowsEpilogue(const Params& params, const TileInfo<C>& info, const Fragment& fragment,
                                float* acc)
      : params_(params), info_(info), tile_(info.tile), fragment_(fragment), acc_(acc) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_feature() % C::kFeatures + kFeatureStep * half;
      if constexpr (C::kEpilogueScalesWeights) weight_scales_[half] = info.weight_scales[row];
      if constexpr (C::kHasFp4Weights)
        weight_scales_[half] = fragment.row_scales[half] * (1 / kExpandedE2m1Factor);
      if constexpr (C::kTransposes) weight_scales_[half] = 1;
      bias_[half] = info.bias[row];
    }
  }

  // Where the stores multiply by the token scales, they find the row weights in their place.
  __device__ __forceinline__ void weigh_rows(const float* displaced_scales) {
#pragma unroll
    for (int token = 0; token < C::kTokens; token += 8) {
      const float4 factors =
          of_own_tokens(C::kEpilogueScalesTokens ? displaced_scales : info_.token_scales, token);
      const float2 weights = C::kEpilogueScalesTokens ? float2{1, 1} : of_pair(factors, token);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 values = finish(token, half, factors);
        acc_[token / 2 + 2 * half] = values.x * weights.x;
        acc_[token / 2 + 2 * half + 1] = values.y * weights.y;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) weight_scales_[half] = 1, bias_[half] = 0;
  }

  template <class Out, bool kAdds = false>
  __device__ __forceinline__ void store_direct() const {
    const auto put = [](Out* target, float value) {
      if constexpr (kAdds) {
        atomicAdd(target, value);  // which the thread need not wait for, as it would for a load
      } else {
        *target = Out(value);
      }
    };
    const int features = tile_features() - first_feature(), rows = tile_.rows - fragment_.column;
    for_each_pair<Out>(fragment_.column, first_feature(),
                       [&](Out* target, int token, int feature, float2 values) {
                         if (feature < features && token < rows) put(target, values.x);
                         if (feature < features && token + 1 < rows)
                           put(target + params_.args.out.row_stride, values.y);
                       });
  }

  // Transposes within the warp, which halves the stores. They are much of a small tile's time if K is short.
  template <class Out>
  __device__ __forceinline__ void store_pairs() const {
    const int own_token = fragment_.row % 8u, own_feature = fragment_.row - own_token + fragment_.column;
    const int features = tile_features() - own_feature, rows = tile_.rows - own_token;
    for_each_pair<Out>(own_token, own_feature, [&](Out* target, int token, int feature, float2 values) {
      uint32_t pair = pack<Out>(values);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      if (feature < features && token < rows) *reinterpret_cast<uint32_t*>(target) = pair;
    });
  }

  // Transposes into shared memory.
  template <class Out>
  __device__ __forceinline__ void store_staged(const Staging<C>& staging) const {
    // A load cannot pass a store to shared memory, so each box's scales are asked for well ahead.
    constexpr int kAhead = 4;
    float4 scales[Staging<C>::kBoxes];
#pragma unroll
    for (int box = 0; box < kAhead; ++box) scales[box] = token_scales(box * kStoreBoxRows);
#pragma unroll
    for (int box = 0; box < Staging<C>::kBoxes; ++box) {
      const int token = box * kStoreBoxRows;
      if (box % 2 == 0 && token >= tile_.rows) break;
      if (box + kAhead < Staging<C>::kBoxes)
        scales[box + kAhead] = token_scales(token + kAhead * kStoreBoxRows);
      stage_box<Out>(staging, box, scales[box]);
    }
  }

 private:
  // A thread's two features. They are its rows of the wgmma, unless the mainloop has transposed the weights.
  static constexpr int kFeatureStep = C::kTransposes ? 1 : 8;
  __device__ int first_feature() const { return fragment_.row + (C::kTransposes ? fragment_.row % 8 : 0); }

  __device__ int tile_features() const { return min(C::kFeatures, params_.args.problem.n - tile_.feature); }

  // Visits each pair of the thread's results, with its distance from the first. The first's `target` is the
  // tile's output at `own_token` and `own_feature`.
  template <class Out, class Visit>
  __device__ __forceinline__ void for_each_pair(int own_token, int own_feature, Visit visit) const {
    const OutputView& out = params_.args.out;
    Out* target =
        static_cast<Out*>(out.data) + (tile_.row + own_token) * out.row_stride + tile_.feature + own_feature;
#pragma unroll
    for (int token = 0; token < C::kTokens; token += 8, target += 8 * out.row_stride) {
      if (token >= tile_.rows) break;
      const float4 scales = token_scales(token);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        visit(target + kFeatureStep * half, token, kFeatureStep * half, finish(token, half, scales));
    }
  }

  template <class Out>
  __device__ __forceinline__ void stage_box(const Staging<C>& staging, int box, float4 scales) const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp,
              token = box * kStoreBoxRows;
    if constexpr (C::kTransposes) {
#pragma unroll
      for (int row = 0; row < kStoreBoxRows; row += 8) {
        const float2 even = finish(token + row, 0, scales), odd = finish(token + row, 1, scales);
        const auto word = [&](int own_token) -> uint32_t& {
          auto& vector = staging.at(box, lane % 4 * 2 + own_token, warp * 2 + lane / 16);
          return reinterpret_cast<uint32_t*>(&vector)[row * kMmaRows / 2 + lane / 4 % 4];
        };
        word(0) = pack<Out>({even.x, odd.x}), word(1) = pack<Out>({even.y, odd.y});
      }
    } else {
      const auto packed = [&](int first, int half) { return pack<Out>(finish(first, half, scales)); };
      cute::SM90_U16x8_STSM_T::copy(packed(token, 0), packed(token, 1), packed(token + 8, 0),
                                    packed(token + 8, 1),
                                    staging.at(box, lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2));
    }
  }

  __device__ bool scales_tokens() const { return C::kEpilogueScalesTokens || fragment_.has_rows_instead; }

  // Of the thread's four tokens among the 16 that `token` is in.
  __device__ __forceinline__ float4 of_own_tokens(const float* factors, int token) const {
    return *reinterpret_cast<const float4*>(factors + token / 16 * 16 + fragment_.column * 2);
  }

  // Of the two of those among the 8 that start at `token`.
  __device__ __forceinline__ static float2 of_pair(float4 factors, int token) {
    return token % 16 ? float2{factors.z, factors.w} : float2{factors.x, factors.y};
  }

  __device__ __forceinline__ float4 token_scales(int token) const {
    return scales_tokens() ? of_own_tokens(info_.token_scales, token) : float4{};
  }

  // Final values of two adjacent tokens, from the 8 that start at `token`, in one of the thread's rows.
  __device__ __forceinline__ float2 finish(int token, int half, float4 scales) const {
    const float* pair = acc_ + token / 2 + 2 * half;
    if (scales_tokens()) {
      return {fmaf(pair[0] * weight_scales_[half], of_pair(scales, token).x, bias_[half]),
              fmaf(pair[1] * weight_scales_[half], of_pair(scales, token).y, bias_[half])};
    } else if constexpr (C::kEpilogueScalesWeights) {
      return {fmaf(pair[0], weight_scales_[half], bias_[half]),
              fmaf(pair[1], weight_scales_[half], bias_[half])};
    } else {
      return {pair[0] + bias_[half], pair[1] + bias_[half]};
    }
  }

  const Params& params_;
  const TileInfo<C>& info_;
  const Tile tile_;
  const Fragment& fragment_;
  float* acc_;
  float weight_scales_[2];
  float bias_[2];
};

}  // namespace g8::sm90
