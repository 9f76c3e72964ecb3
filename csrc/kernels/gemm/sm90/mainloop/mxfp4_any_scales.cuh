// Multiplying MXFP4 weights whose scales lie anywhere.
//
// A slice is 128 of K, so it has four blocks in each weight row. Each block is expanded under its scale's
// ratio to the largest of the four, and that largest scales the slice's sum as it is added in float32.
// A row in which a ratio is too small for e4m3 takes that slice block by block instead. Either way a slice
// adds one term to a row's sum, which depends on no other row.
#pragma once

#include "kernels/gemm/sm90/mainloop/mxfp4_stage.cuh"

namespace g8::sm90 {

// A slice of weights as the wgmmas take them.
struct ExpandedSlice {
  uint32_t weights[kMmasPerSlice][4];

  __device__ __forceinline__ void fence() {
#pragma unroll
    for (auto& block : weights) fence_operands<4>(block);
  }
};

// A span's scales, with the largest of each row and slice, and each block's distance below that.
class SliceScales {
 public:
  // `own_blocks` counts from this lane's slice to the end of K.
  __device__ __forceinline__ SliceScales(const SpanWords& bytes, int own_blocks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Blocks past the end of K hold zeros, and take the first block's scale, or the least.
      const uint32_t selectors = 0x3210 & (1 << 4 * min(own_blocks, kMmasPerSlice)) - 1;
      const uint32_t existing = own_blocks > 0 ? permute_bytes(bytes.own[half], 0, selectors) : 0;
      largest_.own[half] = largest_byte(existing);
      shifts_.own[half] = largest_.own[half] * kByteOnes - existing;
    }
  }

  // A quick test of this lane's own, which flags shifts from 8 on.
  __device__ bool may_shift_too_far() const { return (shifts_.own[0] | shifts_.own[1]) & 0xf8f8f8f8; }

  __device__ uint32_t shifts(int slice, int half) const { return shifts_.of(slice, half); }
  __device__ float scale(int slice, int half, uint32_t shift = 0) const {
    return e8m0_to_float(largest_.of(slice, half) - shift);
  }

 private:
  SpanWords largest_, shifts_;
};

// Up to 160 tokens go in one run, since a tile of no more has the registers for it.
template <class C, int kTokens>
using Mxfp4Base = MainloopBase<C, kTokens, C::kTokens <= 160 ? C::kTokens : 128>;

template <class C, int kTokens>
class Mxfp4AnyScales : public Mxfp4Base<C, kTokens> {
  using Base = Mxfp4Base<C, kTokens>;

 public:
  using Base::Base;

 protected:
  using Base::acc_, Base::fragment_, Base::pipeline_, Base::kRun, Base::kRunRegisters;
  using Codes = Mxfp4Codes<C>;
  static constexpr int kSlices = C::kTokenSlices;
  static_assert(kScaleSpanSlices % kSlices == 0);

  __device__ bool any_in_own_warpgroup(bool value) const {
    return any_in_warpgroup(value, C::kWarpgroups > 1 ? fragment_.warpgroup : 0);
  }

  __device__ bool exists(int slice) const { return slice * kMmasPerSlice < blocks_; }

  // The blocks from this lane's own slice of a span to the end of K.
  __device__ int own_blocks(int first_slice) const {
    return blocks_ - (first_slice + SpanWords::own_slice(fragment_)) * kMmasPerSlice;
  }

  // Multiplies from `slice`, which starts a span, to the end of K.
  __device__ __forceinline__ void run_with_any_scales(int slice) {
#pragma unroll 1
    do {
      pipeline_.wait_full();
      const SliceScales scales(load_span_scales(pipeline_, fragment_), own_blocks(slice));
      const bool needs_care = any_in_own_warpgroup(scales.may_shift_too_far());
#pragma unroll 1
      do {
        pipeline_.wait_full();
#pragma unroll 1
        for (int i = 0; i < kSlices; ++i, ++slice) {
          // Each row takes its term from one of the two ways, and zero from the other.
          bool is_spoilt[2] = {};
          if (__builtin_expect(needs_care, 0)) {
            is_spoilt[0] = is_inexact(scales, slice, 0), is_spoilt[1] = is_inexact(scales, slice, 1);
            if (any_in_own_warpgroup(is_spoilt[0] || is_spoilt[1]))
              multiply_by_blocks<0>(scales, slice, is_spoilt);
          }
          multiply_slice(scales, slice, is_spoilt);
        }
        pipeline_.release();
        pipeline_.advance();
      } while (unsigned(slice) % kScaleSpanSlices && exists(slice));
    } while (exists(slice));
  }

  __device__ Codes codes_at(const Pipeline<C>& pipeline) const {
    return {pipeline, Codes::offset(fragment_)};
  }

  int blocks_;  // of K
  float partial_[kSlices * kRunRegisters];

 private:
  __device__ static int first_block_in_stage(unsigned slice) { return slice % kSlices * kMmasPerSlice; }

  __device__ __forceinline__ void multiply_slice(const SliceScales& scales, unsigned slice,
                                                 const bool (&is_left_out)[2]) {
    ExpandedSlice expanded;
    float largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t shifts = scales.shifts(slice, half);
      largest[half] = scales.scale(slice, half);
#pragma unroll
      for (int block = 0; block < kMmasPerSlice; ++block) {
        uint32_t (&weights)[4] = expanded.weights[block];
        codes_at(pipeline_).expand(first_block_in_stage(slice) + block, half,
                                   E2m1Table(byte_of(shifts, block)), weights);
        if (is_left_out[half]) weights[half] = weights[half + 2] = 0;
      }
    }
    expanded.fence();
    const SmemDescriptor tokens(pipeline_.tokens(slice % kSlices));
    this->for_each_run([&](auto first, auto) {
      run_wgmmas<kRunRegisters>(partial_, [&] {
#pragma unroll
        for (int block = 0; block < kMmasPerSlice; ++block)
          wgmma_e4m3<kRun>(partial_, expanded.weights[block],
                           tokens.at(first * kSliceBytes + block * kMmaBytes), block > 0);
      });
      add_scaled<kRunRegisters>(acc_ + first / 2, partial_, largest);
    });
  }

  // A quantizer gives a block of zeros the least scale, which does no harm.
  __device__ __forceinline__ bool is_inexact(const SliceScales& scales, int slice, int half) const {
    const uint32_t shifts = scales.shifts(slice, half);
    const Codes stage = codes_at(pipeline_);
    uint32_t lost = 0;
#pragma unroll 1
    for (int block = 0; block < kMmasPerSlice; ++block) {
      const int in_stage = first_block_in_stage(slice) + block;
      if (byte_of(shifts, block) > kMaxE2m1Shift)
        lost |= stage.codes(in_stage, half, 0) | stage.codes(in_stage, half, 1);
    }
    return any_in_row(lost & 0x7777);
  }

  // A few tokens at a time, since their terms need registers of their own.
  template <int kFirst>
  __device__ __forceinline__ void multiply_by_blocks(const SliceScales& all_scales, unsigned slice,
                                                     const bool (&is_wanted)[2]) {
    constexpr int kCount = smaller(kTokens - kFirst, C::kIsLarge ? 48 : 32);
    float terms[kCount / 2] = {};
#pragma unroll 1
    for (int block = 0; block < kMmasPerSlice; ++block) {
      uint32_t weights[4];
      float scales[2], sums[kCount / 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        codes_at(pipeline_).expand(first_block_in_stage(slice) + block, half, E2m1Table(0), weights);
        const float scale = all_scales.scale(slice, half, byte_of(all_scales.shifts(slice, half), block));
        scales[half] = is_wanted[half] ? scale : 0;
      }
      fence_operands<4>(weights);
      const SmemDescriptor tokens(pipeline_.tokens(slice % kSlices) + block * kMmaBytes);
      run_wgmmas<kCount / 2>(
          sums, [&] { wgmma_e4m3<kCount>(sums, weights, tokens.at(kFirst * kSliceBytes), false); });
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) terms[i] = fmaf(sums[i], scales[i / 2 % 2], terms[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) acc_[kFirst / 2 + i] += terms[i];
    fence_operands<kCount / 2>(acc_ + kFirst / 2);
    if constexpr (kFirst + kCount < kTokens)
      multiply_by_blocks<kFirst + kCount>(all_scales, slice, is_wanted);
  }
};

}  // namespace g8::sm90
