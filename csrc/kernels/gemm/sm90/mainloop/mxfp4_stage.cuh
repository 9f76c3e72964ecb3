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
  static_assert(C::kWeightSlices == 1);

 public:
  // Where they start in any stage.
  __device__ __forceinline__ static uint32_t offset(const Fragment& fragment) {
    const unsigned row = fragment.row % C::kFeatures;
    const unsigned swizzle = row * kRowBytes / kSliceBytes % (kRowBytes / kVectorBytes);
    return row * kRowBytes + swizzle * kVectorBytes + fragment.column;
  }

  __device__ __forceinline__ Mxfp4Codes(const Pipeline<C>& pipeline, uint32_t offset)
      : first_(cute::cast_smem_ptr_to_uint(pipeline.weights(0)) + offset) {}

  // The thread's eight codes of a block, as the wgmma wants them: four from each 16.
  __device__ __forceinline__ uint32_t codes(int block, int half, int part) const {
    uint32_t codes;
    asm volatile("ld.shared.u16 %0, [%1];"
                 : "=r"(codes)
                 : "r"((first_ ^ block * kVectorBytes) + half * 8 * kRowBytes + part * 8)
                 : "memory");
    return codes;
  }

  __device__ __forceinline__ void expand(int block, int half, const E2m1Table& table,
                                         uint32_t (&weights)[4]) const {
    weights[half] = table(codes(block, half, 0));
    weights[half + 2] = table(codes(block, half, 1));
  }

 private:
  uint32_t first_;
};

// A word for each of the thread's rows in each slice of a span. Four lanes have the same rows, and each holds
// one slice's words.
struct SpanWords {
  uint32_t own[2];

  __device__ static int own_slice(const Fragment& fragment) { return fragment.column / 2u; }

  // `slice` may count from the start of K.
  __device__ __forceinline__ uint32_t of(int slice, int half) const {
    return __shfl_sync(kAllLanes, own[half], slice, kScaleSpanSlices);
  }
};

template <class C>
__device__ __forceinline__ const uint32_t* row_scales(const Pipeline<C>& pipeline, const Fragment& fragment,
                                                      int half) {
  return pipeline.weight_scales(0) +
         (fragment.row % unsigned{C::kFeatures} + 8 * half) * Mxfp4Scales<C>::kRowWords;
}

// The e8m0 bytes of the span that starts at this stage.
template <class C>
__device__ __forceinline__ SpanWords load_span_scales(const Pipeline<C>& pipeline, const Fragment& fragment) {
  SpanWords scales;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t* words = row_scales(pipeline, fragment, half) + SpanWords::own_slice(fragment);
    scales.own[half] = __funnelshift_r(words[0], words[1], 8 * fragment.scale_skew);
  }
  return scales;
}

// The scales that a row's blocks can be expanded under together: a top one, and kMaxE2m1Shift below it. They
// lie around its first block's.
class ScaleWindow {
  static constexpr uint32_t kAboveFirst = 5;
  // Between these, no sum leaves float32's normal numbers, whether it has been scaled or not.
  static constexpr uint32_t kLeastTop = 48, kMostTop = 192;

 public:
  template <class C>
  __device__ __forceinline__ ScaleWindow(const Pipeline<C>& first_stage, const Fragment& fragment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t first =
          reinterpret_cast<const uint8_t*>(row_scales(first_stage, fragment, half))[fragment.scale_skew];
      tops_[half] = min(max(first + kAboveFirst, kLeastTop), kMostTop) * kByteOnes;
      asm volatile("" : "+r"(tops_[half]));  // or it is worked out again for each span
    }
  }

  __device__ float top_scale(int half) const { return __uint_as_float(tops_[half] >> 24 << 23); }

  // How far below the top each block's scale is.
  __device__ __forceinline__ SpanWords shifts(const SpanWords& scales) const {
    return {{tops_[0] - scales.own[0], tops_[1] - scales.own[1]}};
  }

  // Whether the first `blocks` of this lane's own shifts all lie inside.
  __device__ __forceinline__ static bool holds(const SpanWords& shifts, int blocks) {
    constexpr uint32_t kRoom = (15 - kMaxE2m1Shift) * kByteOnes;
    const uint32_t bits = shifts.own[0] | shifts.own[0] + kRoom | shifts.own[1] | shifts.own[1] + kRoom;
    return !(bits & __funnelshift_rc(0xf0f0f0f0, 0, max(32 - 8 * blocks, 0)));
  }

 private:
  uint32_t tops_[2];  // in each byte
};

}  // namespace g8::sm90
