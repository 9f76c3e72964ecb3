// The two loading warps: one moves operands with TMA, the other fetches scales and biases.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/numeric.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace g8::sm90 {

// The run of K that a tile sums over.
template <class T>
__device__ __forceinline__ int2 k_range(const GemmArgs& args, const Tile& tile) {
  return T::kSumsGroups ? int2{tile.first_k, tile.first_k + tile.depth} : int2{0, args.problem.k};
}

// A weight gradient's groups have their own rows of the output, but all read the same rows of x.
template <class T>
__device__ __forceinline__ int first_x_row(const Params& params, const Tile& tile) {
  return tile.row - (T::kSumsGroups ? tile.group * params.schedule.slab_rows : 0);
}

// Called by a whole warp. A box may take in a neighbouring group's rows, whose results are never stored;
// beyond a tensor's edge TMA fills in zeros.
template <class T>
__device__ __forceinline__ void load_operands(const Params& params, Pipeline<T>& pipeline, const Tile& tile,
                                              int rank) {
  using Hint = cute::TMA::CacheHintSm90;
  constexpr int kBoxBytes = T::kTokenBox * kSliceBytes;
  constexpr auto kTokenHint = static_cast<uint64_t>(Hint::EVICT_NORMAL);
  const auto weight_hint = static_cast<uint64_t>(tile.streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  const int boxes = ceil_div(tile.rows, T::kTokenBox), first_row = first_x_row<T>(params, tile);
  const int2 range = k_range<T>(params.args, tile);

#pragma unroll 1
  for (int k = range.x; k < range.y; k += T::kDepth) {
    pipeline.wait_empty();
    if (cute::elect_one_sync()) {
      pipeline.full().arrive_and_expect_tx(T::kSlices * (T::kWeightSliceBytes + boxes * kBoxBytes));
      auto* barrier = reinterpret_cast<uint64_t*>(&pipeline.full());
#pragma unroll
      for (int slice = 0; slice < T::kSlices; ++slice) {
        cute::SM90_TMA_LOAD_3D::copy(&params.w_map, barrier, weight_hint, pipeline.weights(slice),
                                     k + slice * T::kSliceDepth, tile.feature,
                                     T::kSumsGroups ? 0 : tile.group);
      }
#pragma unroll
      for (int first_box = 0; first_box < T::kTokens / T::kTokenBox; first_box += T::kCluster) {
        const int box = first_box + rank;
        if (box >= boxes) break;
#pragma unroll
        for (int slice = 0; slice < T::kSlices; ++slice) {
          uint8_t* target = pipeline.tokens(slice) + box * kBoxBytes;
          const int column = k + slice * T::kSliceDepth, row = first_row + box * T::kTokenBox;
          if constexpr (T::kCluster > 1) {
            cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&params.x_map, barrier, (1 << T::kCluster) - 1, kTokenHint,
                                                   target, column, row);
          } else {
            cute::SM90_TMA_LOAD_2D::copy(&params.x_map, barrier, kTokenHint, target, column, row);
          }
        }
      }
    }
    __syncwarp();
    pipeline.advance();
  }
}

// Starts copying a word into shared memory, or zeroing it if `bytes` is 0.
__device__ __forceinline__ void copy_word_async(uint32_t shared_address, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address), "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Fills a slot with a tile and its bias and, where scales are per row, starts copying those. Waiting for them
// would hold up the next tile, which matters when tiles are a stage or two long.
template <class T>
__device__ __forceinline__ void load_slot(const GemmArgs& args, TileSlot<T>& slot, const Tile& tile,
                                          int lane) {
  const int features = min(T::kFeatures, args.problem.n - tile.feature);
  const auto index = [&](const InputFactors& factors, int row) {
    return tile.group * factors.group_stride + row * factors.row_stride;
  };
  if constexpr (T::kRowScaled) {
    const auto copy = [&](auto target, const InputFactors& scales, int first, int count) {
      const float* source = static_cast<const float*>(scales.data) + index(scales, first + lane);
#pragma unroll 1
      for (int i = lane; i < count; i += kWarp, source += kWarp * scales.row_stride) {
        if (T::kSumsGroups && tile.depth <= 0) {
          *target(i) = 0.0f;  // an empty group's were never written
        } else {
          copy_word_async(cute::cast_smem_ptr_to_uint(target(i)), source, sizeof(float));
        }
      }
    };
    copy([&](int i) { return slot.token_scales + token_scale_position<T>(i); }, args.x_scale, tile.row,
         tile.rows);
    copy([&](int i) { return slot.feature_scales + i; }, args.w_scale, tile.feature, features);
  }
#pragma unroll 1
  for (int i = lane; i < T::kFeatures; i += kWarp) {
    if constexpr (T::kSumsGroups) {
      slot.bias[i] = tile.depth < 0 ? NAN : 0.0f;  // bad offsets make the gradient NaN
      continue;
    }
    const bool present = args.bias.data && i < features;
    slot.bias[i] =
        present ? load_float(args.bias.data, args.bias_dtype, index(args.bias, tile.feature + i)) : 0.0f;
  }
  if (lane == 0) slot.tile = tile;
}

// One operand's scales within a tile. Each 128 of K has one word a row: a float32, or four e8m0 bytes.
template <bool kMx>
class ScaleWords {
  static constexpr int kElementBytes = kMx ? 1 : 4;

 public:
  __device__ ScaleWords(const InputFactors& scales, int group, int first_row, int k)
      : scales_(scales),
        base_(static_cast<const uint8_t*>(scales.data) +
              (group * scales.group_stride + first_row * scales.row_stride) * kElementBytes),
        row_bytes_(ceil_div(k, kMx ? kMxBlock : kBlockwiseBlock) * kElementBytes),
        whole_words_(scales.k_stride == 1 && is_aligned(base_, scales.row_stride, 4)) {}

  // cp.async fetches a whole word even to keep part of it, and a row's last may end where the tensor does.
  __device__ bool is_async(int end_word) const {
    return !kMx || (whole_words_ && (row_bytes_ % 4 == 0 || end_word * 4 <= row_bytes_));
  }

  // Copies kWords words from `first_word` of each of `rows` (at most kRows) rows to target(word, row).
  template <int kRows, int kWords, class Target>
  __device__ __forceinline__ void copy(int rows, int first_word, int lane, Target target) const {
    constexpr int kRowsPerPass = kWarp / kWords;
    const int word = lane % kWords, first_row = lane / kWords;
    const int bytes = !kMx && kWords == 1 ? 4 : max(0, min(4, row_bytes_ - (first_word + word) * 4));
    const int64_t word_offset = bytes ? (first_word + word) * 4 * scales_.k_stride : 0;
    const int64_t row_pitch = scales_.row_stride * kElementBytes;
    const uint8_t* source = base_ + first_row * row_pitch + word_offset;
    // The blockwise quantizer's order. Constant offsets spare the issue slots that the consumers need.
    if (!kMx && kWords == 1 && kRows > 1 && scales_.row_stride == 1) {
      uint32_t address = cute::cast_smem_ptr_to_uint(target(word, first_row));
      asm volatile("" : "+r"(address));  // or the compiler works it out again for each copy
#pragma unroll
      for (int row = 0; row < kRows; row += kRowsPerPass) {
        if (row < rows - first_row) copy_word_async(address + row * 4, source + row * 4, bytes);
      }
      return;
    }
    if (is_async(first_word + kWords)) {
#pragma unroll(kMx ? 4 : 1)
      for (int pass = 0; pass < ceil_div(kRows, kRowsPerPass); ++pass, source += kRowsPerPass * row_pitch) {
        const int row = first_row + pass * kRowsPerPass;
        if (row < rows) copy_word_async(cute::cast_smem_ptr_to_uint(target(word, row)), source, bytes);
      }
      return;
    }
#pragma unroll 2
    for (int row = first_row; row < rows; row += kRowsPerPass, source += kRowsPerPass * row_pitch) {
      uint32_t value = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) value |= (i < bytes ? source[i * scales_.k_stride] : 0u) << 8 * i;
      *target(word, row) = value;
    }
  }

 private:
  const InputFactors& scales_;
  const uint8_t* base_;
  int row_bytes_;
  bool whole_words_;
};

// Sends each stage's scales along with its operands.
template <class T>
__device__ __forceinline__ void load_stage_scales(const Params& params, Pipeline<T>& pipeline,
                                                  const Tile& tile, int lane) {
  constexpr bool kMx = T::kScaling == Scaling::kMx;
  constexpr int kFeatureRows = kMx || T::kSumsGroups ? T::kFeatures : 1;
  const GemmArgs& args = params.args;
  const int2 range = k_range<T>(args, tile);
  const int depth = T::kSumsGroups ? args.padded_depth : args.problem.k;
  const int feature_rows = min(kFeatureRows, args.problem.n - tile.feature);
  const ScaleWords<kMx> token_scales(args.x_scale, tile.group, first_x_row<T>(params, tile), depth);
  const ScaleWords<kMx> feature_scales(
      args.w_scale, tile.group, kFeatureRows > 1 ? tile.feature : tile.feature / kBlockwiseBlock, depth);
#pragma unroll 1
  for (int k = range.x; k < range.y; k += T::kDepth) {
    pipeline.wait_empty();
    feature_scales.template copy<kFeatureRows, T::kSlices>(
        feature_rows, k / kSliceBytes, lane,
        [&](int slice, int row) { return pipeline.feature_scales(slice) + row; });
    if constexpr (!T::kExpanded) {
      token_scales.template copy<T::kTokens, T::kSlices>(
          tile.rows, k / kSliceBytes, lane,
          [&](int slice, int row) { return pipeline.token_scales(slice) + token_scale_position<T>(row); });
    }
    const int end_word = k / kSliceBytes + T::kSlices;
    if (feature_scales.is_async(end_word) && (T::kExpanded || token_scales.is_async(end_word))) {
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&pipeline.full()));
    } else {
      wait_for_copies();
      pipeline.full().arrive();
    }
    pipeline.advance();
  }
}

}  // namespace g8::sm90
