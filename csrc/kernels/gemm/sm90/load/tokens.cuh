// The token loaders, which bring a tile's rows of x into each stage.
//
// Both producer warps make one for each tile. For each stage, one thread of warp 0 calls start_tma, which
// brings tma_bytes(). If kCopies, every lane of both warps also calls start_copies and arrives after its
// copies.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace g8::sm90 {

// A weight gradient's groups have their own rows of the output, but all read the same rows of x.
template <class C>
__device__ __forceinline__ int first_x_row(const Params& params, const Tile& tile) {
  return tile.row - (C::kWgrad ? tile.group * params.schedule.slab_rows : 0);
}

template <class C, TokenLoader = C::kTokenLoader>
class Tokens;

// A box may take in a neighbouring group's rows, whose results are never stored. Blocks that share
// their tokens take turns at the boxes and multicast them.
template <class C>
class Tokens<C, TokenLoader::kTma> {
  static constexpr int kBoxBytes = C::kTokenBox * kSliceBytes;

 public:
  static constexpr bool kCopies = false;

  __device__ Tokens(const Params& params, const Tile& tile, int)
      : map_(params.x_map),
        boxes_(ceil_div(tile.rows, C::kTokenBox)),
        first_row_(first_x_row<C>(params, tile)) {}

  __device__ static void prefetch_descriptor(const Params& params) {
    cute::prefetch_tma_descriptor(&params.x_map);
  }
  __device__ int tma_bytes() const { return C::kTokenSlices * boxes_ * kBoxBytes; }

  __device__ __forceinline__ void start_tma(const Pipeline<C>& pipeline, int k) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    uint64_t* barrier = address_of(pipeline.full());
#pragma unroll
    for (int first_box = 0; first_box < C::kTokens / C::kTokenBox; first_box += C::kTokenSharers) {
      const int box = first_box + blockIdx.x % C::kTokenSharers;
      if (box >= boxes_) break;
#pragma unroll
      for (int slice = 0; slice < C::kTokenSlices; ++slice) {
        uint8_t* target = pipeline.tokens(slice) + box * kBoxBytes;
        const int column = k + slice * C::kTokenSliceK, row = first_row_ + box * C::kTokenBox;
        if constexpr (C::kTokenSharers > 1) {
          cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map_, barrier, (1 << C::kCluster) - 1, kHint, target,
                                                 column, row);
        } else {
          cute::SM90_TMA_LOAD_2D::copy(&map_, barrier, kHint, target, column, row);
        }
      }
    }
  }

  __device__ void start_copies(const Pipeline<C>&, int) const {}

 private:
  const CUtensorMap& map_;
  int boxes_;
  int first_row_;
};

template <class C>
class Tokens<C, TokenLoader::kLateTma> : public Tokens<C, TokenLoader::kTma> {
 public:
  using Tokens<C, TokenLoader::kTma>::Tokens;
};

// Reads each row from its token, so that an expert layer needs no sorted copy of x. Hopper's TMA cannot
// gather, so the two warps take turns at runs of 32 rows, eight lanes to a row, and swizzle as TMA would.
// Each instruction here shows in the GEMM's time.
template <class C>
class Tokens<C, TokenLoader::kGather> {
  static constexpr int kRuns = ceil_div(C::kTokens, 2 * kWarp);
  static constexpr int kRowLanes = kSliceBytes / kVectorBytes;
  static constexpr int kRowsAtOnce = kWarp / kRowLanes;
  // Whether each lane has registers for the starts of all the rows that it copies from.
  static constexpr bool kHoldsAllStarts = C::kGates;
  static_assert(C::kTokens % kWarp == 0 && C::kTokenSharers == 1 && !C::kWgrad);

 public:
  static constexpr bool kCopies = true;

  __device__ __forceinline__ Tokens(const Params& params, const Tile& tile, int warp)
      : args_(params.args), first_row_(warp * kWarp), rows_(tile.rows - first_row_) {
    // Rows past the tile's end repeat its last, so that no copy needs a test.
    uint32_t slots[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      slots[run] = max(args_.slot_of_row[max(tile.row + min(held_row(run), tile.rows - 1), 0)], 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t token = slots[run] / args_.picks;
      starts_[run][0] =
          token * static_cast<uint32_t>(args_.x.row_stride * C::kTokenElementBytes / kVectorBytes);
      if constexpr (kHoldsAllStarts) spread(starts_[run][0], starts_[run]);
      if constexpr (C::kGathersScales)
        scales_[run] = static_cast<const float*>(args_.x_scale.data) + token * args_.x_scale.row_stride;
    }
  }

  __device__ static void prefetch_descriptor(const Params&) {}
  __device__ int tma_bytes() const { return 0; }
  __device__ void start_tma(const Pipeline<C>&, int) const {}

  __device__ __forceinline__ void start_copies(const Pipeline<C>& pipeline, int k) const {
    const int vector = threadIdx.x % kRowLanes, own_row = threadIdx.x % kWarp / kRowLanes;
    const int byte = k * C::kTokenElementBytes + vector * kVectorBytes;
    const uint8_t* source = static_cast<const uint8_t*>(args_.x.data) + byte;
    const uint32_t target = cute::cast_smem_ptr_to_uint(pipeline.tokens(0)) +
                            (first_row_ + own_row) * kSliceBytes + (vector ^ own_row) * kVectorBytes;
    // Expanded rows are padded to whole slices, within which their elements have changed places.
    const int bytes_left =
        (C::kTokenElementBytes > 1 ? 2 * round_up(args_.problem.k, kExpandedK) : args_.problem.k) - byte;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run * 2 * kWarp >= rows_) break;
      // All the shuffles go first, or each copy would wait for its own.
      uint32_t shuffled[kRowLanes];
      if constexpr (!kHoldsAllStarts) spread(starts_[run][0], shuffled);
      const uint32_t* starts = kHoldsAllStarts ? starts_[run] : shuffled;
#pragma unroll
      for (int row = 0; row < kWarp; row += kRowsAtOnce) {
        const uint32_t swizzled = (target ^ row % 8 * kVectorBytes) + (run * 2 * kWarp + row) * kSliceBytes;
#pragma unroll
        for (int slice = 0; slice < C::kTokenSlices; ++slice) {
          copy_vector_async(swizzled + slice * C::kTokenSliceBytes, source + slice * kSliceBytes,
                            starts[row / kRowsAtOnce], slice * kSliceBytes < bytes_left);
        }
      }
      if constexpr (C::kGathersScales) {
        copy_word_async(cute::cast_smem_ptr_to_uint(pipeline.token_scales(0) + held_row(run)),
                        scales_[run] + unsigned(k) / kSliceBytes * args_.x_scale.k_stride, sizeof(float));
      }
    }
  }

 private:
  // The eight lanes that copy a row look up their eight rows between them.
  __device__ int held_row(int run) const {
    return first_row_ + run * 2 * kWarp + threadIdx.x % kRowLanes * kRowsAtOnce +
           threadIdx.x % kWarp / kRowLanes;
  }

  __device__ __forceinline__ static void spread(uint32_t own, uint32_t* all) {
#pragma unroll
    for (int i = 0; i < kRowLanes; ++i) all[i] = __shfl_sync(kAllLanes, own, i, kRowLanes);
  }

  const GemmArgs& args_;
  int first_row_;
  int rows_;                                                 // from first_row_ on
  uint32_t starts_[kRuns][kHoldsAllStarts ? kRowLanes : 1];  // of rows of x, in vectors
  const float* scales_[kRuns];
};

}  // namespace g8::sm90
