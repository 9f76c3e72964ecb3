// Loading scales and biases: once a tile into its TileInfo, or into each stage beside the operands.
#pragma once

#include "kernels/common/numeric.cuh"
#include "kernels/gemm/sm90/load/mxfp4_scales.cuh"
#include "kernels/gemm/sm90/load/tokens.cuh"
#include "kernels/gemm/sm90/load/weights.cuh"

namespace g8::sm90 {

// For a call that has no biases. A warp calls it once, before it loads any tile's.
template <class C>
__device__ __forceinline__ void clear_biases(Control<C>& control) {
#pragma unroll 1
  for (int i = threadIdx.x % kWarp; i < C::kQueuedTiles * C::kFeatures; i += kWarp)
    control.infos[unsigned(i) / C::kFeatures].bias[unsigned(i) % C::kFeatures] = 0;
}

// Fills in the tile and any bias, and starts copying any row weights and scales that are per row. Waiting for
// those would hold up the next tile, which matters when tiles are a stage or two long.
template <class C>
__device__ __forceinline__ void load_tile_info(const GemmArgs& args, TileInfo<C>& info,
                                               float* displaced_scales, const Tile& tile) {
  const int lane = threadIdx.x % kWarp, features = min(C::kFeatures, args.problem.n - tile.feature);
  const auto index = [&](const InputFactors& factors, int row) {
    return tile.group * factors.group_stride + row * factors.row_stride;
  };
  const auto copy = [&](auto target, const InputFactors& scales, int first, int count) {
    const float* source = static_cast<const float*>(scales.data) + index(scales, first + lane);
#pragma unroll 1
    for (int i = lane; i < count; i += kWarp, source += kWarp * scales.row_stride) {
      if (C::kWgrad && tile.k <= 0) {
        *target(i) = 0.0f;  // an empty group's were never written
      } else {
        copy_word_async(cute::cast_smem_ptr_to_uint(target(i)), source, sizeof(float));
      }
    }
  };
  const auto copy_for_tokens = [&](float* target, const InputFactors& factors) {
    copy([&](int i) { return target + token_scale_position<C>(i); }, factors, tile.row, tile.rows);
  };
  const bool has_row_weights = !C::kWgrad && args.row_weights;
  if constexpr (C::kEpilogueScalesTokens)
    copy_for_tokens(has_row_weights ? displaced_scales : info.token_scales, args.x_scale);
  if (has_rows_instead<C>(args)) copy_for_tokens(info.token_scales, args.x_scale);
  if (has_row_weights) copy_for_tokens(info.token_scales, {args.row_weights, 0, 1});
  if constexpr (C::kEpilogueScalesWeights && C::kGates) {
#pragma unroll 1
    for (int i = lane; i < C::kFeatures; i += kWarp) {
      copy_word_async(
          cute::cast_smem_ptr_to_uint(info.weight_scales + i),
          static_cast<const float*>(args.w_scale.data) + index(args.w_scale, weight_row<C>(args, tile, i)),
          sizeof(float));
    }
  } else if constexpr (C::kEpilogueScalesWeights) {
    copy([&](int i) { return info.weight_scales + i; }, args.w_scale, tile.feature, features);
  }
  // Biases may be 16-bit, so they pass through registers. Several are asked for at once.
  constexpr int kAtOnce = ceil_div(C::kFeatures, 2 * kWarp);
#pragma unroll 1
  for (int first = lane; (C::kWgrad || args.bias.data) && first < C::kFeatures; first += kAtOnce * kWarp) {
    PendingFloat biases[kAtOnce];
#pragma unroll
    for (int i = 0; !C::kWgrad && i < kAtOnce; ++i)
      biases[i].load(args.bias.data, args.bias_dtype,
                     index(args.bias, weight_row<C>(args, tile, first + i * kWarp)));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)  // bad offsets make a weight gradient NaN
      info.bias[first + i * kWarp] = C::kWgrad && tile.k < 0 ? NAN : biases[i].widen(args.bias_dtype);
  }
  if (lane == 0) info.tile = tile;
}

// Asks L2 for the start of a tile's weight scales, which its first stage would otherwise wait for. A warp
// calls it.
template <class C>
__device__ __forceinline__ void prefetch_weight_scales(const GemmArgs& args, const Tile& tile) {
  constexpr int kRowsPerScale = !C::kEpilogueScalesWeights && C::kWeightScaleRows == 1 ? kBlockwiseBlock : 1;
  const InputFactors& scales = args.w_scale;
#pragma unroll
  for (int row = threadIdx.x % kWarp; row < C::kFeatures; row += kWarp) {
    const int feature = min(tile.feature + row, args.problem.n - 1);
    const int64_t index = tile.group * scales.group_stride + feature / kRowsPerScale * scales.row_stride;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const uint8_t*>(scales.data) +
                                                  index * (C::kHasByteScales ? 1 : 4)));
  }
}

// MXFP8 scales whose rows start inside a word are loaded without cp.async, so each stage waits for them. This
// asks L2 for all of a tile's at once, if they are one piece of memory. A warp calls it.
template <class C>
__device__ __forceinline__ void prefetch_skewed_scales(const GemmArgs& args, const Tile& tile) {
  const InputFactors& scales = args.w_scale;
  if (scales.row_stride % 4 == 0) return;
  const int blocks = ceil_div(args.problem.k, kMxBlock),
            rows = min(C::kFeatures, args.problem.n - tile.feature);
  if (scales.k_stride != 1 || scales.row_stride != blocks) return;
  const uintptr_t first = reinterpret_cast<uintptr_t>(scales.data) + tile.group * scales.group_stride +
                          tile.feature * scales.row_stride;
  const int skipped = -first % kVectorBytes, bytes = (rows * blocks - skipped) & -kVectorBytes;
  if (bytes > 0 && threadIdx.x % kWarp == 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + skipped), "r"(bytes));
}

// One operand's scales within a tile. Each 128 of K has one word a row: a float32, or four e8m0 bytes.
template <class C>
class ScaleWords {
  static constexpr bool kBytes = C::kHasByteScales;
  static constexpr int kElementBytes = kBytes ? 1 : 4;
  static constexpr int kWords = C::kWeightSlices;  // of a row, in one stage
  static constexpr int kRowsPerPass = kWarp / kWords;

 public:
  __device__ ScaleWords(const InputFactors& scales, int group, int first_row, int k)
      : scales_(scales),
        base_(static_cast<const uint8_t*>(scales.data) +
              (group * scales.group_stride + first_row * scales.row_stride) * kElementBytes),
        row_bytes_(ceil_div(k, kBytes ? kMxBlock : kBlockwiseBlock) * kElementBytes),
        whole_words_(scales.k_stride == 1 && is_aligned(base_, scales.row_stride, 4)) {}

  // Whether cp.async can load the stage that starts at `k`. It fetches a whole word even to keep part of it,
  // and a row's last word may end where the tensor does.
  __device__ bool is_async(int k) const {
    return !kBytes || (whole_words_ && (row_bytes_ % 4 == 0 || (k / kSliceBytes + kWords) * 4 <= row_bytes_));
  }

  // For float32 scales, where each lane has given its own first row.
  __device__ __forceinline__ void copy_own(unsigned k, uint32_t* target) const {
    copy_word_async(cute::cast_smem_ptr_to_uint(target), base_ + k / kSliceBytes * 4 * scales_.k_stride, 4);
  }

  // Copies that stage's words of `rows` (at most kRows) rows to target(word, row).
  template <int kRows, class Target>
  __device__ __forceinline__ void copy(int rows, int k, Target target) const {
    constexpr int kPasses = ceil_div(kRows, kRowsPerPass);
    const int lane = threadIdx.x % kWarp, word = lane % kWords, first_row = lane / kWords;
    const int first_byte = (k / kSliceBytes + word) * 4;
    const int bytes = !kBytes && kWords == 1 ? 4 : max(0, min(4, row_bytes_ - first_byte));
    const int64_t row_pitch = scales_.row_stride * kElementBytes;
    const uint8_t* source = base_ + first_row * row_pitch + (bytes ? first_byte * scales_.k_stride : 0);
    // The blockwise quantizer's order. Constant offsets spare the issue slots that the consumers need.
    if (!kBytes && kWords == 1 && kRows > 1 && scales_.row_stride == 1) {
      uint32_t address = cute::cast_smem_ptr_to_uint(target(word, first_row));
      asm volatile("" : "+r"(address));  // or the compiler works it out again for each copy
#pragma unroll
      for (int row = 0; row < kRows; row += kRowsPerPass) {
        if (row < rows - first_row) copy_word_async(address + row * 4, source + row * 4, bytes);
      }
    } else if (is_async(k)) {
#pragma unroll(kBytes ? 4 : 1)
      for (int pass = 0; pass < kPasses; ++pass, source += kRowsPerPass * row_pitch) {
        const int row = first_row + pass * kRowsPerPass;
        if (row >= rows) continue;
        const uint32_t address = cute::cast_smem_ptr_to_uint(target(word, row));
        kBytes ? copy_word_of_line_async(address, source, bytes) : copy_word_async(address, source, bytes);
      }
    } else if constexpr (kBytes) {
      // Byte by byte, with every load started before any is used, so that a stage waits for memory once.
      // A stage of under 128 loads only its own part of the word.
      constexpr int kUsed = C::kWeightSliceK / kMxBlock;
      const int skipped = kUsed < 4 ? k / kMxBlock % 4 : 0;
      uint32_t loaded[kPasses][kUsed] = {};
      source += skipped * scales_.k_stride;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += kRowsPerPass * row_pitch) {
#pragma unroll
        for (int i = 0; i < kUsed; ++i) {
          if (first_row + pass * kRowsPerPass < rows && skipped + i < bytes)
            loaded[pass][i] = source[i * scales_.k_stride];
        }
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        uint32_t value = 0;
#pragma unroll
        for (int i = 0; i < kUsed; ++i) value |= loaded[pass][i] << 8 * i;
        const int row = first_row + pass * kRowsPerPass;
        if (row < rows) *target(word, row) = value << 8 * skipped;
      }
    }
  }

 private:
  const InputFactors& scales_;
  const uint8_t* base_;
  int row_bytes_;
  bool whole_words_;
};

// The scales that go into each of a tile's stages, if any do.
template <class C, bool = C::kHasFp4Weights>
class BlockScales {
 public:
  __device__ __forceinline__ BlockScales(const Params& params, const Tile& tile)
      : tokens_(params.args.x_scale, tile.group, first_x_row<C>(params, tile), params.args.stored_k()),
        weights_(params.args.w_scale, tile.group, first_weight_scale(params.args, tile),
                 params.args.stored_k()),
        token_rows_(has_rows_instead<C>(params.args) ? 0 : tile.rows),
        weight_rows_(min(C::kWeightScaleRows, params.args.problem.n - tile.feature)) {}

  // A whole warp calls this. Returns false if some scales were stored without cp.async.
  __device__ __forceinline__ bool start_copies(const Pipeline<C>& pipeline, int k) const {
    bool is_async = true;
    if constexpr (!C::kEpilogueScalesWeights && C::kIsWide) {
      if (threadIdx.x % kWarp < kWideScales)
        weights_.copy_own(k, pipeline.weight_scales(0) + threadIdx.x % kWarp);
    } else if constexpr (C::kTransposes) {
      if (threadIdx.x % kWarp == 0) weights_.copy_own(k, pipeline.weight_scales(0));
    } else if constexpr (!C::kEpilogueScalesWeights) {
      weights_.template copy<C::kWeightScaleRows>(
          weight_rows_, k, [&](int slice, int row) { return pipeline.weight_scales(slice) + row; });
      is_async = weights_.is_async(k);
    }
    if constexpr (C::kTokenScaleWords > 0 && !C::kGathersScales) {
      tokens_.template copy<C::kTokens>(token_rows_, k, [&](int slice, int row) {
        return pipeline.token_scales(slice) + token_scale_position<C>(row);
      });
      is_async = is_async && tokens_.is_async(k);
    }
    return is_async;
  }

 private:
  // A wide tile has two for each warpgroup, one to a lane: of its gate rows and of its up rows.
  static constexpr int kWideScales = 4;

  __device__ __forceinline__ static int first_weight_scale(const GemmArgs& args, const Tile& tile) {
    if constexpr (!C::kIsWide) return C::kWeightScaleRows > 1 ? tile.feature : tile.feature / kBlockwiseBlock;
    const unsigned own = threadIdx.x % kWideScales;
    return unsigned(weight_row<C>(args, tile, own / 2 * kBlockwiseBlock + own % 2 * kGateRun)) /
           kBlockwiseBlock;
  }

  const ScaleWords<C> tokens_, weights_;
  int token_rows_, weight_rows_;
};

template <class C>
class BlockScales<C, true> : public Mxfp4Scales<C> {
 public:
  using Mxfp4Scales<C>::Mxfp4Scales;
};

}  // namespace g8::sm90
