// Adjacent floating-point elements, held in registers as they were loaded.
#pragma once

#include <type_traits>

#include "kernels/common/numeric.cuh"
#include "kernels/common/views.h"

namespace g8 {

template <class Element, int kCount>
class Elements {
 public:
  // Those past `count` read as zero.
  __device__ __forceinline__ void load(const Element* source, int count) {
#pragma unroll
    for (uint32_t& word : words_) word = 0;
    if (count >= kCount && is_aligned(source, 0)) {
#pragma unroll
      for (int i = 0; i < sizeof(words_) / kVectorBytes; ++i)
        set_vector(i, reinterpret_cast<const uint4*>(source)[i]);
    } else if (count > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t bits = i < count ? reinterpret_cast<const Bits*>(source)[i] : 0;
        words_[i / kPerWord] |= bits << i % kPerWord * 16;
      }
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t word = words_[i / kPerWord];
    if constexpr (std::is_same_v<Element, __half>) {
      return i % 2 ? __high2float(bit_cast<__half2>(word)) : __low2float(bit_cast<__half2>(word));
    } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
      return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    } else {
      return __uint_as_float(word);
    }
  }

  __device__ __forceinline__ uint4 vector(int i) const {
    return {words_[4 * i], words_[4 * i + 1], words_[4 * i + 2], words_[4 * i + 3]};
  }

  __device__ __forceinline__ void set_vector(int i, uint4 vector) {
    words_[4 * i] = vector.x, words_[4 * i + 1] = vector.y;
    words_[4 * i + 2] = vector.z, words_[4 * i + 3] = vector.w;
  }

  // Makes the compiler widen them again, where it would keep the floats and run out of registers.
  __device__ __forceinline__ void forget_floats() {
#pragma unroll
    for (uint32_t& word : words_) asm volatile("" : "+r"(word));
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Element);
  using Bits = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;

  uint32_t words_[kCount / kPerWord];
};

template <class Launch>
void dispatch_element(Dtype dtype, Launch launch_for) {
  if (dtype == Dtype::kFloat32) return launch_for(float{});
  if (dtype == Dtype::kFloat16) return launch_for(__half{});
  launch_for(__nv_bfloat16{});
}

}  // namespace g8
