// E2m1, the 4-bit element of MXFP4: a sign bit over the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
#pragma once

#include <cstdint>

namespace g8 {

// Unlike __byte_perm, this heeds each selector's top bit, which spreads the chosen byte's sign over it.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// The largest power of two that leaves 6 within e4m3, and how far below it 0.5 is still a normal number.
inline constexpr float kExpandedE2m1Factor = 64;
inline constexpr int kMaxE2m1Shift = 11;
inline constexpr int kUnitE2m1Shift = 6;  // which gives the values themselves

inline constexpr uint32_t kByteOnes = 0x01010101;

__device__ __forceinline__ uint32_t largest_byte(uint32_t word) {
  const uint32_t pairs = __vmaxu2(word, word << 8);
  return max(pairs, pairs << 16) >> 24;
}

// Turns e2m1 into e4m3, exactly, times kExpandedE2m1Factor / 2^shift. Zeros stay zeros under any shift.
class E2m1Table {
 public:
  // The bytes are the eight negative values, and a shift lowers the exponent of all but the first.
  __device__ explicit E2m1Table(uint32_t shift, uint32_t ones = kByteOnes)
      : low_(0xece8e080 - shift * 0x08080800), high_(0xfcf8f4f0 - shift * 0x08080808), ones_(ones) {}

  // The four elements in the low half of `codes`. The multiply-add spares the busier integer unit.
  __device__ __forceinline__ uint32_t operator()(uint32_t codes) const { return four(codes, codes & 0x7777); }

  __device__ __forceinline__ void eight(uint32_t codes, uint32_t& first, uint32_t& second) const {
    const uint32_t magnitudes = codes & 0x77777777;
    first = four(codes, magnitudes), second = four(upper_half(codes), upper_half(magnitudes));
  }

 private:
  __device__ __forceinline__ uint32_t four(uint32_t codes, uint32_t magnitudes) const {
    const uint32_t is_positive = permute_bytes(ones_, ones_, codes);
    return permute_bytes(low_, high_, magnitudes) - is_positive * 0x80;
  }

  // A dot product spares that unit too.
  __device__ __forceinline__ static uint32_t upper_half(uint32_t word) { return __dp2a_lo(word, 0x100u, 0u); }

  uint32_t low_, high_, ones_;
};

// Rounds to nearest even and saturates at 6. The value must not be NaN.
__device__ __forceinline__ uint32_t to_e2m1(float value) {
  const float size = fabsf(value);
  const uint32_t magnitude = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                             (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return magnitude | __float_as_uint(value) >> 31 << 3;
}

}  // namespace g8
