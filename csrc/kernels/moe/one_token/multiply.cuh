// Multiplying a step, and adding up a weight row's slices in the order that the GEMM kernels do.
#pragma once

#include "kernels/moe/one_token/ring.cuh"

namespace g8::one_token {

inline constexpr int kColumns = 8;  // of a wgmma, each of which is one row of the tokens' operand
inline constexpr int kSums = kColumns / 2;

// Part of the tokens' operand. Where that has under 8 rows, the other columns read what follows, and are
// ignored.
struct Tokens {
  unsigned offset;
  unsigned rows;

  __device__ uint64_t descriptor(int mma) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.start_address_ =
        cute::cast_smem_ptr_to_uint(shared_at<uint8_t>(kRingBytes + offset)) / kVectorBytes;
    descriptor.bitfield.leading_byte_offset_ = rows;
    return descriptor.reg32_[0] + 2 * mma * rows;
  }
};

__device__ __forceinline__ void multiply(const Ring& ring, const Tokens& tokens, float (&sums)[2 * kSums]) {
  const sm90::SmemDescriptor weights(ring.weights());
  ring.wait();
  sm90::run_wgmmas<2 * kSums>(sums, [&] {
#pragma unroll
    for (int i = 0; i < 2 * sm90::kMmasPerSlice; ++i) {
      const int slice = i % 2, mma = i / 2;
      cute::GmmaDescriptor rows(weights.at(slice * kGroupSliceBytes + mma * sm90::kMmaBytes));
      rows.bitfield.stride_byte_offset_ = kGroupBytes / kVectorBytes;
      sm90::wgmma_e4m3<kColumns>(sums + slice * kSums, rows.desc_,
                                 tokens.descriptor(slice * sm90::kMmasPerSlice + mma), mma > 0);
    }
  });
}

// What a warp does with the ring's present step.
struct StepWork {
  WarpRows rows;
  unsigned k;           // of the whole weight row
  int row_groups;       // of its two, that exist
  unsigned columns[2];  // that each of those keeps of the wgmma's
  Tokens tokens;
};

// Leaves each slice's sum in the table, and loads a later step.
__device__ __forceinline__ void run_step(const Params& params, Ring& ring, const StepWork& work) {
  float sums[2 * kSums] = {};
  const unsigned lane = threadIdx.x % kWarp;
  const Source next = ring.next_source();
  multiply(ring, work.tokens, sums);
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
template <bool kHasBlocks>
__device__ __forceinline__ float finish_row(const Params& params, const Projection& projection, unsigned row,
                                            const float* token_scales, int scales_offset, float bias) {
  const int slices = ceil_div(projection.k, kSlice);
  const float* sums = shared_at<float>(params.layout.table) + row * table_pitch(projection.k);
  const float* scales = shared_at<float>(scales_offset);
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < slices; ++i)
    sum = kHasBlocks ? fmaf(sums[i], token_scales[i] * scales[row / kGroupRows * slices + i], sum)
                     : sum + sums[i];
  if constexpr (kHasBlocks) return sum + bias;
  return fmaf(sum * scales[row], token_scales[0], bias);
}

}  // namespace g8::one_token
