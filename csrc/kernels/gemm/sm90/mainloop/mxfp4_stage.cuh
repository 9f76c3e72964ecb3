// Reading a stage's MXFP4 weights and their scales.
#pragma once

#include "kernels/common/e2m1.cuh"
#include "kernels/gemm/sm90/load/mxfp4_scales.cuh"
#include "kernels/gemm/sm90/mainloop/base.cuh"

namespace g8::sm90 {

// A thread's 4-bit codes in one stage. Its two weight rows are `half` 0 and 1.
template <class C>
class Mxfp4Codes {
  static constexpr int kRowBytes = C::kWeightRowBytes;

 public:
  __device__ __forceinline__ Mxfp4Codes(const Pipeline<C>& pipeline, const Fragment& fragment)
      : weights_(cute::cast_smem_ptr_to_uint(pipeline.weights(0))) {
    const unsigned row = fragment.row % C::kFeatures;
    const unsigned swizzle = row * kRowBytes / kSliceBytes % (kRowBytes / kVectorBytes);
    first_code_ = row * kRowBytes + swizzle * kVectorBytes + fragment.column;
  }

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

 private:
  uint32_t weights_;
  uint32_t first_code_;
};

// Those codes with their scales. Four lanes have the same rows, so each works on the scales of one row and
// slice, and they exchange the results.
template <class C>
class Mxfp4Stage : public Mxfp4Codes<C> {
  static constexpr int kSlices = C::kTokenSlices;
  static constexpr int kRowLanes = 4;
  static_assert(C::kWeightSlices == 1 && 2 * kSlices <= kRowLanes);

 public:
  // `blocks_left` counts from the stage's start to the end of K.
  __device__ __forceinline__ Mxfp4Stage(const Pipeline<C>& pipeline, const Fragment& fragment,
                                        int blocks_left)
      : Mxfp4Codes<C>(pipeline, fragment), place(pipeline) {
    const unsigned row = fragment.row % C::kFeatures, lane = fragment.column / 2u;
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

  const Pipeline<C> place;  // as it was at this stage

 private:
  template <class T>
  __device__ __forceinline__ static T from_lane(T value, int slice, int half) {
    return __shfl_sync(kAllLanes, value, 2 * slice + half, kRowLanes);
  }

  uint32_t bytes_, shifts_;
  float largest_;
};

}  // namespace g8::sm90
