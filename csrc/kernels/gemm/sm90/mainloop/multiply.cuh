// Picking, for each tile, the smallest compiled form of the kernel's mainloop that covers its rows.
#pragma once

#include "kernels/gemm/sm90/mainloop/block_scaled.cuh"
#include "kernels/gemm/sm90/mainloop/block_token_rows.cuh"
#include "kernels/gemm/sm90/mainloop/mx.cuh"
#include "kernels/gemm/sm90/mainloop/mxfp4.cuh"
#include "kernels/gemm/sm90/mainloop/row_scaled.cuh"
#include "kernels/gemm/sm90/mainloop/transposing.cuh"

namespace g8::sm90 {

// A binary search over the multiples of kTokenStep from kLow to kHigh.
template <class C, int kLow, int kHigh>
__device__ __forceinline__ void multiply_covering(Pipeline<C>& pipeline, Fragment& fragment, float* acc,
                                                  int tokens, int k) {
  if constexpr (kLow == kHigh) {
    Mainloop<C, kLow>(pipeline, fragment, acc).run(k);
    // Defining the unused accumulators only now leaves their registers free during the loop.
#pragma unroll
    for (int first = 0; !C::kTokensOnRows && first < C::kAccumulators; first += C::kTokens / 2)
      clear_registers<(C::kTokens - kLow) / 2>(acc + first + kLow / 2);
  } else {
    constexpr int kMiddle = (kLow + kHigh) / 2 / C::kTokenStep * C::kTokenStep;
    if (tokens <= kMiddle) {
      multiply_covering<C, kLow, kMiddle>(pipeline, fragment, acc, tokens, k);
    } else {
      multiply_covering<C, kMiddle + C::kTokenStep, kHigh>(pipeline, fragment, acc, tokens, k);
    }
  }
}

template <class C>
__device__ __forceinline__ void multiply_tile(Pipeline<C>& pipeline, Fragment& fragment, float* acc, int rows,
                                              int k) {
  if constexpr (C::kTokensOnRows) {
    using Runs = TokenRuns<C>;
    const int own_runs = ceil_div(rows - Runs::first_token(fragment), Runs::kStride);
    multiply_covering<C, 0, Runs::kCount * kMmaRows>(pipeline, fragment, acc, uniform(own_runs * kMmaRows),
                                                     k);
  } else {
    multiply_covering<C, C::kTokenStep, C::kTokens>(pipeline, fragment, acc, rows, k);
  }
}

}  // namespace g8::sm90
