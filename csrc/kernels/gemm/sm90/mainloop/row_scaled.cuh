// The mainloops for one scale a row, which the epilogue applies.
#pragma once

#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

// The whole sum stays in the tensor cores.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kRowFast> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 8
    // The first wgmma ignores the accumulators, but this nvcc serializes all of them if those are undefined.
    this->clear();
#endif
    this->for_each_stage(ceil_div(k, C::kStageK), [&](int stage) {
      run_wgmmas<kTokens / 2>(this->acc_, [&] {
#pragma unroll
        for (int i = 0; i < C::kWeightSlices * kMmasPerSlice; ++i) {
#pragma unroll
          for (int first = 0; first < 2 * C::kAccumulators; first += C::kTokens)
            this->template mma<kTokens>(this->acc_ + first / 2, first, i / kMmasPerSlice, i % kMmasPerSlice,
                                        i > 0 || stage > 0);
        }
      });
      if constexpr (C::kIsWide) fence_operands<kTokens / 2>(this->acc_ + C::kTokens / 2);
      this->pipeline_.release();
    });
  }
};

// The tensor cores' FP8 accumulator truncates, so each 128 of K is summed apart and then added in float32.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kRowPrecise> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::acc_, Base::kRun, Base::kRunRegisters, Base::pipeline_;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    // A weight gradient's groups are padded to one wgmma only, so a neighbour's columns may end their last
    // stage.
    const int steps = ceil_div(k, kMmaBytes);
    this->clear();
    const auto multiply = [&](const Pipeline<C>& stage, auto look_ahead) {
      this->for_each_run([&](auto first, auto is_last) {
        const auto issue = [&] { this->mma_slices(partial_, first); };
        run_wgmmas<C::kWeightSlices * kRunRegisters>(partial_, issue, [&] {
          if (is_last) look_ahead();
        });
        if (is_last) stage.release();
        add_partials(first);
      });
    };
    this->for_each_stage_ahead(C::kWgrad ? steps / kMmasPerSlice : ceil_div(k, C::kStageK), [] {}, multiply);
    if constexpr (C::kWgrad) {
      if (steps % kMmasPerSlice) multiply_part_of_stage(steps % kMmasPerSlice);
    }
  }

 private:
  __device__ __forceinline__ void add_partials(int first) {
#pragma unroll
    for (int i = 0; i < C::kWeightSlices * kRunRegisters; ++i)
      acc_[first / 2 + i % kRunRegisters] += partial_[i];
    fence_operands<kRunRegisters>(acc_ + first / 2);
  }

  __device__ __forceinline__ void multiply_part_of_stage(int steps) {
    static_assert(C::kWeightSlices == 1);
    this->stage_ = SmemDescriptor(pipeline_.weights(0));
    pipeline_.wait_full();
    this->for_each_run([&](auto first, auto) {
      run_wgmmas<kRunRegisters>(partial_, [&] { this->template mma<kRun>(partial_, first, 0, 0, false); });
#pragma unroll 1
      for (int step = 1; step < steps; ++step)
        run_wgmmas<kRunRegisters>(partial_,
                                  [&] { this->template mma<kRun>(partial_, first, 0, step, true); });
      add_partials(first);
    });
    pipeline_.release();
    pipeline_.advance();
  }

  float partial_[C::kWeightSlices * kRunRegisters];
};

}  // namespace g8::sm90
