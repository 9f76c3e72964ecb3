// The mainloop for MXFP4 weights, which it expands to e4m3 in registers.
//
// A slice is 128 of K, so it has four blocks in each weight row. Each block is expanded under its scale's
// ratio to the largest of the four, and that largest scales the slice's sum as it is added in float32.
// A row in which a ratio is too small for e4m3 takes that slice block by block instead. Either way a slice
// adds one term to a row's sum, which depends on no other row.
#pragma once

#include "kernels/common/e2m1.cuh"
#include "kernels/gemm/sm90/load/mxfp4_scales.cuh"
#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

// A thread's view of one stage in shared memory. Its two weight rows are `half` 0 and 1. Four lanes have the
// same rows, so each works on the scales of one row and slice, and they exchange the results.
template <class C>
class Mxfp4Stage {
  static constexpr int kSlices = C::kTokenSlices;
  static constexpr int kRowBytes = C::kWeightRowBytes;
  static constexpr int kRowLanes = 4;
  static_assert(C::kWeightSlices == 1 && 2 * kSlices <= kRowLanes);

 public:
  // `blocks_left` counts from the stage's start to the end of K.
  __device__ __forceinline__ Mxfp4Stage(const Pipeline<C>& pipeline, const Fragment& fragment,
                                        int blocks_left)
      : place(pipeline), weights_(cute::cast_smem_ptr_to_uint(pipeline.weights(0))) {
    const unsigned row = fragment.row % C::kFeatures, lane = fragment.column / 2u;
    const unsigned swizzle = row * kRowBytes / kSliceBytes % (kRowBytes / kVectorBytes);
    first_code_ = row * kRowBytes + swizzle * kVectorBytes + fragment.column;

    const int half = lane % 2, slice = lane / 2 % kSlices;
    const uint32_t* words = pipeline.weight_scales(0) + (row + 8 * half) * Mxfp4Scales<C>::kRowWords + slice;
    bytes_ = __funnelshift_r(words[0], words[1], 8 * fragment.scale_skew);
    if (blocks_left < kSlices * kMmasPerSlice) {
      // Blocks past the end of K hold zeros, and take the first block's scale, or the least.
      const int blocks = min(blocks_left - slice * kMmasPerSlice, kMmasPerSlice);
      bytes_ = blocks > 0 ? permute_bytes(bytes_, 0, 0x3210 & (1 << 4 * blocks) - 1) : 0;
    }
    const uint32_t largest = largest_byte(bytes_);
    shifts_ = largest * kByteOnes - bytes_;
    largest_ = e8m0_to_float(largest);
  }

  // A quick test of this lane's scales, which flags shifts from 8 on.
  __device__ bool may_shift_too_far() const { return shifts_ & 0xf8f8f8f8; }

  // The e8m0 bytes of a row's four blocks, the largest of them, and each one's distance below that.
  __device__ uint32_t scale_bytes(int slice, int half) const { return from_lane(bytes_, slice, half); }
  __device__ float largest_scale(int slice, int half) const { return from_lane(largest_, slice, half); }
  __device__ uint32_t shifts(int slice, int half) const { return from_lane(shifts_, slice, half); }

  // The thread's eight codes of a block, as the wgmma wants them: four from each 16.
  __device__ __forceinline__ uint32_t codes(int block, int half, int part) const {
    uint32_t codes;
    asm volatile("ld.shared.u16 %0, [%1];"
                 : "=r"(codes)
                 : "r"(weights_ + (first_code_ ^ block * kVectorBytes) + half * 8 * kRowBytes + part * 8)
                 : "memory");
    return codes;
  }

  __device__ __forceinline__ void expand(int block, int half, const E2m1Table& table,
                                         uint32_t (&weights)[4]) const {
    weights[half] = table(codes(block, half, 0));
    weights[half + 2] = table(codes(block, half, 1));
  }

  const Pipeline<C> place;  // as it was at this stage

 private:
  template <class T>
  __device__ __forceinline__ static T from_lane(T value, int slice, int half) {
    return __shfl_sync(kAllLanes, value, 2 * slice + half, kRowLanes);
  }

  uint32_t weights_;
  uint32_t first_code_;
  uint32_t bytes_, shifts_;
  float largest_;
};

// A slice of weights as the wgmmas take them, with the scale of each row's sum.
struct ExpandedSlice {
  uint32_t weights[kMmasPerSlice][4];
  float scales[2];

  __device__ __forceinline__ void fence() {
#pragma unroll
    for (auto& block : weights) fence_operands<4>(block);
  }
};

template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMxfp4> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::acc_, Base::fragment_, Base::pipeline_, Base::kRun, Base::kRunRegisters;
  using Slice = ExpandedSlice;
  static constexpr int kSlices = C::kTokenSlices;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    // The compiler would load a constant that it can see through again for each use.
    const uint32_t ones = permute_bytes(kByteOnes, kByteOnes, fragment_.column);
    int blocks_left = uniform(k / kMxBlock);
#pragma unroll 1
    do {
      pipeline_.wait_full();
      const Mxfp4Stage<C> stage(pipeline_, fragment_, blocks_left);
      // After the branch below, these would run once the wgmmas had ended, with nothing to hide them.
      pipeline_.advance_now();
      blocks_left -= kSlices * kMmasPerSlice;
      asm volatile("" : "+r"(blocks_left));
      Slice slices[kSlices];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) slices[slice] = expand(stage, slice, ones);
      if (__builtin_expect(any_in_warpgroup(stage.may_shift_too_far(), warpgroup()), 0) &&
          has_spoilt_rows(stage)) {
        multiply_carefully(stage);
      } else {
        multiply<kSlices>(stage, slices, 0, [&] { stage.place.release(); });
      }
    } while (blocks_left > 0);
  }

 private:
  __device__ int warpgroup() const { return C::kWarpgroups > 1 ? fragment_.warpgroup : 0; }

  __device__ __forceinline__ static Slice expand(const Mxfp4Stage<C>& stage, int slice, uint32_t ones) {
    Slice expanded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t shifts = stage.shifts(slice, half);
      expanded.scales[half] = stage.largest_scale(slice, half);
#pragma unroll
      for (int block = 0; block < kMmasPerSlice; ++block) {
        stage.expand(slice * kMmasPerSlice + block, half, E2m1Table(byte_of(shifts, block), ones),
                     expanded.weights[block]);
      }
    }
    return expanded;
  }

  // Adds the products of kParts slices, from the stage's `first_slice`. Each is summed apart. `after` is
  // called when the last wgmma is done.
  template <int kParts, class After>
  __device__ __forceinline__ void multiply(const Mxfp4Stage<C>& stage, Slice* parts, int first_slice,
                                           After after) {
    const SmemDescriptor tokens(stage.place.tokens(first_slice));
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part].fence();
    this->for_each_run([&](auto first, auto is_last) {
      run_wgmmas<kParts * kRunRegisters>(partial_, [&] {
#pragma unroll
        for (int i = 0; i < kParts * kMmasPerSlice; ++i) {
          const int part = i % kParts, block = i / kParts;
          wgmma_e4m3<kRun>(partial_ + part * kRunRegisters, parts[part].weights[block],
                           tokens.at(part * C::kTokenSliceBytes + first * kSliceBytes + block * kMmaBytes),
                           block > 0);
        }
      });
      if constexpr (is_last) after();
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        add_scaled<kRunRegisters>(acc_ + first / 2, partial_ + part * kRunRegisters, parts[part].scales);
    });
  }

  __device__ __forceinline__ bool has_spoilt_rows(const Mxfp4Stage<C>& stage) const {
    bool has_any = false;
#pragma unroll 1
    for (int i = 0; i < 2 * kSlices; ++i) has_any |= is_inexact(stage, i / 2, i % 2);
    return any_in_warpgroup(has_any, warpgroup());
  }

  // Each row takes its term of a slice from one of the two ways, and zero from the other.
  __device__ __forceinline__ void multiply_carefully(const Mxfp4Stage<C>& stage) {
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) {
      const bool is_spoilt[] = {is_inexact(stage, slice, 0), is_inexact(stage, slice, 1)};
      multiply_by_blocks<0>(stage, slice, is_spoilt);
      Slice expanded = expand(stage, slice, kByteOnes);
#pragma unroll
      for (int i = 0; i < 4 * kMmasPerSlice; ++i) {
        if (is_spoilt[i % 2]) expanded.weights[i / 4][i % 4] = 0;
      }
      multiply<1>(stage, &expanded, slice, [] {});
    }
    stage.place.release();
  }

  // A quantizer gives a block of zeros the least scale, which does no harm.
  __device__ __forceinline__ bool is_inexact(const Mxfp4Stage<C>& stage, int slice, int half) const {
    const uint32_t shifts = stage.shifts(slice, half);
    uint32_t lost = 0;
#pragma unroll 1
    for (int block = 0; block < kMmasPerSlice; ++block) {
      const int in_stage = slice * kMmasPerSlice + block;
      if (byte_of(shifts, block) > kMaxE2m1Shift)
        lost |= stage.codes(in_stage, half, 0) | stage.codes(in_stage, half, 1);
    }
    return any_in_row(lost & 0x7777);
  }

  // A few tokens at a time, since their terms need registers of their own.
  template <int kFirst>
  __device__ __forceinline__ void multiply_by_blocks(const Mxfp4Stage<C>& stage, int slice,
                                                     const bool (&is_wanted)[2]) {
    constexpr int kCount = smaller(kTokens - kFirst, C::kWarpgroups > 1 ? 48 : 32);
    float terms[kCount / 2] = {};
#pragma unroll 1
    for (int block = 0; block < kMmasPerSlice; ++block) {
      uint32_t weights[4];
      float scales[2], sums[kCount / 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        stage.expand(slice * kMmasPerSlice + block, half, E2m1Table(0), weights);
        const float scale = e8m0_to_float(byte_of(stage.scale_bytes(slice, half), block));
        scales[half] = is_wanted[half] ? scale : 0;
      }
      fence_operands<4>(weights);
      const SmemDescriptor tokens(stage.place.tokens(slice) + block * kMmaBytes);
      run_wgmmas<kCount / 2>(
          sums, [&] { wgmma_e4m3<kCount>(sums, weights, tokens.at(kFirst * kSliceBytes), false); });
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) terms[i] = fmaf(sums[i], scales[i / 2 % 2], terms[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) acc_[kFirst / 2 + i] += terms[i];
    fence_operands<kCount / 2>(acc_ + kFirst / 2);
    if constexpr (kFirst + kCount < kTokens) multiply_by_blocks<kFirst + kCount>(stage, slice, is_wanted);
  }

  float partial_[kSlices * kRunRegisters];
};

}  // namespace g8::sm90
