// Bringing a block's operands into shared memory: its weights, their scales and biases, and its job's rows in
// FP8.
#pragma once

#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/moe/decode/tokens.cuh"
#include "kernels/moe/few_tokens/share.cuh"

namespace g8::few_tokens {

// A warp's part in a share's steps. Each team has one place in the ring, which its warps refill as soon as
// they have multiplied it.
class Steps {
 public:
  __device__ __forceinline__ Steps(const Gemm& gemm, const Share& described)
      : share{sm90::uniform(described.group), sm90::uniform(described.first_unit),
              sm90::uniform(described.units)},
        count(share.batches() * gemm.steps.value),
        team(sm90::uniform(threadIdx.x / sm90::kWarpgroup)),
        warp(sm90::uniform(threadIdx.x / kWarp % kStepWarps)),
        gemm_(gemm) {}

  __device__ int unit(int step) const { return share.unit(gemm_.steps.quotient(step), warp); }
  __device__ int k(int step) const { return gemm_.steps.remainder(step) * kStepK; }
  __device__ uint8_t* weights() const { return shared_at<uint8_t>(team * kStepBytes); }
  __device__ sm90::TransactionBarrier& full() const { return control_of(gemm_).full[team]; }

  __device__ __forceinline__ void load(int step) const {
    const bool exists = unit(step) < share.units;
    uint64_t* barrier = sm90::address_of(full());
    uint8_t* target = weights() + warp * 2 * kGroupBytes;
    if (step < count && cute::elect_one_sync()) {
      full().arrive_and_expect_tx(exists ? 2 * kGroupBytes : 0);
      if (__builtin_expect(exists && is_tail(k(step), gemm_.projection.k), 0)) {
#pragma unroll 1
        for (int half = 0; half < 2; ++half)
          gemm_.maps.load_tail(barrier, target + half * kGroupBytes, k(step), row(step), half, share.group);
      } else if (exists) {
        gemm_.maps.load_box(barrier, target, k(step), row(step), share.group);
      }
    }
    __syncwarp();
  }

  const Share share;
  const int count, team, warp;

 private:
  __device__ int row(int step) const { return (share.first_unit + unit(step)) * kGroupRows; }

  const Gemm& gemm_;
};

// The whole block calls this. The scales are still on their way when it returns.
template <Scaling kScaling>
__device__ __forceinline__ void fetch_factors(const Gemm& gemm, const Share& share) {
  const Projection& projection = gemm.projection;
  if (!share.has_weights()) return;
  const auto row_at = [&](unsigned index) {
    const unsigned in_half = (share.first_unit + index / kUnitRows) * kGroupRows + index % kGroupRows;
    return weight_row(gemm.halves, gemm.half_rows, index / kGroupRows % 2, in_half);
  };
  const InputFactors &scales = projection.scale, &biases = projection.bias;
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * share.units * group_scale_words(kScaling, projection.k); i += kThreads) {
    const int64_t index = kScaling != Scaling::kBlock128 ? row_at(i) * scales.row_stride
                                                         : row_at(gemm.slices.quotient(i) * kGroupRows) /
                                                                   kBlockwiseBlock * scales.row_stride +
                                                               gemm.slices.remainder(i) * scales.k_stride;
    sm90::copy_word_async(cute::cast_smem_ptr_to_uint(shared_at<float>(gemm.shared.scales) + i),
                          static_cast<const float*>(scales.data) + share.group * scales.group_stride + index,
                          4);
  }
#pragma unroll 1
  for (int i = threadIdx.x; biases.data && i < share.units * kUnitRows; i += kThreads) {
    shared_at<float>(gemm.shared.biases)[i] =
        load_float(biases.data, projection.bias_dtype,
                   share.group * biases.group_stride + row_at(i) * biases.row_stride);
  }
}

// Quantizes the job's tokens, or their gated values. The whole block calls it.
template <bool kHasBlocks, bool kIsUp>
__device__ __forceinline__ void stage_rows(const Params& params, const Gemm& gemm) {
  const Layer& layer = params.layer;
  Control& control = control_of(gemm);
  const int vectors = control.rows * gemm.row_vectors.value;
  // A warp's second half may lie past the last row. It then repeats the first.
  const auto for_each_vector = [&](auto visit) {
#pragma unroll 1
    for (int own = threadIdx.x; own / kWarp * kWarp < vectors; own += kThreads) {
      const int index = own < vectors ? own : own - kWarp / 2, row = gemm.row_vectors.quotient(index);
      const int slot = control.slots[row], source = kIsUp ? params.picks.quotient(slot) : slot;
      const unsigned column = gemm.row_vectors.remainder(index) * kVector;
      visit(TokenVector(gemm.input, source, column), row, column, slot, source, own < vectors);
    }
  };
  const auto widened = [&](const TokenVector& own, int slot) {
    return kIsUp ? times_weight(own.widen(gemm.input.dtype), layer, slot) : own.widen(gemm.input.dtype);
  };
  const bool is_given = kIsUp && gemm.input.dtype == Dtype::kE4m3;
  if (!kHasBlocks && !is_given) {
    for_each_vector([&](const TokenVector& own, int row, unsigned, int slot, int, bool) {
      const uint32_t amax = max_over_lanes(widened(own, slot).amax_bits(), kWarp / 2);
      if (threadIdx.x % (kWarp / 2) == 0) atomicMax(control.maxima + row, amax);
    });
    __syncthreads();
  }
  for_each_vector([&](const TokenVector& own, int row, unsigned column, int slot, int source, bool exists) {
    Fp8Vector fp8;
    if (is_given) {
      fp8 = as_given<kHasBlocks>(layer, own, source, column);
    } else {
      const Vector vector = widened(own, slot);
      const uint32_t amax = vector.amax_bits();
      fp8 = encode<kHasBlocks>(layer, vector, amax,
                               kHasBlocks ? max_over_lanes(amax, kSlice / kVector) : control.maxima[row]);
    }
    if (!exists) return;
    *shared_at<uint4>(gemm.shared.operand + operand_offset(column, params.tokens.value, row)) = fp8.data;
    if (column % kSlice == 0)
      shared_at<float>(gemm.shared.token_scales)[column / kSlice * kColumns + row] = fp8.scale;
  });
}

}  // namespace g8::few_tokens
