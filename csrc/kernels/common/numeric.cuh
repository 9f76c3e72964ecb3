// Conversions between the number formats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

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
  const uint32_t bits = byte == kE8m0Nan ? 0x7fc0 : max(byte << 7, 0x40u);  // byte 0 is a subnormal
  return bit_cast<__nv_bfloat162>(bits * 0x10001);
}

__device__ __forceinline__ uint32_t scaled_bf16x2(uint32_t e4m3_pair, __nv_bfloat162 scale) {
  return bit_cast<uint32_t>(__hmul2(__float22bfloat162_rn(e4m3x2_to_float2(e4m3_pair)), scale));
}

// The same for pair 0 or 1 of a word, without the slow conversion unit. NaN comes out finite, so callers must
// look for it with has_e4m3_nan. An e4m3 value's bits, moved into a bfloat16's fields, are that value times
// 2^-120.
template <int kPair>
__device__ __forceinline__ uint32_t scaled_finite_bf16x2(uint32_t word, __nv_bfloat162 scale) {
  uint32_t sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "n"(kPair ? 0xb3a2 : 0x9180));
  const auto tiny = bit_cast<__nv_bfloat162>(sign_extended << 4 & 0x87f087f0);
  return bit_cast<uint32_t>(__hmul2_rn(__hmul2_rn(tiny, bit_cast<__nv_bfloat162>(0x7b807b80u)), scale));
}

// Adding one to a byte flips its top bit only if the other seven are set, which is NaN.
__device__ __forceinline__ bool has_e4m3_nan(const uint32_t (&words)[4]) {
  uint32_t flipped = 0;
#pragma unroll
  for (uint32_t word : words) flipped |= (word + 0x01010101) ^ word;
  return flipped & 0x80808080;
}

// Two values of a 16-bit float type, in one word.
template <class Out>
__device__ __forceinline__ uint32_t pack(float2 values) {
  if constexpr (std::is_same_v<Out, __half>) {
    return bit_cast<uint32_t>(__float22half2_rn(values));
  } else {
    return bit_cast<uint32_t>(__float22bfloat162_rn(values));
  }
}

__device__ __forceinline__ float2 unpack_bfloat16(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

__device__ __forceinline__ float load_float(const void* data, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == Dtype::kFloat16) return static_cast<const __half*>(data)[index];
  return static_cast<const __nv_bfloat16*>(data)[index];
}

__device__ __forceinline__ void store_float(void* data, Dtype dtype, int index, float value) {
  if (dtype == Dtype::kBfloat16) static_cast<__nv_bfloat16*>(data)[index] = value;
  if (dtype == Dtype::kFloat16) static_cast<__half*>(data)[index] = value;
  if (dtype == Dtype::kFloat32) static_cast<float*>(data)[index] = value;
}

// An element of any float dtype, or zero. Nothing waits for it until it is widened.
class PendingFloat {
 public:
  __device__ __forceinline__ void load(const void* data, Dtype dtype, int64_t index) {
    if (dtype == Dtype::kFloat32) word_ = static_cast<const uint32_t*>(data)[index];
    if (dtype != Dtype::kFloat32) word_ = static_cast<const uint16_t*>(data)[index];
  }

  __device__ __forceinline__ float widen(Dtype dtype) const {
    if (dtype == Dtype::kFloat16) return __half2float(__ushort_as_half(word_));
    return __uint_as_float(dtype == Dtype::kFloat32 ? word_ : word_ << 16);
  }

 private:
  uint32_t word_ = 0;
};

// To the nearest values that a float dtype has. They come in pairs, or one alone.
template <int kCount>
__device__ __forceinline__ void round_to(Dtype dtype, float (&values)[kCount]) {
  const auto for_each_pair = [&](auto round) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int next = smaller(i + 1, kCount - 1);
      const float2 pair = round(float2{values[i], values[next]});
      values[next] = pair.y, values[i] = pair.x;
    }
  };
  if (dtype == Dtype::kBfloat16)
    for_each_pair([](float2 pair) { return unpack_bfloat16(pack<__nv_bfloat16>(pair)); });
  if (dtype == Dtype::kFloat16)
    for_each_pair([](float2 pair) { return __half22float2(__float22half2_rn(pair)); });
}

}  // namespace g8
