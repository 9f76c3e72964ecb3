// Integer helpers shared by host and device code.
#pragma once

#ifdef __CUDACC__
#define G8_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define G8_HOST_DEVICE inline
#endif

namespace g8 {

template <class T, class U>
G8_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
G8_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
G8_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

}  // namespace g8
