// The blockwise mainloop of large tiles. With tokens on the wgmma's flexible side, a thread meets a quarter
// of their scales, and reading those for every 128 of K slows the tile by a third. So here they take the
// 64-row side, in runs of 64 against 128 weight rows.
#pragma once

#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

// kTokens counts this warpgroup's tokens only, and may be 0.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kBlockTokenRows> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::fragment_, Base::pipeline_;
  using Runs = TokenRuns<C>;
  static constexpr int kRuns = kTokens / kMmaRows;
  static constexpr int kWeightScales = C::kGates ? 2 : 1;  // gate rows and up rows alternate in eights
  static constexpr int kScales = 2 * kWeightScales;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
#pragma unroll
    for (int i = 0; i < Runs::kCount * Runs::kRegisters; ++i) this->acc_[i] = 0.0f;
    const int stages = ceil_div(k, C::kStageK);
    if constexpr (kRuns == 0) {
      pipeline_.discard(stages);
    } else {
      this->for_each_stage_ahead(
          stages, [&] { fetch_scales(pipeline_); },
          [&](const Pipeline<C>& stage, auto look_ahead) { multiply_stage(stage, look_ahead); });
    }
  }

 private:
  template <class LookAhead>
  __device__ __forceinline__ void multiply_stage(const Pipeline<C>& stage, LookAhead look_ahead) {
    const int weights = Runs::first_feature(fragment_) * kSliceBytes;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int tokens = C::kWeightBytes + (Runs::first_token(fragment_) + run * Runs::kStride) * kSliceBytes;
      const auto issue = [&] {
#pragma unroll
        for (int step = 0; step < kMmasPerSlice; ++step) {
          wgmma_e4m3<Runs::kFeatures>(partial_, this->stage_.at(tokens + step * kMmaBytes),
                                      this->stage_.at(weights + step * kMmaBytes), step > 0);
        }
      };
      float scales[kScales];
#pragma unroll
      for (int i = 0; i < kScales; ++i) scales[i] = token_scales_[run][i % 2] * weight_scales_[i / 2];
      run_wgmmas<Runs::kRegisters>(partial_, issue, [&] {
        fence_operands<kScales>(scales);
        if (run == kRuns - 1) __syncwarp(), look_ahead();
      });
      if (run == kRuns - 1) stage.release();
      add_scaled<Runs::kRegisters>(this->acc_ + run * Runs::kRegisters, partial_, scales);
    }
  }

  __device__ __forceinline__ void fetch_scales(const Pipeline<C>& stage) {
    const auto* tokens = reinterpret_cast<const float*>(stage.token_scales(0)) + Runs::row(fragment_);
    const auto* weights =
        reinterpret_cast<const float2*>(stage.weight_scales(0)) + (C::kIsWide ? fragment_.warpgroup : 0);
    weight_scales_[0] = C::kEpilogueScalesWeights ? 1 : weights->x;
    if constexpr (C::kGates) weight_scales_[1] = weights->y;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i)
      token_scales_[i / 2][i % 2] = tokens[i / 2 * Runs::kStride + i % 2 * 8];
  }

  float partial_[Runs::kRegisters];
  float token_scales_[Runs::kCount][2];
  float weight_scales_[kWeightScales];
};

template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMixedTokenRows>
    : public Mainloop<C, kTokens, MainloopId::kBlockTokenRows> {
  using Mainloop<C, kTokens, MainloopId::kBlockTokenRows>::Mainloop;
};

}  // namespace g8::sm90
