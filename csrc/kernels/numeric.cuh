// Conversions between the number formats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>

#include "core/problem.h"

namespace g8 {

inline constexpr unsigned kE8m0Nan = 255;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

__device__ __forceinline__ unsigned byte_of(uint32_t word, int index) {
  return __byte_perm(word, 0, 0x4440 + index);
}

__device__ __forceinline__ float e8m0_to_float(unsigned byte) {
  // Byte 0 is the subnormal 2^-127. Byte 255 first becomes Inf, which the multiply by zero turns into NaN.
  const float value = fmaxf(__uint_as_float(byte << 23), 0x1p-127f);
  return fmaf(value, 0.0f, value);
}

// The two e4m3 values in the low half of `pair`.
__device__ __forceinline__ float2 e4m3x2_to_float2(uint32_t pair) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), __NV_E4M3));
}

// Rounds to nearest even and saturates at 448. NaN becomes 0x7F.
__device__ __forceinline__ uint32_t to_e4m3x4(float a, float b, float c, float d) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3);
  const uint32_t high = __nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3);
  return low | high << 16;
}

__device__ __forceinline__ __nv_bfloat162 e8m0_to_bf16x2(unsigned byte) {
  return __float2bfloat162_rn(e8m0_to_float(byte));
}

__device__ __forceinline__ uint32_t scaled_bf16x2(uint32_t e4m3_pair, __nv_bfloat162 scale) {
  return bit_cast<uint32_t>(__hmul2(__float22bfloat162_rn(e4m3x2_to_float2(e4m3_pair)), scale));
}

__device__ __forceinline__ float load_float(const void* data, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == Dtype::kFloat16) return static_cast<const __half*>(data)[index];
  return static_cast<const __nv_bfloat16*>(data)[index];
}

}  // namespace g8
