// The mainloops for float32 scales that change every 128 of K. Each scales a slice's sum as it adds it.
#pragma once

#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

// For small tiles, which have registers to spare for fetching every token's scale during the wgmmas.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kBlockScaled> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::acc_, Base::kRunRegisters, Base::pipeline_;
  static_assert(Base::kRun == kTokens);

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    this->for_each_stage(ceil_div(k, C::kStageK), [&](int) {
      float scales[C::kWeightSlices][kTokens / 4];
      const auto fetch_scales = [&] {
#pragma unroll
        for (int slice = 0; slice < C::kWeightSlices; ++slice) {
          const float weight_scale =
              C::kEpilogueScalesWeights ? 1 : __uint_as_float(*pipeline_.weight_scales(slice));
          uint32_t words[kTokens / 4];
          this->load_token_scales(0, slice, words);
#pragma unroll
          for (int i = 0; i < kTokens / 4; ++i)
            scales[slice][i] =
                this->fragment_.has_rows_instead ? 1 : __uint_as_float(words[i]) * weight_scale;
          fence_operands<kTokens / 4>(scales[slice]);
        }
      };
      run_wgmmas<C::kWeightSlices * kRunRegisters>(
          partial_, [&] { this->mma_slices(partial_, 0); }, fetch_scales);
      pipeline_.release();
#pragma unroll
      for (int slice = 0; slice < C::kWeightSlices; ++slice) {
#pragma unroll
        for (int i = 0; i < kRunRegisters; ++i)
          acc_[i] = fmaf(partial_[slice * kRunRegisters + i], scales[slice][Base::token_of(i)], acc_[i]);
      }
      fence_operands<kRunRegisters>(acc_);
    });
  }

 private:
  float partial_[C::kWeightSlices * kRunRegisters];
};

template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMixedScaled> : public Mainloop<C, kTokens, MainloopId::kBlockScaled> {
  using Mainloop<C, kTokens, MainloopId::kBlockScaled>::Mainloop;
};

// A weight gradient multiplies two activations, so each row of both has its own scale. There are no registers
// left to fetch the tokens' during the wgmmas.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kBlockWgrad> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::kRunRegisters;
  static_assert(C::kWeightSlices == 1);

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    this->for_each_stage(ceil_div(k, C::kStageK), [&](int) {
      this->for_each_run([&](auto first, auto is_last) {
        const float rows[] = {__uint_as_float(this->weight_scale(0, 0)),
                              __uint_as_float(this->weight_scale(0, 1))};
        run_wgmmas<kRunRegisters>(partial_, [&] { this->mma_slices(partial_, first); });
        uint32_t tokens[kRunRegisters / 2];
        this->load_token_scales(first, 0, tokens);
        float* acc = this->acc_ + first / 2;
#pragma unroll
        for (int i = 0; i < kRunRegisters; ++i)
          acc[i] = fmaf(partial_[i] * rows[i / 2 % 2], __uint_as_float(tokens[Base::token_of(i)]), acc[i]);
        fence_operands<kRunRegisters>(acc);
        if (is_last) this->pipeline_.release();
      });
    });
  }

 private:
  float partial_[kRunRegisters];
};

}  // namespace g8::sm90
