// The mainloop for weights that lie as [K, features], which is how dgrad finds those of the forward pass.
//
// FP8 wgmmas read shared memory only along K, but they take their 64-row side from registers too. So the
// weights are transposed on their way there. ldmatrix transposes 16-bit pairs, which leaves each thread two
// adjacent features, and prmt parts those. A thread's two rows of the wgmma are then adjacent features.
#pragma once

#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kTransposing> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::acc_, Base::kRun, Base::kRunRegisters, Base::pipeline_;
  static_assert(C::kFeatures == kSliceBytes && C::kStageK == kSliceBytes, "a stage is one swizzled square");
  // Loading during the wgmmas takes 16 more registers. Producers that gather gain more from those.
  static constexpr bool kLoadsAhead = C::kTokenLoader != TokenLoader::kGather;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    pipeline_.wait_full();
    load_pairs(pipeline_);
#pragma unroll 1
    for (int left = uniform(ceil_div(k, C::kStageK)); left > 0; --left) {
      const Pipeline<C> stage = pipeline_;
      const SmemDescriptor tokens(stage.tokens(0));
      pipeline_.advance();
      float scale[1];
      this->for_each_run([&](auto first, auto is_last) {
#pragma unroll
        for (int step = 0; step < kMmasPerSlice; ++step) {
          if (first == 0) part_features(step);
          if (first == 0 || step == 0) cute::warpgroup_arrive();
          wgmma_e4m3<kRun>(partial_, weights_[step], tokens.at(first * kSliceBytes + step * kMmaBytes),
                           step > 0);
        }
        cute::warpgroup_commit_batch();
        if (first == 0) scale[0] = __uint_as_float(*stage.weight_scales(0));
        Pipeline<C> next = stage;
        if (is_last) {
          // After the last stage there is nothing to wait for. Reading that one again spares a branch.
          if (left > 1) pipeline_.wait_full();
          next.move_to(left > 1 ? pipeline_.stage() : stage.stage());
        }
        if (is_last && kLoadsAhead) load_pairs(next);
        cute::warpgroup_wait<0>();
        fence_operands<kRunRegisters>(partial_);
        if (is_last && !kLoadsAhead) load_pairs(next);
        if (is_last) stage.release();
        add_scaled<kRunRegisters>(acc_ + first / 2, partial_, scale);
      });
    }
  }

 private:
  // Of the four values of K that a thread needs in each 16, one matrix brings it two and the next the others.
  // Half of the threads get theirs in the other order, which keeps a matrix's rows on different banks.
  __device__ __forceinline__ static bool is_swapped(int thread_in_row) { return thread_in_row >= 2; }

  __device__ __forceinline__ void load_pairs(const Pipeline<C>& stage) {
    const int lane = threadIdx.x % kWarp, matrix = lane / 8, reader = lane % 8 / 2;
    const int k = matrix / 2 * 16 + 4 * reader + 2 * (matrix % 2 ^ is_swapped(reader)) + lane % 2;
    const uint32_t address = cute::cast_smem_ptr_to_uint(stage.weights(0)) + k * kSliceBytes +
                             (threadIdx.x / kWarp ^ k % 8) * kVectorBytes;
#pragma unroll
    for (int step = 0; step < kMmasPerSlice; ++step) {
      uint32_t* pairs = pairs_[step];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(address + step * kMmaBytes * kSliceBytes)
                   : "memory");
    }
  }

  // The even bytes of two matrices are one feature's, and the odd ones the other's.
  __device__ __forceinline__ void part_features(int step) {
    const uint32_t even_bytes = is_swapped(threadIdx.x % 4) ? 0x2064 : 0x6420;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("prmt.b32 %0, %1, %2, %3;"
                   : "=r"(weights_[step][i])
                   : "r"(pairs_[step][i & 2]), "r"(pairs_[step][i | 1]), "r"(even_bytes + i % 2 * 0x1111));
    }
  }

  uint32_t pairs_[kMmasPerSlice][4];    // of the next stage, as loaded
  uint32_t weights_[kMmasPerSlice][4];  // of this one, as the wgmmas take them
  float partial_[kRunRegisters];
};

}  // namespace g8::sm90
