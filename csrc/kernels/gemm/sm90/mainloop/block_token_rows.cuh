// The blockwise mainloop of large tiles. With tokens on the wgmma's flexible side, a thread meets a quarter
// of their scales, and reading those for every 128 of K slows the tile by a third. So here they take the
// 64-row side: the warpgroups take turns at runs of 64 tokens, each against all the tile's weights.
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

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
#pragma unroll
    for (int i = 0; i < Runs::kCount * Runs::kRegisters; ++i) this->acc_[i] = 0.0f;
    const int stages = ceil_div(k, C::kStageK);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) multiply_stage();
  }

 private:
  // A warpgroup is away from the tensor cores from one run's last wgmma to the next run's first, and barely
  // has time to scale. So the next stage's scales are fetched during a wgmma, if they have landed by then.
  __device__ __forceinline__ void multiply_stage() {
    const Pipeline<C> current = pipeline_;
    const SmemDescriptor weights(current.weights(0));
    const SmemDescriptor tokens(current.tokens(0) + fragment_.warpgroup * kMmaRows * kSliceBytes);
    pipeline_.advance();
    if (!this->next_landed_) {
      current.wait_full();
      fetch_scales(current);
    }
    if constexpr (kRuns == 0) current.release();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto issue = [&] {
#pragma unroll
        for (int step = 0; step < kMmasPerSlice; ++step) {
          wgmma_e4m3<C::kFeatures>(partial_, tokens.at(run * Runs::kStride * kSliceBytes + step * kMmaBytes),
                                   weights.at(step * kMmaBytes), step > 0);
        }
      };
      float scales[] = {token_scales_[run][0] * weight_scale_, token_scales_[run][1] * weight_scale_};
      run_wgmmas<Runs::kRegisters>(partial_, issue, [&] {
        fence_operands<2>(scales);
        if (run < kRuns - 1) return;
        this->next_landed_ = pipeline_.is_full();
        if (this->next_landed_) fetch_scales(pipeline_);
      });
      if (run == kRuns - 1) current.release();
      float* acc = this->acc_ + run * Runs::kRegisters;
#pragma unroll
      for (int i = 0; i < Runs::kRegisters; ++i) acc[i] = fmaf(partial_[i], scales[i / 2 % 2], acc[i]);
      fence_operands<Runs::kRegisters>(acc);
    }
  }

  __device__ __forceinline__ void fetch_scales(const Pipeline<C>& stage) {
    const auto* tokens = reinterpret_cast<const float*>(stage.token_scales(0)) + fragment_.row;
    weight_scale_ = __uint_as_float(*stage.weight_scales(0));
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i)
      token_scales_[i / 2][i % 2] = tokens[i / 2 * Runs::kStride + i % 2 * 8];
  }

  float partial_[Runs::kRegisters];
  float token_scales_[Runs::kCount][2];
  float weight_scale_;
};

}  // namespace g8::sm90
