// Multiplying a step, and adding up a weight row's slices in the order that the GEMM kernels do.
#pragma once

#include "kernels/moe/one_token/mxfp4.cuh"
#include "kernels/moe/one_token/ring.cuh"

namespace g8::one_token {

// The compiler cannot share what follows from this between two loops, which would take registers in between.
__device__ __forceinline__ unsigned fresh_lane() {
  unsigned lane = threadIdx.x;
  asm volatile("" : "+r"(lane));
  return lane % kWarp;
}

// What a warp does with the ring's present step.
struct StepWork {
  unsigned lane;
  WarpRows rows;
  unsigned k;           // of the whole weight row
  int row_groups;       // of its two, that exist
  unsigned columns[2];  // that each of those keeps of the wgmma's
  Tokens tokens;
  // These are for 4-bit weights.
  int scales;       // where they are in shared memory
  bool alternates;  // they lie as an interleaved gate's rows do
};

template <Scaling kScaling>
__device__ __forceinline__ void multiply_step(const Ring<kScaling>& ring, const StepWork& work,
                                              float (&sums)[2 * kSums]) {
  if constexpr (kScaling == Scaling::kMxfp4) {
    const unsigned half = Mxfp4Step::own_half(work.lane), index = work.lane / 4;
    const unsigned row =
        work.rows.first_group * kGroupRows + (work.alternates ? 2 * index + half : index + half * kGroupRows);
    const unsigned blocks = work.k / kMxBlock,
                   first = (work.rows.k + Mxfp4Step::own_slice(work.lane) * kSlice) / kMxBlock;
    const Mxfp4Step step(ring.own_weights(), work.tokens, work.scales + row * blocks + first,
                         int(half) < work.row_groups ? blocks - first : 0, work.lane);
    const bool is_careful = step.needs_care(ring.team());
    ring.wait();
    step.multiply(sums, is_careful, ring.team());
  } else {
    const sm90::SmemDescriptor weights(ring.weights());
    ring.wait();
    multiply(weights, work.tokens, sums);
  }
}

// Leaves each slice's sum in the table, and loads a later step.
template <Scaling kScaling>
__device__ __forceinline__ void run_step(const Params& params, Ring<kScaling>& ring, const StepWork& work) {
  float sums[2 * kSums] = {};
  const unsigned lane = work.lane;
  const Source next = ring.next_source();
  multiply_step(ring, work, sums);
  ring.advance(next);
  float* table = shared_at<float>(params.layout.table) + work.rows.k / kSlice;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2, slice = i / 2;
    const unsigned column = work.columns[half];
    const float* pair = sums + slice * kSums + 2 * half;
    if (half < work.row_groups && lane % 4 == column / 2)
      table[((work.rows.first_group + half) * kGroupRows + lane / 4) * table_pitch(work.k) + slice] =
          column % 2 ? pair[1] : pair[0];
  }
  __syncwarp();
}

// The result of one of the block's weight rows, before it is rounded.
template <Scaling kScaling>
__device__ __forceinline__ float finish_row(const Params& params, const Projection& projection, unsigned row,
                                            const float* token_scales, int scales_offset, float bias) {
  const int slices = ceil_div(projection.k, kSlice);
  const float* sums = shared_at<float>(params.layout.table) + row * table_pitch(projection.k);
  const float* scales = shared_at<float>(scales_offset);
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < slices; ++i)
    sum = add_slice<kScaling>(sum, sums[i], token_scales[i], scales[row / kGroupRows * slices + i]);
  return finish<kScaling>(sum, token_scales[0], scales[row], bias);
}

}  // namespace g8::one_token
