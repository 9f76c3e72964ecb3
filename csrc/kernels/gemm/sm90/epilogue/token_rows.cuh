// The epilogue of tiles whose tokens take the wgmma's 64-row side. TokenRuns gives their accumulators' order.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/common/numeric.cuh"
#include "kernels/gemm/sm90/epilogue/staging.cuh"

namespace g8::sm90 {

// Transposes the 8x8 matrix that a warp holds, two elements to a lane. movmatrix moves 16 bits of each at a
// time.
__device__ __forceinline__ float2 transpose_8x8(float2 values) {
  const uint32_t x = __float_as_uint(values.x), y = __float_as_uint(values.y);
  uint32_t low = __byte_perm(x, y, 0x5410), high = __byte_perm(x, y, 0x7632);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high));
  return {__uint_as_float(__byte_perm(low, high, 0x5410)), __uint_as_float(__byte_perm(low, high, 0x7632))};
}

template <class C>
class TokenRowsEpilogue {
  using Runs = TokenRuns<C>;

 public:
  __device__ TokenRowsEpilogue(const Params& params, const TileInfo<C>& info, const Fragment& fragment,
                               float* acc)
      : params_(params), info_(info), tile_(info.tile), fragment_(fragment), acc_(acc) {}

  __device__ __forceinline__ void weigh_rows(const float*) {
    finish_in_place();
#pragma unroll
    for (int i = 0; i < Runs::kCount * Runs::kRegisters; ++i)
      acc_[i] *= info_.token_scales[i / Runs::kRegisters * Runs::kStride + fragment_.row + i / 2 % 2 * 8];
    is_finished_ = true;
  }

  // Transposes first, so that each store of a warp writes runs of adjacent elements, however they are
  // aligned.
  template <class Out>
  __device__ __forceinline__ void store_direct() const {
    const OutputView& out = params_.args.out;
    const int own_feature = tile_.feature + fragment_.row % 8,
              features = params_.args.problem.n - own_feature;
    const int warp_row = uniform(fragment_.row / 8 * 8), rows = uniform(tile_.rows);
    finish_in_place();
#pragma unroll
    for (int i = 0; i < 2 * Runs::kCount; ++i) {
      const int run = i / 2, half = i % 2, first = run * Runs::kStride + warp_row + 8 * half;
      if (first >= rows) break;
      const int token = first + fragment_.column;
      Out* target = static_cast<Out*>(out.data) + (tile_.row + token) * out.row_stride + own_feature;
#pragma unroll
      for (int feature = 0; feature < C::kFeatures; feature += 8) {
        const float* pair = pair_at(run, feature, half);
        const float2 values = transpose_8x8({pair[0], pair[1]});
        if (feature < features && token < rows) target[feature] = Out(values.x);
        if (feature < features && token + 1 < rows) target[out.row_stride + feature] = Out(values.y);
      }
    }
  }

  // A warp's 16 tokens are exactly a box high.
  template <class Out>
  __device__ __forceinline__ void store_staged(const Staging<C>& staging) const {
    const int lane = threadIdx.x % kWarp, warp = uniform(threadIdx.x % kWarpgroup / kWarp);
    const int rows = uniform(tile_.rows);
#pragma unroll
    for (int start = 0; start < C::kFeatures; start += kMmaRows) {
      const Factors factors = load_factors(start);
#pragma unroll
      for (int run = 0; run < Runs::kCount; ++run) {
        const int box = run * 8 + warp * 2 + start / kMmaRows;
        if (Staging<C>::first_token(fragment_.warpgroup, box) >= rows) break;
        const auto packed = [&](int first, int half) {
          return pack<Out>(finish(run, start + first, half, factors));
        };
#pragma unroll
        for (int feature = 0; feature < kMmaRows; feature += 16) {
          cute::SM90_U32x4_STSM_N::copy(packed(feature, 0), packed(feature, 1), packed(feature + 8, 0),
                                        packed(feature + 8, 1),
                                        staging.at(box, lane % 16, feature / 8 + lane / 16));
        }
      }
    }
  }

 private:
  // Of 64 features, of which the thread has two in each eight.
  struct Factors {
    float2 scales[kMmaRows / 8];
    float2 biases[kMmaRows / 8];
  };

  // A load cannot pass a store, so they are done together.
  __device__ __forceinline__ Factors load_factors(int start) const {
    const int first = start + fragment_.column;
    Factors factors{};
#pragma unroll
    for (int i = 0; i < kMmaRows / 8; ++i) {
      factors.scales[i] = {1, 1};
      if (is_finished_) continue;
      if constexpr (C::kEpilogueScalesWeights)
        factors.scales[i] = *reinterpret_cast<const float2*>(info_.weight_scales + first + 8 * i);
      factors.biases[i] = *reinterpret_cast<const float2*>(info_.bias + first + 8 * i);
    }
    return factors;
  }

  __device__ __forceinline__ void finish_in_place() const {
#pragma unroll
    for (int start = 0; start < C::kFeatures; start += kMmaRows) {
      const Factors factors = load_factors(start);
#pragma unroll
      for (int i = 0; i < 2 * Runs::kCount * kMmaRows / 8; ++i) {
        const int half = i % 2, run = i / 2 % Runs::kCount, feature = start + i / (2 * Runs::kCount) * 8;
        const float2 values = finish(run, feature, half, factors);
        float* pair = pair_at(run, feature, half);
        pair[0] = values.x, pair[1] = values.y;
      }
    }
  }

  // The sums of two adjacent features, from the 8 that start at `feature`, for one of the thread's tokens.
  __device__ __forceinline__ float* pair_at(int run, int feature, int half) const {
    return acc_ + run * Runs::kRegisters + feature / 2 + 2 * half;
  }

  // Their final values.
  __device__ __forceinline__ float2 finish(int run, int feature, int half, const Factors& factors) const {
    const float* pair = pair_at(run, feature, half);
    const float2 scales = factors.scales[feature % kMmaRows / 8],
                 biases = factors.biases[feature % kMmaRows / 8];
    return {fmaf(pair[0], scales.x, biases.x), fmaf(pair[1], scales.y, biases.y)};
  }

  const Params& params_;
  const TileInfo<C>& info_;
  const Tile tile_;
  const Fragment& fragment_;
  float* acc_;
  bool is_finished_ = false;
};

}  // namespace g8::sm90
