// The epilogue that gates and quantizes, with the bits of a plain GEMM followed by quantize_gated_blocks().
//
// A tile's weight rows are runs of eight gate rows and eight up rows, so each thread holds both. The
// consumers gate, and stage the 128 values of each token as bfloat16. The storing warps quantize those during
// the next tile.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/sm90/epilogue/staging.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8::sm90 {

// A tile's gated values. Tokens past C::kStagedTokens lie in the borrowed stage.
template <class C>
class GatedStaging {
  static constexpr int kRowBytes = kBlockwiseBlock * 2;

 public:
  __device__ explicit GatedStaging(const Pipeline<C>& pipeline)
      : own_(pipeline.staging()), borrowed_(pipeline.weights(0) - C::kStagedTokens * kRowBytes) {}

  // Eight values of a token, which is one of the 16 from `first`.
  __device__ __forceinline__ cute::uint128_t& at(int first, int token, int vector) const {
    uint8_t* start = (first < C::kStagedTokens ? own_ : borrowed_) + first * kRowBytes;
    return *reinterpret_cast<cute::uint128_t*>(start + token * kRowBytes +
                                               (vector ^ token % 8) * kVectorBytes);
  }

 private:
  uint8_t* own_;
  uint8_t* borrowed_;
};

template <class C>
class GatingEpilogue {
  static constexpr int kValues = 8;  // of each thread, in one stmatrix

 public:
  __device__ GatingEpilogue(const Pipeline<C>& pipeline, const TileInfo<C>& info, int warpgroup, int rows,
                            const float* acc)
      : staging_(pipeline), info_(info), warpgroup_(warpgroup), rows_(rows), acc_(acc) {
    asm volatile("" : "+r"(thread_));  // or what follows from it stays in registers through the mainloop
  }

  // The usual gates have code with no branch, in which the exponentials overlap the other arithmetic.
  __device__ __forceinline__ void stage(const Activation& activation, Dtype dtype) const {
    constexpr auto kSilu = ActivationFunction::kSilu;
    if (activation.function != kSilu || dtype != Dtype::kBfloat16)
      return stage_with(activation, quantize::clamps(activation), dtype);
    Activation silu = activation;
    silu.function = kSilu;
    if (quantize::clamps(activation)) return stage_with(silu, true, Dtype::kBfloat16);
    stage_with(silu, false, Dtype::kBfloat16);
  }

 private:
  __device__ __forceinline__ void stage_with(const Activation& activation, bool clamps, Dtype dtype) const {
    const auto gate = [&](float (&gates)[kValues], float (&ups)[kValues], uint32_t (&words)[kValues / 2]) {
      round_to(dtype, gates), round_to(dtype, ups);
      quantize::apply_gate(gates, ups, activation, clamps);
#pragma unroll
      for (int i = 0; i < kValues / 2; ++i) words[i] = pack<__nv_bfloat16>({gates[2 * i], gates[2 * i + 1]});
    };
    if constexpr (C::kTokensOnRows) {
      stage_token_rows(gate);
    } else {
      stage_weight_rows(gate);
    }
  }

  // The thread's two rows in each of its two runs are a gate and its up. A load cannot pass a store to shared
  // memory, so here and below all are done first.
  template <class Gate>
  __device__ __forceinline__ void stage_weight_rows(Gate gate) const {
    constexpr int kSteps = C::kTokens / 16;
    float weight_scales[2][2], biases[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2, is_up = i % 2;
      const int row = (2 * warpgroup_ + run) * kMmaRows + warp() * 16 + is_up * kGateRun + lane() / 4;
      weight_scales[run][is_up] = info_.weight_scales[row], biases[run][is_up] = info_.bias[row];
    }
    float token_scales[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      reinterpret_cast<float4&>(token_scales[step]) =
          reinterpret_cast<const float4*>(info_.token_scales)[4 * step + lane() % 4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % 2 == 0 && 16 * step >= rows_) break;
      float values[2][kValues];
#pragma unroll
      for (int i = 0; i < 2 * kValues; ++i) {
        const int is_up = i / kValues, eight = i / 4 % 2, run = i / 2 % 2, second = i % 2;
        const float sum = acc_[run * C::kTokens / 2 + 8 * step + 4 * eight + 2 * is_up + second];
        values[is_up][i % kValues] =
            fmaf(sum * weight_scales[run][is_up], token_scales[step][2 * eight + second], biases[run][is_up]);
      }
      uint32_t words[kValues / 2];
      gate(values[0], values[1], words);
      cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3],
                                    staging_.at(16 * step, lane() / 16 * 8 + lane() % 8,
                                                (2 * warpgroup_ + lane() / 8 % 2) * 4 + warp()));
    }
  }

  // Each 16 features of a run are eight gates and their ups.
  template <class Gate>
  __device__ __forceinline__ void stage_token_rows(Gate gate) const {
    using Runs = TokenRuns<C>;
    constexpr int kEights = Runs::kFeatures / 8;
    float biases[kEights][2];
#pragma unroll
    for (int i = 0; i < kEights; ++i)
      reinterpret_cast<float2&>(biases[i]) =
          reinterpret_cast<const float2*>(info_.bias)[(warpgroup_ * kEights + i) * 4 + lane() % 4];
#pragma unroll
    for (int run = 0; run < Runs::kCount; ++run) {
      const int first = uniform(run * kMmaRows + warp() * 16);
      if (first >= rows_) break;
#pragma unroll
      for (int vector = 0; vector < kEights / 2; vector += 2) {
        float values[2][kValues];
#pragma unroll
        for (int i = 0; i < 2 * kValues; ++i) {
          const int is_up = i / kValues, eight = 2 * (vector + i / 4 % 2) + is_up;
          values[is_up][i % kValues] =
              acc_[run * Runs::kRegisters + 4 * eight + i % 4] + biases[eight][i % 2];
        }
        uint32_t words[kValues / 2];
        gate(values[0], values[1], words);
        cute::SM90_U32x4_STSM_N::copy(
            words[0], words[1], words[2], words[3],
            staging_.at(first, lane() % 16, warpgroup_ * kEights / 2 + vector + lane() / 16));
      }
    }
  }

  __device__ unsigned lane() const { return thread_ % kWarp; }
  __device__ unsigned warp() const { return thread_ % kWarpgroup / kWarp; }

  const GatedStaging<C> staging_;
  const TileInfo<C>& info_;
  const int warpgroup_, rows_;
  const float* acc_;
  unsigned thread_ = threadIdx.x;
};

// Called by both storing warps, once for each tile. They take 16 tokens at a time, with four lanes to a
// token.
template <class C>
__device__ __forceinline__ void quantize_staging(const GemmArgs& args, Pipeline<C> pipeline, int warp,
                                                 uint32_t phase) {
  constexpr int kLanes = 4, kParts = 2, kPartColumns = kLanes * kVectorBytes;
  const StagedTile tile = await_staged_tile(pipeline, 0, phase);
  const GatedStaging<C> staging(pipeline);
  const unsigned lane = threadIdx.x % kLanes, token = warp * 8 + threadIdx.x % kWarp / kLanes;
  const int column = tile.feature / 2u + lane * kVectorBytes, columns_left = args.problem.n / 2u - column;
  // The borrowed stage's tokens go first, since the producers are waiting for it.
#pragma unroll 1
  for (int first = (tile.stage >= 0 ? C::kTokens : round_up(tile.rows, 16)) - 16; first >= 0; first -= 16) {
    uint32_t words[2 * kParts][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int offset = i / 2 * kPartColumns + i % 2 * 8;
      if (offset < columns_left)
        reinterpret_cast<uint4&>(words[i]) =
            reinterpret_cast<const uint4&>(staging.at(first, token, offset / 8 + 2 * lane));
    }
    __nv_bfloat162 largest[2] = {};
#pragma unroll
    for (int i = 0; i < 8 * kParts; ++i)
      largest[i % 2] = __hmax2_nan(largest[i % 2], __habs2(bit_cast<__nv_bfloat162>(words[i / 4][i % 4])));
    const uint32_t both = bit_cast<uint32_t>(__hmax2_nan(largest[0], largest[1]));
    const quantize::Bfloat16Scale scale(quantize::max_over_lanes(max(both << 16, both & 0xffff0000), kLanes));
    if (first == C::kStagedTokens) return_borrowed_stage(pipeline);
    if (first + token >= tile.rows) continue;

    const int64_t row = tile.row + first + token;
    const OutputFactors& scales = args.out_scale;
    if (lane == 0)
      static_cast<float*>(
          scales.data)[row * scales.row_stride + tile.feature / unsigned(C::kFeatures) * scales.k_stride] =
          scale.value;
    uint8_t* target = static_cast<uint8_t*>(args.out.data) + row * args.out.row_stride + column;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto encoded = [&](int i) {
        const uint32_t* pairs = words[2 * part + i / 2] + i % 2 * 2;
        const float2 low = unpack_bfloat16(pairs[0]), high = unpack_bfloat16(pairs[1]);
        const float factor = scale.reciprocal;
        return to_e4m3x4(low.x * factor, low.y * factor, high.x * factor, high.y * factor);
      };
      if (part * kPartColumns < columns_left)
        *reinterpret_cast<uint4*>(target + part * kPartColumns) = {encoded(0), encoded(1), encoded(2),
                                                                   encoded(3)};
    }
  }
  pipeline.control().staging_empty[0].arrive();
}

}  // namespace g8::sm90
