// What the mainloops share. A mainloop multiplies a tile's stages into its float32 accumulators.
//
// As a rule, none keeps a wgmma in flight while it scales: the SM's other warpgroup fills the tensor cores
// then.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace g8::sm90 {

// Specialized for each MainloopId, on a tile of kTokens tokens. Each has MainloopBase's constructor, and
// run(k).
template <class C, int kTokens, MainloopId = C::kMainloop>
class Mainloop;

// Adds a run's sums, each pair of which takes the next of `scales`. Going scale by scale spares the register
// file many of its reads.
template <int kCount, int kScales>
__device__ __forceinline__ void add_scaled(float* acc, const float* sums, const float (&scales)[kScales]) {
#pragma unroll
  for (int scale = 0; scale < kScales; ++scale) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % kScales == scale) acc[i] = fmaf(sums[i], scales[scale], acc[i]);
    }
  }
  fence_operands<kCount>(acc);
}

// kMaxRun is the most tokens whose partial sums fit in registers beside the accumulators.
template <class C, int kTokens, int kMaxRun = 128>
class MainloopBase {
 public:
  __device__ MainloopBase(Pipeline<C>& pipeline, Fragment& fragment, float* acc)
      : pipeline_(pipeline), fragment_(fragment), acc_(acc) {}

 protected:
  // More tokens go in two equal runs, which lets the compiler give both the same registers. A wide tile has a
  // run for each 64 of a warpgroup's weight rows instead, and counts the second one's tokens from C::kTokens.
  static constexpr int kRun = kTokens <= kMaxRun ? kTokens : kTokens / 2;
  static constexpr int kSecondRun = C::kIsWide ? C::kTokens : kRun < kTokens ? kRun : 0;
  static constexpr int kRunRegisters = kRun / 2;

  // Calls multiply(stage) as each stage lands. That must release it.
  template <class Multiply>
  __device__ __forceinline__ void for_each_stage(int count, Multiply multiply) {
    const int stages = uniform(count);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      stage_ = SmemDescriptor(pipeline_.weights(0));
      if (!next_landed_) pipeline_.wait_full();
      multiply(stage);
      pipeline_.advance();
    }
  }

  // The same for a mainloop that has little time from one stage's last wgmma to the next stage's first. It
  // calls multiply(stage, look_ahead), which must call look_ahead() while its last wgmmas run. That finds the
  // next stage, and calls on_landing() if it has landed. One branch is then all that lies between the two.
  template <class OnLanding, class Multiply>
  __device__ __forceinline__ void for_each_stage_ahead(int count, OnLanding on_landing, Multiply multiply) {
    SmemDescriptor next(pipeline_.weights(0));
#pragma unroll 1
    for (int left = uniform(count); left > 0;) {
      pipeline_.wait_full();
      on_landing();
      bool has_landed;
#pragma unroll 1
      do {
        stage_ = next;
        multiply(Pipeline<C>(pipeline_), [&] {
          pipeline_.advance();
          next = SmemDescriptor(pipeline_.weights(0));
          has_landed = pipeline_.is_full() & (--left > 0);
          if (has_landed) on_landing();
        });
      } while (has_landed);
    }
  }

  // Calls visit(first token, is last) for each run, with both as compile-time constants.
  template <class Visit>
  __device__ __forceinline__ static void for_each_run(Visit visit) {
    visit(std::integral_constant<int, 0>{}, std::bool_constant<kSecondRun == 0>{});
    if constexpr (kSecondRun > 0) visit(std::integral_constant<int, kSecondRun>{}, std::true_type{});
  }

  __device__ __forceinline__ void clear() {
    for_each_run([&](auto first, auto) { clear_registers<kRunRegisters>(acc_ + first / 2); });
  }

  // Starts wgmma `step` of a slice, on kCount tokens from `first`.
  template <int kCount>
  __device__ __forceinline__ void mma(float* results, int first, int slice, int step, bool accumulate) const {
    const int row = (fragment_.warpgroup * (C::kIsWide ? 2 : 1) + first / C::kTokens) * kMmaRows;
    const int weights = slice * C::kWeightSliceBytes + row * kSliceBytes;
    const int tokens = C::kWeightBytes + slice * C::kTokenSliceBytes + first % C::kTokens * kSliceBytes;
    wgmma_e4m3<kCount>(results, stage_.at(weights + step * kMmaBytes), stage_.at(tokens + step * kMmaBytes),
                       accumulate);
  }

  // Starts a run's wgmmas for the whole stage, with each slice summed apart.
  __device__ __forceinline__ void mma_slices(float* partial, int first) const {
#pragma unroll
    for (int i = 0; i < C::kWeightSlices * kMmasPerSlice; ++i) {
      const int slice = i % C::kWeightSlices, step = i / C::kWeightSlices;
      mma<kRun>(partial + slice * kRunRegisters, first, slice, step, step > 0);
    }
  }

  // The scale words of the thread's tokens in the run from `first`. Result i takes words[token_of(i)].
  __device__ __forceinline__ void load_token_scales(int first, int slice, uint32_t (&words)[kRun / 4]) const {
    const uint32_t address =
        cute::cast_smem_ptr_to_uint(pipeline_.token_scales(slice) + fragment_.column * 2);
#pragma unroll
    for (int token = first / 16 * 16; token < first + kRun; token += 16) {
      uint32_t quad[4];  // written as plain loads, the compiler splits the vector
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(quad[0]), "=r"(quad[1]), "=r"(quad[2]), "=r"(quad[3])
                   : "r"(address + token * 4)
                   : "memory");
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = (token - first) / 4 + i;
        if (index >= 0 && index < kRun / 4) words[index] = quad[i];
      }
    }
  }

  __device__ static constexpr int token_of(int result) { return result / 4 * 2 + result % 2; }

  // The scale word of the thread's upper (0) or lower (1) weight row.
  __device__ __forceinline__ uint32_t weight_scale(int slice, int half) const {
    return pipeline_.weight_scales(slice)[fragment_.row % C::kFeatures + 8 * half];
  }

  Pipeline<C>& pipeline_;
  Fragment& fragment_;
  float* acc_;
  SmemDescriptor stage_;
  bool next_landed_ = false;
};

}  // namespace g8::sm90
