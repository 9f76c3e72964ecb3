// Finding maxima across threads, and turning them into scales.
#pragma once

#include <limits>

#include "kernels/common/expanded.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/quantize/vectors.cuh"

namespace g8::quantize {

inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr float kQuietNan = std::numeric_limits<float>::quiet_NaN();

// The largest value among each `lanes` (a power of two) neighbouring lanes.
__device__ __forceinline__ uint32_t max_over_lanes(uint32_t value, int lanes) {
  if (lanes >= kWarp) return __reduce_max_sync(kAllLanes, value);
#pragma unroll
  for (int distance = 1; distance < kWarp / 2 + 1; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The block must be whole warps along x, and must sync before it calls this again.
__device__ __forceinline__ uint32_t max_over_block(uint32_t value) {
  __shared__ uint32_t warp_maxima[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = max_over_lanes(value, kWarp);
  if (lane == 0) warp_maxima[threadIdx.x / kWarp] = value;
  __syncthreads();
  return max_over_lanes(lane < blockDim.x / kWarp ? warp_maxima[lane] : 0, kWarp);
}

__device__ __forceinline__ float float_scale(uint32_t amax_bits, float limit = INFINITY) {
  if (amax_bits >= kInfinityBits) return kQuietNan;
  return fmaxf(__fdiv_rn(fminf(__uint_as_float(amax_bits), limit), 448.0f), 0x1p-126f);
}

__device__ __forceinline__ float float_scale(uint32_t amax_bits, const QuantizeArgs& args) {
  return float_scale(amax_bits,
                     fminf(args.amax_limit, args.amax_limit_tensor ? *args.amax_limit_tensor : INFINITY));
}

// float_scale() and its reciprocal, for a maximum that bfloat16 holds. One Newton step each gives the same
// bits as dividing, in fewer registers.
struct Bfloat16Scale {
  float value, reciprocal;

  __device__ __forceinline__ explicit Bfloat16Scale(uint32_t amax_bits) {
    const float amax = __uint_as_float(amax_bits), near = amax * (1 / 448.0f);
    value = max_or_nan(fmaf(fmaf(near, -448.0f, amax), 1 / 448.0f, near), 0x1p-126f);
    const float guess = reciprocal_approx(value);
    reciprocal = fmaf(guess, fmaf(-value, guess, 1.0f), guess);
  }
};

__device__ __forceinline__ int mx_scale_byte(uint32_t amax_bits, bool floor) {
  if (amax_bits >= kInfinityBits) return kE8m0Nan;
  // 448 is 1.75 * 2^8, so rceil carries into the exponent from mantissas above 1.75.
  return max(0, static_cast<int>((amax_bits + (floor ? 0 : 0x1fffff)) >> 23) - 8);
}

__device__ __forceinline__ float mx_reciprocal(int scale_byte) {
  return scale_byte == kE8m0Nan ? kQuietNan : __uint_as_float((254 - scale_byte) << 23);
}

// 2 to a power of at most 0. Float16 is exact for every product with it that e4m3 can tell from zero.
__device__ __forceinline__ float shift_factor(int exponent) {
  return __uint_as_float((127 + max(exponent, -24)) << 23);
}

__device__ __forceinline__ uint32_t shift_word(uint32_t data, __half2 factor) {
  const auto pair = [&](uint32_t bits) -> uint32_t {
    const __half2 values = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(bits), __NV_E4M3);
    return __nv_cvt_halfraw2_to_fp8x2(__hmul2(values, factor), __NV_SATFINITE, __NV_E4M3);
  };
  return pair(data) | pair(data >> 16) << 16;
}

// Moves FP8 data from its block's scale to its row's larger one.
__device__ __forceinline__ uint32_t fold_word(uint32_t data, int block_byte, int row_byte) {
  const float factor = shift_factor(block_byte - row_byte);
  return shift_word(data, __float2half2_rn(row_byte == kE8m0Nan ? kQuietNan : factor));
}

__device__ __forceinline__ uint4 fold_vector(uint4 data, int block_byte, int row_byte) {
  const auto word = [&](uint32_t bits) { return fold_word(bits, block_byte, row_byte); };
  return {word(data.x), word(data.y), word(data.z), word(data.w)};
}

__device__ __forceinline__ float folded_scale(int row_byte) {
  return row_byte == kE8m0Nan ? kQuietNan : e8m0_to_float(row_byte);
}

// The scale of a whole row, and how its vectors become FP8 under it.
template <bool kFoldMx>
class RowScale {
 public:
  const float value;

  __device__ RowScale(uint32_t amax, const QuantizeArgs& args)
      : value(kFoldMx ? folded_scale(mx_scale_byte(amax, args.floor)) : float_scale(amax, args)),
        byte_(mx_scale_byte(amax, args.floor)),
        floor_(args.floor) {}

  // Whole warps call this.
  __device__ __forceinline__ uint4 encode(const Vector& vector, uint32_t vector_amax) const {
    if constexpr (!kFoldMx) return vector.to_e4m3(__frcp_rn(value));
    const int byte = mx_scale_byte(max_over_lanes(vector_amax, kMxBlock / kVector), floor_);
    return fold_vector(vector.to_e4m3(mx_reciprocal(byte)), byte, byte_);
  }

 private:
  const int byte_;
  const bool floor_;
};

// The scales of the blocks that a warp's vectors lie in. Whole warps construct them.
struct BlockwiseScale {
  static constexpr int kBlock = kBlockwiseBlock;
  const float stored;

  __device__ __forceinline__ BlockwiseScale(const Vector& vector, const QuantizeArgs& args)
      : stored(float_scale(max_over_lanes(vector.amax_bits(), kBlock / kVector), args)) {}

  __device__ __forceinline__ float reciprocal() const { return __frcp_rn(stored); }
};

struct MxScale {
  static constexpr int kBlock = kMxBlock;
  const uint8_t stored;

  __device__ __forceinline__ MxScale(const Vector& vector, const QuantizeArgs& args)
      : stored(mx_scale_byte(max_over_lanes(vector.amax_bits(), kBlock / kVector), args.floor)) {}

  __device__ __forceinline__ float reciprocal() const { return mx_reciprocal(stored); }
};

// Quantizes to MXFP8, and expands that at once. Whole warps call it.
__device__ __forceinline__ ExpandedVector expanded_mx(const Vector& vector, const QuantizeArgs& args) {
  const MxScale scale(vector, args);
  return {vector.to_e4m3(scale.reciprocal()), scale.stored};
}

}  // namespace g8::quantize
