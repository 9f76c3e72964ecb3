// The scaling policies: how one pipeline stage is multiplied into a tile's float32 sums.
//
// No policy keeps an MMA in flight while it scales: the SM's other warpgroup fills the tensor cores then.
#pragma once

#include "kernels/numeric.cuh"
#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace g8::sm90 {

template <class T, int kWidth>
class Mainloop {
 public:
  __device__ Mainloop(Pipeline<T>& pipeline, const Fragment& fragment, float* sums)
      : pipeline_(pipeline), fragment_(fragment), sums_(sums) {}

  __device__ __forceinline__ void run(int depth) {
    // Only row-scaled groups may be padded to less than a stage, so that a neighbour's columns fill the rest.
    constexpr bool kHasStub = T::kSumsGroups && T::kRowScaled;
    const int steps = ceil_div(depth, kMmaBytes);
    const int stages = uniform(kHasStub ? steps / kMmasPerSlice : ceil_div(depth, T::kDepth));
    if constexpr (T::kScaling != Scaling::kRowFast) clear<0, kWidth>();
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      stage_ = Operand(pipeline_.weights(0));
      if (!next_landed_) pipeline_.wait_full();
      if constexpr (T::kScaling == Scaling::kRowFast) {
        accumulate_in_tensor_cores(stage);
      } else if constexpr (T::kExpanded) {
        accumulate_as_bf16(stage);
      } else {
        promote<0>();
        if constexpr (kRun < kWidth) promote<kRun>();
      }
      pipeline_.advance();
    }
    if constexpr (kHasStub) {
      if (steps % kMmasPerSlice) promote_stub(steps % kMmasPerSlice);
    }
    // Defining the unused sums only now leaves their registers free during the loop.
    clear<kWidth, T::kTokens>();
  }

 private:
  // The widest partial sums that fit in registers beside the tile's own.
  static constexpr int kMaxPartialWidth = T::kScaling == Scaling::kMx ? 32 : 128;
  // A wider tile goes in two equal runs, which lets the compiler give both the same registers.
  static constexpr int kRun = kWidth <= kMaxPartialWidth ? kWidth : kWidth / 2;
  static constexpr int kSize = kRun / 2;
  static constexpr int kTokenOffset = T::kSlices * T::kWeightSliceBytes;

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = kFirst / 2; i < kEnd / 2; ++i) sums_[i] = 0.0f;
    pin<(kEnd - kFirst) / 2>(sums_ + kFirst / 2);
  }

  // Starts MMA `step` of a slice, on kCount tokens from kFirst.
  template <int kFirst, int kCount>
  __device__ __forceinline__ void mma(float* results, int slice, int step, bool accumulate) const {
    const int weights = slice * T::kWeightSliceBytes + fragment_.warpgroup * kMmaRows * kSliceBytes;
    const int tokens = kTokenOffset + slice * T::kTokenSliceBytes + kFirst * kSliceBytes;
    mma_e4m3<kCount>(results, stage_.at(weights + step * kMmaBytes), stage_.at(tokens + step * kMmaBytes),
                     accumulate);
  }

  // The scale words of the thread's tokens from kFirst. Result element i takes words[token_of(i)].
  template <int kFirst>
  __device__ __forceinline__ void load_token_scales(int slice, uint32_t (&words)[kSize / 2]) const {
    const uint32_t address =
        cute::cast_smem_ptr_to_uint(pipeline_.token_scales(slice) + fragment_.column * 2);
#pragma unroll
    for (int token = kFirst / 16 * 16; token < kFirst + kRun; token += 16) {
      uint32_t quad[4];  // written as plain loads, the compiler splits the vector
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(quad[0]), "=r"(quad[1]), "=r"(quad[2]), "=r"(quad[3])
                   : "r"(address + token * 4)
                   : "memory");
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = (token - kFirst) / 4 + i;
        if (index >= 0 && index < kSize / 2) words[index] = quad[i];
      }
    }
  }

  __device__ static constexpr int token_of(int element) { return element / 4 * 2 + element % 2; }

  __device__ __forceinline__ uint32_t feature_scale(int slice, int half) const {
    return pipeline_.feature_scales(slice)[fragment_.row % T::kFeatures + 8 * half];
  }

  __device__ __forceinline__ void accumulate_in_tensor_cores(int stage) {
    run_mmas<kWidth / 2>(sums_, [&] {
#pragma unroll
      for (int i = 0; i < T::kSlices * kMmasPerSlice; ++i) {
        mma<0, kWidth>(sums_, i / kMmasPerSlice, i % kMmasPerSlice, i > 0 || stage > 0);
      }
    });
    pipeline_.release();
  }

  template <int kFirst>
  __device__ __forceinline__ void promote() {
    if constexpr (T::kScaling == Scaling::kMx) {
      promote_each_mma<kFirst>();
    } else if constexpr (T::kScaling == Scaling::kBlock128 && T::kSumsGroups) {
      promote_with_two_scales<kFirst>();
    } else {
      promote_each_slice<kFirst>();
    }
  }

  // The FP8 accumulator truncates, so each 128 of K is summed apart and then added in float32.
  template <int kFirst>
  __device__ __forceinline__ void promote_each_slice() {
    const auto issue = [&] {
#pragma unroll
      for (int i = 0; i < T::kSlices * kMmasPerSlice; ++i) {
        const int slice = i % T::kSlices, step = i / T::kSlices;
        mma<kFirst, kRun>(partial_ + slice * kSize, slice, step, step > 0);
      }
    };
    float scales[T::kSlices][kSize / 2];
    run_mmas<T::kSlices * kSize>(partial_, issue, [&] {
      // A wide tile has little time between runs, so it asks the barrier while it would be waiting anyway.
      if constexpr (kFirst > 0) {
        Pipeline<T> next = pipeline_;
        next.advance();
        next_landed_ = next.is_full();
      }
      if constexpr (!T::kRowScaled) {
#pragma unroll
        for (int slice = 0; slice < T::kSlices; ++slice) {
          const float weight_scale = __uint_as_float(*pipeline_.feature_scales(slice));
          uint32_t words[kSize / 2];
          load_token_scales<kFirst>(slice, words);
#pragma unroll
          for (int i = 0; i < kSize / 2; ++i) scales[slice][i] = __uint_as_float(words[i]) * weight_scale;
          pin<kSize / 2>(scales[slice]);
        }
      }
    });
    if constexpr (kFirst + kRun == kWidth) pipeline_.release();
    float* sums = sums_ + kFirst / 2;
#pragma unroll
    for (int slice = 0; slice < T::kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float partial = partial_[slice * kSize + i];
        sums[i] = T::kRowScaled ? sums[i] + partial : fmaf(partial, scales[slice][token_of(i)], sums[i]);
      }
    }
    pin<kSize>(sums);
  }

  // A weight gradient multiplies two activations, so each row of both has its own scale. There are no
  // registers left to fetch the tokens' during the MMAs.
  template <int kFirst>
  __device__ __forceinline__ void promote_with_two_scales() {
    const auto issue = [&] {
#pragma unroll
      for (int step = 0; step < kMmasPerSlice; ++step) mma<kFirst, kRun>(partial_, 0, step, step > 0);
    };
    const float rows[] = {__uint_as_float(feature_scale(0, 0)), __uint_as_float(feature_scale(0, 1))};
    run_mmas<kSize>(partial_, issue);
    uint32_t tokens[kSize / 2];
    load_token_scales<kFirst>(0, tokens);
    float* sums = sums_ + kFirst / 2;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      sums[i] = fmaf(partial_[i] * rows[i / 2 % 2], __uint_as_float(tokens[token_of(i)]), sums[i]);
    }
    pin<kSize>(sums);
    if constexpr (kFirst + kRun == kWidth) pipeline_.release();
  }

  template <int kFirst>
  __device__ __forceinline__ void promote_steps(int steps) {
    run_mmas<kSize>(partial_, [&] { mma<kFirst, kRun>(partial_, 0, 0, false); });
#pragma unroll 1
    for (int step = 1; step < steps; ++step)
      run_mmas<kSize>(partial_, [&] { mma<kFirst, kRun>(partial_, 0, step, true); });
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums_[kFirst / 2 + i] += partial_[i];
    pin<kSize>(sums_ + kFirst / 2);
  }

  // A group's last stage, of which only the first `steps` MMAs are its own.
  __device__ __forceinline__ void promote_stub(int steps) {
    stage_ = Operand(pipeline_.weights(0));
    pipeline_.wait_full();
    promote_steps<0>(steps);
    if constexpr (kRun < kWidth) promote_steps<kRun>(steps);
    pipeline_.release();
    pipeline_.advance();
  }

  // One FP8 MMA covers exactly one MX block, so each result takes its own pair of scales.
  template <int kFirst>
  __device__ __forceinline__ void promote_each_mma() {
    constexpr int kBatchSlices = smaller(T::kSlices, kMaxPartialWidth / kRun);
    constexpr int kBatch = kBatchSlices * kMmasPerSlice;
#pragma unroll
    for (int first_slice = 0; first_slice < T::kSlices; first_slice += kBatchSlices) {
      run_mmas<kBatch * kSize>(partial_, [&] {
#pragma unroll
        for (int block = 0; block < kBatch; ++block) {
          mma<kFirst, kRun>(partial_ + block * kSize, first_slice + block / kMmasPerSlice,
                            block % kMmasPerSlice, false);
        }
      });
#pragma unroll
      for (int slice = 0; slice < kBatchSlices; ++slice) {
        uint32_t token_words[kSize / 2];
        load_token_scales<kFirst>(first_slice + slice, token_words);
        const uint32_t feature_words[] = {feature_scale(first_slice + slice, 0),
                                          feature_scale(first_slice + slice, 1)};
#pragma unroll
        for (int step = 0; step < kMmasPerSlice; ++step) {
          const float* partial = partial_ + (slice * kMmasPerSlice + step) * kSize;
#pragma unroll
          for (int i = 0; i < kSize; ++i) {
            const float scale = e8m0_to_float(byte_of(token_words[token_of(i)], step)) *
                                e8m0_to_float(byte_of(feature_words[i / 2 % 2], step));
            sums_[kFirst / 2 + i] = fmaf(partial[i], scale, sums_[kFirst / 2 + i]);
          }
        }
      }
      pin<kSize>(sums_ + kFirst / 2);
    }
    if constexpr (kFirst + kRun == kWidth) pipeline_.release();
  }

  // Each thread expands 16 adjacent weights of its two rows. That is not the MMA's order along K;
  // expand_mx has permuted the tokens to match.
  __device__ __forceinline__ void accumulate_as_bf16(int stage) {
    uint32_t expanded[kMmasPerSlice][4];
    const int block_in_word = stage % 2 * 2 + fragment_.column / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* row = pipeline_.weights(0) + (fragment_.row + 8 * half) * kExpandedDepth;
      const uint4 bytes = reinterpret_cast<const uint4*>(row)[fragment_.column / 2];
      const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
      const __nv_bfloat162 scale = e8m0_to_bf16x2(byte_of(feature_scale(0, half), block_in_word));
#pragma unroll
      for (int step = 0; step < kMmasPerSlice; ++step) {
        expanded[step][half] = scaled_bf16x2(words[step], scale);
        expanded[step][half + 2] = scaled_bf16x2(words[step] >> 16, scale);
      }
    }
#pragma unroll
    for (auto& step : expanded) pin<4>(step);
    run_mmas<kWidth / 2>(sums_, [&] {
#pragma unroll
      for (int step = 0; step < kMmasPerSlice; ++step) {
        mma_bf16<kWidth>(sums_, expanded[step], stage_.at(kTokenOffset + step * kMmaBytes));
      }
    });
    pipeline_.release();
  }

  Pipeline<T>& pipeline_;
  const Fragment& fragment_;
  float* sums_;
  Operand stage_;
  bool next_landed_ = false;
  float partial_[kMaxPartialWidth * (T::kScaling == Scaling::kMx ? kMmasPerSlice : T::kSlices) / 2];
};

// Runs the narrowest mainloop that covers `rows` tokens.
template <class T, int kLow = T::kTokenStep, int kHigh = T::kTokens>
__device__ __forceinline__ void multiply_tile(Pipeline<T>& pipeline, const Fragment& fragment, float* sums,
                                              int rows, int depth) {
  if constexpr (kLow == kHigh) {
    Mainloop<T, kLow>(pipeline, fragment, sums).run(depth);
  } else {
    constexpr int kMiddle = (kLow + kHigh) / 2 / T::kTokenStep * T::kTokenStep;
    if (rows <= kMiddle) {
      multiply_tile<T, kLow, kMiddle>(pipeline, fragment, sums, rows, depth);
    } else {
      multiply_tile<T, kMiddle + T::kTokenStep, kHigh>(pipeline, fragment, sums, rows, depth);
    }
  }
}

}  // namespace g8::sm90
