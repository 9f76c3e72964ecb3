// The two ways in which a thread of the activation's backward comes by its columns' prescales.
#pragma once

#include "kernels/backward/backward.h"
#include "kernels/backward/derivatives.cuh"

namespace g8::backward {

inline constexpr int kMaxRowThreads = 256;

// The first column of one half of a thread's gradient as the input lies, and how many exist from there on.
template <bool kGated>
__device__ __forceinline__ int2 grad_columns(const QuantizeArgs& hidden, int column, int half) {
  const int count = hidden.columns - column;
  if (kGated && hidden.activation.gate == GateLayout::kInterleaved)
    return {2 * column + half * kVector, 2 * count - half * kVector};
  return {column + half * hidden.columns, count};
}

// The prescales of a thread's columns, read for each use. find() takes the row that they are for.
template <bool kGated>
class FetchedPrescales {
 public:
  __device__ __forceinline__ void find(const ActivationGradArgs& args, int row) {
    group_ = args.prescales.group_of(row);
  }

  __device__ __forceinline__ Vector times(const ActivationGradArgs& args, const Vector& grad, int half,
                                          int column) const {
    int group = group_;
    asm volatile("" : "+r"(group));  // or the factors' addresses wait in registers for their second use
    const auto [first, count] = grad_columns<kGated>(args.hidden, column, half);
    Elements<float, kVector> factors;
    factors.load(args.prescales.of_group(group) + first, count);
    return grad.times(factors);
  }

 private:
  int group_ = 0;
};

// The same for a gate's rows of one pass, which a thread takes from last to first. It keeps a group's factors
// in shared memory of its own.
class HeldPrescales {
 public:
  static constexpr int kThreadBytes = 2 * kVector * sizeof(float);

  __device__ __forceinline__ HeldPrescales() { first_row() = INT32_MAX; }

  __device__ __forceinline__ void find(const ActivationGradArgs& args, int row) {
    if (row >= first_row()) return;
    const int group = args.prescales.group_of(row);
    first_row() = args.prescales.extents[group].first_row;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const auto [first, count] = grad_columns<true>(args.hidden, threadIdx.x * kVector, half);
      Elements<float, kVector> factors;
      factors.load(args.prescales.of_group(group) + first, count);
#pragma unroll
      for (int i = 0; i < kParts; ++i) parts(half)[i * kWarp] = factors.vector(i);
    }
  }

  __device__ __forceinline__ Vector times(const ActivationGradArgs&, const Vector& grad, int half,
                                          int) const {
    const uint4* held = parts(half);
    Elements<float, kVector> factors;
#pragma unroll
    for (int i = 0; i < kParts; ++i) factors.set_vector(i, held[i * kWarp]);
    return grad.times(factors);
  }

 private:
  static constexpr int kParts = kVector * sizeof(float) / kVectorBytes;

  // They lie a warp's width apart.
  __device__ __forceinline__ static uint4* parts(int half) {
    extern __shared__ uint4 held[];
    const unsigned own = thread();
    return held + (own / kWarp * 2 + half) * kParts * kWarp + own % kWarp;
  }

  // Of the group. There is no register to spare for it.
  __device__ __forceinline__ static volatile int& first_row() {
    __shared__ int first_rows[kMaxRowThreads];
    return first_rows[thread()];
  }

  __device__ __forceinline__ static unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
};

}  // namespace g8::backward
