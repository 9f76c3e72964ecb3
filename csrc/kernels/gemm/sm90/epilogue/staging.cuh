// How a large tile's 16-bit output leaves: each warpgroup writes it into shared memory in one go, and a warp
// of its own stores it during the next tile's MMAs.
//
// There is no room for a whole tile beside the stages, so a tile of many rows borrows the stage after its
// last.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace g8::sm90 {

// Blocks that fill each other's stages must agree on this.
template <class C>
__device__ __forceinline__ bool borrows_stage(const Params& params, const Tile& tile) {
  // With tokens on the rows, a warpgroup's own boxes end within its first run.
  constexpr int kOwnRows = C::kTokensOnRows && !C::kGates ? C::kStagedTokens / 2 : C::kStagedTokens;
  return C::kStagedTokens > 0 && params.staged && (C::kSharesWeights ? tile.most_rows : tile.rows) > kOwnRows;
}

// One warpgroup's share of a tile, as boxes of kStoreBoxRows tokens by kMmaRows features.
template <class C>
class Staging {
  static constexpr int kRowBytes = kMmaRows * 2;
  static constexpr int kBoxBytes = kStoreBoxRows * kRowBytes;

 public:
  static constexpr int kBoxes = C::kTokens / kStoreBoxRows;
  static constexpr int kOwnBoxes = C::kStagedTokens / kStoreBoxRows;

  // `pipeline` is at the stage that the tile borrows, if it does.
  __device__ Staging(const Pipeline<C>& pipeline, int warpgroup)
      : own_(pipeline.staging() + warpgroup * kOwnBoxes * kBoxBytes),
        borrowed_(pipeline.weights(0) + (warpgroup * (kBoxes - kOwnBoxes) - kOwnBoxes) * kBoxBytes) {
    static_assert(C::kWarpgroups * (kBoxes - kOwnBoxes) * kBoxBytes <= C::kOperandBytes,
                  "staged_tokens and one stage must hold a whole tile");
  }

  // Where a box lies in its tile. With tokens on the rows, each warp has two boxes in each of its runs.
  __device__ static int first_token(int warpgroup, int box) {
    if constexpr (!C::kTokensOnRows) return box * kStoreBoxRows;
    return (box / 8 * C::kWarpgroups + warpgroup) * kMmaRows + box % 8 / 2 * kStoreBoxRows;
  }
  __device__ static int first_feature(int warpgroup, int box) {
    return (C::kTokensOnRows ? box % 2 : warpgroup) * kMmaRows;
  }

  __device__ __forceinline__ cute::uint128_t& at(int box, int row = 0, int vector = 0) const {
    uint8_t* start = (box < kOwnBoxes ? own_ : borrowed_) + box * kBoxBytes;
    return *reinterpret_cast<cute::uint128_t*>(start + row * kRowBytes + (vector ^ row % 8) * kVectorBytes);
  }

 private:
  uint8_t* own_;
  uint8_t* borrowed_;
};

// Starts storing those of the boxes from kFirst to kEnd that are whole, as one bulk group.
template <int kFirst, int kEnd, class C>
__device__ __forceinline__ void store_whole_boxes(const Params& params, const Staging<C>& staging,
                                                  const StagedTile& tile, int warpgroup) {
  if (cute::elect_one_sync()) {
#pragma unroll
    for (int box = kFirst; box < kEnd; ++box) {
      const int token = Staging<C>::first_token(warpgroup, box);
      if (token + kStoreBoxRows > tile.rows) break;
      const int feature = tile.feature + Staging<C>::first_feature(warpgroup, box);
      if (C::kWgrad && params.args.adds) {
        cute::SM90_TMA_REDUCE_ADD_2D::copy(&params.out_map, &staging.at(box), feature, tile.row + token);
      } else {
        cute::SM90_TMA_STORE_2D::copy(&params.out_map, &staging.at(box), feature, tile.row + token);
      }
    }
    cute::tma_store_arrive();
  }
  __syncwarp();
}

// The thread's lane, read again at each call. What is worked out from it then holds no register between
// tiles, and a storing warp has few.
__device__ __forceinline__ int fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < kWarp);
  return lane;
}

// A box would spill into the next group, so a group's last few rows go one vector a lane.
template <class C>
__device__ __forceinline__ void store_last_rows(const Params& params, const Staging<C>& staging,
                                                const StagedTile& tile, int warpgroup) {
  const int lane = fresh_lane(), vector = lane % 8;
  const int rows = tile.rows % kStoreBoxRows, token = tile.rows - rows;
  const OutputView& out = params.args.out;
  const bool is_cut = lane < Staging<C>::kBoxes && rows && Staging<C>::first_token(warpgroup, lane) == token;
#pragma unroll 1
  for (unsigned boxes = __ballot_sync(kAllLanes, is_cut); boxes; boxes &= boxes - 1) {
    const int box = __ffs(boxes) - 1;
    const int feature = tile.feature + Staging<C>::first_feature(warpgroup, box) + vector * kVectorBytes / 2;
    uint16_t* target = static_cast<uint16_t*>(out.data) + (tile.row + token) * out.row_stride + feature;
#pragma unroll
    for (int pass = 0; pass < kStoreBoxRows; pass += kWarp / 8) {
      const int row = pass + lane / 8;
      const uint4 bytes = reinterpret_cast<const uint4&>(staging.at(box, row, vector));
      if (row < rows && feature < params.args.problem.n)
        *reinterpret_cast<uint4*>(target + row * out.row_stride) = bytes;
    }
  }
}

// Stores the boxes from `first` to `end` without TMA. Each lane moves a Piece of one or two elements at a
// time.
template <class Piece, class C>
__device__ __forceinline__ void store_pieces(const Params& params, const Staging<C>& staging,
                                             const StagedTile& tile, int warpgroup, int first, int end) {
  constexpr int kElements = sizeof(Piece) / 2, kRowPieces = kMmaRows / kElements / kWarp;
  constexpr int kInFlight = 8, kRowsAtOnce = kInFlight / kRowPieces;
  const int own_element = fresh_lane() * kElements;
  const OutputView& out = params.args.out;
#pragma unroll 1
  for (int box = first; box < end; ++box) {
    const int token = Staging<C>::first_token(warpgroup, box), rows = min(tile.rows - token, kStoreBoxRows);
    const int feature = tile.feature + Staging<C>::first_feature(warpgroup, box) + own_element;
    const int features = params.args.problem.n - feature;
    uint16_t* target = static_cast<uint16_t*>(out.data) + (tile.row + token) * out.row_stride + feature;
#pragma unroll 1
    for (int row = 0; row < rows; row += kRowsAtOnce) {
      int own_byte = own_element * 2 ^ row % 8 * kVectorBytes;
      asm volatile("" : "+r"(own_byte));  // or each row's swizzle is kept in a register
      const auto* source = reinterpret_cast<const uint8_t*>(&staging.at(box)) + row * kMmaRows * 2;
      Piece pieces[kRowsAtOnce][kRowPieces];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < kRowPieces; ++j) {
          const int byte = i * kMmaRows * 2 + (own_byte ^ j * kWarp * 2 ^ i * kVectorBytes);
          pieces[i][j] = *reinterpret_cast<const Piece*>(source + byte);
        }
      }
      __syncwarp();  // keeps the loads together, or each would wait for the store before it
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i, target += out.row_stride) {
#pragma unroll
        for (int j = 0; j < kRowPieces; ++j) {
          if (row + i < rows && j * kWarp < features)
            reinterpret_cast<Piece*>(target)[j * kWarp] = pieces[i][j];
        }
      }
    }
  }
}

template <class C>
__device__ __forceinline__ void store_unaligned(const Params& params, const Staging<C>& staging,
                                                const StagedTile& tile, int warpgroup, int first, int end) {
  if constexpr (C::kStagesOddRows) {
    if (!params.stores_pairs) return store_pieces<uint16_t>(params, staging, tile, warpgroup, first, end);
  }
  store_pieces<uint32_t>(params, staging, tile, warpgroup, first, end);
}

// Called by a storing warp. It moves `pipeline` to the stage that the tile has borrowed.
template <class C>
__device__ __forceinline__ StagedTile await_staged_tile(Pipeline<C>& pipeline, int staging, uint32_t phase) {
  Control<C>& control = pipeline.control();
  control.staging_full[staging].wait(phase);
  const StagedTile& described = control.staged[staging];
  const StagedTile tile{uniform(described.row), uniform(described.rows), uniform(described.feature),
                        uniform(described.stage)};
  pipeline.move_to(tile.stage);
  return tile;
}

// Each storing warp does so in the place of one warpgroup.
template <class C>
__device__ __forceinline__ void return_borrowed_stage(const Pipeline<C>& pipeline) {
  __syncwarp();
#pragma unroll
  for (int warp = 0; warp < kWarpgroup / kWarp; ++warp) pipeline.release();
}

// Called by a warpgroup's storing warp, once for each tile.
template <class C>
__device__ __forceinline__ void drain_staging(const Params& params, Pipeline<C> pipeline, int warpgroup,
                                              uint32_t phase) {
  using Boxes = Staging<C>;
  const StagedTile tile = await_staged_tile(pipeline, warpgroup, phase);
  cute::tma_store_fence();  // orders the consumers' writes before TMA's reads
  const Boxes staging(pipeline, warpgroup);
  // The borrowed stage goes first, since the producers are waiting for it.
  if (params.stores_boxes) {
    store_whole_boxes<Boxes::kOwnBoxes, Boxes::kBoxes>(params, staging, tile, warpgroup);
    store_last_rows(params, staging, tile, warpgroup);
  } else {
    store_unaligned(params, staging, tile, warpgroup, Boxes::kOwnBoxes, Boxes::kBoxes);
  }
  if (tile.stage >= 0) {
    cute::tma_store_wait<0>();
    return_borrowed_stage(pipeline);
  }
  if (params.stores_boxes) {
    store_whole_boxes<0, Boxes::kOwnBoxes>(params, staging, tile, warpgroup);
  } else {
    store_unaligned(params, staging, tile, warpgroup, 0, Boxes::kOwnBoxes);
  }
  cute::tma_store_wait<0>();
  pipeline.control().staging_empty[warpgroup].arrive();
}

// Called by each warpgroup. `write` finds `pipeline` at the stage that the tile borrows, if it does.
template <class C, class Write>
__device__ __forceinline__ void fill_staging(const Params& params, Pipeline<C>& pipeline, const Tile& tile,
                                             int warpgroup, uint32_t phase, Write write) {
  Control<C>& control = pipeline.control();
  const int staging = C::kStagings > 1 ? warpgroup : 0;
  const bool borrows = uniform(borrows_stage<C>(params, tile));
  control.staging_empty[staging].wait(phase ^ 1);
  if (borrows) pipeline.wait_full();
  write();
  if (threadIdx.x % (C::kConsumerThreads / C::kStagings) == 0)
    control.staged[staging] = {tile.row, tile.rows, tile.feature, borrows ? pipeline.stage() : -1};
  control.staging_full[staging].arrive();
  if (borrows) pipeline.advance();
}

}  // namespace g8::sm90
