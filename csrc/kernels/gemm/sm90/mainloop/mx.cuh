// The mainloops for e8m0 scales that change every 32 of K.
#pragma once

#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

inline constexpr int kMaxMxRun = 32;

// One FP8 wgmma covers exactly one MX block, so each result takes its own pair of scales. That keeps the
// float32 units too busy for more than a few tokens.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMxScaled> : public MainloopBase<C, kTokens, kMaxMxRun> {
  using Base = MainloopBase<C, kTokens, kMaxMxRun>;
  using Base::acc_, Base::kRunRegisters;
  static_assert(Base::kRun == kTokens);
  static constexpr int kBatchSlices = smaller(C::kWeightSlices, kMaxMxRun / kTokens);
  static constexpr int kBatch = kBatchSlices * kMmasPerSlice;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    this->for_each_stage(ceil_div(k, C::kStageK), [&](int) {
#pragma unroll
      for (int first_slice = 0; first_slice < C::kWeightSlices; first_slice += kBatchSlices) {
        run_wgmmas<kBatch * kRunRegisters>(partial_, [&] {
#pragma unroll
          for (int block = 0; block < kBatch; ++block) {
            this->template mma<kTokens>(partial_ + block * kRunRegisters, 0,
                                        first_slice + block / kMmasPerSlice, block % kMmasPerSlice, false);
          }
        });
#pragma unroll
        for (int slice = 0; slice < kBatchSlices; ++slice)
          add_slice(first_slice + slice, partial_ + slice * kMmasPerSlice * kRunRegisters);
        fence_operands<kRunRegisters>(acc_);
      }
      this->pipeline_.release();
    });
  }

 private:
  __device__ __forceinline__ void add_slice(int slice, const float* partial) {
    uint32_t tokens[kRunRegisters / 2];
    this->load_token_scales(0, slice, tokens);
    const uint32_t weights[] = {this->weight_scale(slice, 0), this->weight_scale(slice, 1)};
#pragma unroll
    for (int step = 0; step < kMmasPerSlice; ++step) {
#pragma unroll
      for (int i = 0; i < kRunRegisters; ++i) {
        const float scale = e8m0_to_float(byte_of(tokens[Base::token_of(i)], step)) *
                            e8m0_to_float(byte_of(weights[i / 2 % 2], step));
        acc_[i] = fmaf(partial[step * kRunRegisters + i], scale, acc_[i]);
      }
    }
  }

  float partial_[kBatch * kRunRegisters];
};

// Multiplies as bfloat16, in which an e4m3 value times a power of two is exact. Weights are expanded in
// registers, and expand_mx.cu has expanded the tokens.
template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMxExpanded> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::acc_, Base::fragment_, Base::pipeline_;
  static_assert(C::kWeightSlices == 1);
  // A small tile would wait for the conversion unit. A large one does not, and is faster with fewer
  // instructions.
  static constexpr bool kMovesBits = C::kWarpgroups == 1;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    if constexpr (C::kWarpgroups > 1) {
      this->for_each_stage(ceil_div(k, C::kStageK), [&](int stage) {
#pragma unroll
        for (int slice = 0; slice < C::kTokenSlices; ++slice) start_slice(stage, slice);
        cute::warpgroup_wait<0>();
        fence_operands<kTokens / 2>(acc_);
        pipeline_.release();
      });
    } else {
      run_overlapped(ceil_div(k, C::kStageK));
    }
  }

 private:
  // A tile of one warpgroup may have its SM to itself, so it expands each slice during the wgmmas of the one
  // before.
  __device__ __forceinline__ void run_overlapped(int stages) {
    static_assert(C::kTokenSlices == 2);
    Pipeline<C> previous = pipeline_;
    this->for_each_stage(stages, [&](int stage) {
      start_slice(stage, 0);
      cute::warpgroup_wait<1>();
      if (this->next_landed_) previous.release();
      start_slice(stage, 1);
      // A stage is held into the next only if that has landed, or a call that waits for memory would lose a
      // stage.
      previous.move_to(pipeline_.stage());
      Pipeline<C> next = pipeline_;
      next.advance();
      this->next_landed_ = uniform(stage + 1 < stages && __all_sync(kAllLanes, next.is_full()));
      cute::warpgroup_wait<1>();
      if (!this->next_landed_) {
        cute::warpgroup_wait<0>();
        previous.release();
      }
    });
    cute::warpgroup_wait<0>();
    fence_operands<kTokens / 2>(acc_);
  }

  __device__ __forceinline__ void start_slice(int stage, int slice) {
    uint32_t expanded[kMmasPerSlice][4];
    expand(stage, slice, expanded);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kMmasPerSlice; ++step) {
      wgmma_bf16<kTokens>(acc_, expanded[step],
                          this->stage_.at(C::kWeightBytes + slice * C::kTokenSliceBytes + step * kMmaBytes));
    }
    cute::warpgroup_commit_batch();
  }

  // Expands the weights that meet one slice of tokens: 16 adjacent ones of each of the thread's two rows.
  // That is not the wgmma's order along K, so expand_mx.cu has permuted the tokens to match.
  __device__ __forceinline__ void expand(int stage, int slice, uint32_t (&expanded)[kMmasPerSlice][4]) const {
    const int block_in_word = (stage * C::kTokenSlices + slice) % 2 * 2 + fragment_.column / 4;
    const int swizzle = C::kWeightSliceK == kSliceBytes ? fragment_.row % 8 : 0;
    const int vector = (slice * kExpandedK / kVectorBytes + fragment_.column / 2) ^ swizzle;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* row = pipeline_.weights(0) + (fragment_.row + 8 * half) * C::kWeightSliceK;
      const uint4 bytes = reinterpret_cast<const uint4*>(row)[vector];
      const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
      const unsigned byte = byte_of(this->weight_scale(0, half), block_in_word);
      const __nv_bfloat162 scale = e8m0_to_bf16x2(kMovesBits && has_e4m3_nan(words) ? kE8m0Nan : byte);
#pragma unroll
      for (int step = 0; step < kMmasPerSlice; ++step) {
        const uint32_t word = words[step];
        expanded[step][half] = kMovesBits ? scaled_finite_bf16x2<0>(word, scale) : scaled_bf16x2(word, scale);
        expanded[step][half + 2] =
            kMovesBits ? scaled_finite_bf16x2<1>(word, scale) : scaled_bf16x2(word >> 16, scale);
      }
    }
#pragma unroll
    for (auto& step : expanded) fence_operands<4>(step);
  }
};

}  // namespace g8::sm90
