// Bringing a block's operands into shared memory: its weights, their scales and biases, and its job's rows in
// FP8.
#pragma once

#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/moe/decode/tokens.cuh"
#include "kernels/moe/few_tokens/share.cuh"

namespace g8::few_tokens {

// One warp loads all the weights.
class WeightLoader {
 public:
  __device__ WeightLoader(const Gemm& gemm, const Share& share)
      : gemm_(gemm), group_(share.group), steps_(share) {}

  __device__ __forceinline__ void fill_ring() {
#pragma unroll 1
    while (stage_.phase == 0 && !steps_.is_done()) load_next();
  }

  __device__ __forceinline__ void load_the_rest() {
    skip_ring();
#pragma unroll 1
    while (!steps_.is_done()) {
      control_of(gemm_).empty[stage_.index].wait(stage_.phase ^ 1);
      load_next();
    }
  }

  // Asks L2 for the first steps of that rest.
  __device__ __forceinline__ void prefetch(int count) {
    skip_ring();
#pragma unroll 1
    for (; count > 0 && !steps_.is_done(); --count, advance()) {
      if (cute::elect_one_sync()) {
#pragma unroll 1
        for (int i = 0; i < steps_.units(); ++i)
          cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&gemm_.maps.steps, 0, (steps_.unit + i) * kGroupRows,
                                                 steps_.k / kSlice, 0, group_);
      }
      __syncwarp();
    }
  }

 private:
  __device__ void advance() { steps_.advance(gemm_.projection.k), stage_.advance(gemm_.shared.stages); }

  __device__ __forceinline__ void skip_ring() {
#pragma unroll 1
    while (stage_.phase == 0 && !steps_.is_done()) advance();
  }

  __device__ __forceinline__ void load_next() {
    if (cute::elect_one_sync()) load_step(control_of(gemm_).full[stage_.index]);
    __syncwarp();
    advance();
  }

  __device__ __forceinline__ void load_step(sm90::TransactionBarrier& full) const {
    full.arrive_and_expect_tx(steps_.units() * 2 * kGroupBytes);
#pragma unroll
    for (int i = 0; i < kStepWarps; ++i) {
      if (i >= steps_.units()) break;
      uint8_t* target = shared_at<uint8_t>(stage_.index * kStepBytes + i * 2 * kGroupBytes);
      const int row = (steps_.unit + i) * kGroupRows;
      if (__builtin_expect(is_tail(steps_.k, gemm_.projection.k), 0)) {
#pragma unroll 1
        for (int half = 0; half < 2; ++half)
          gemm_.maps.load_tail(sm90::address_of(full), target + half * kGroupBytes, steps_.k, row, half,
                               group_);
      } else {
        gemm_.maps.load_box(sm90::address_of(full), target, steps_.k, row, group_);
      }
    }
  }

  const Gemm& gemm_;
  int group_;
  Steps steps_;
  sm90::RingCursor stage_;
};

// The whole block calls this. The scales are still on their way when it returns.
template <Scaling kScaling>
__device__ __forceinline__ void fetch_factors(const Gemm& gemm, const Share& share) {
  const Projection& projection = gemm.projection;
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
