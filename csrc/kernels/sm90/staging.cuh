// How a wide tile's 16-bit output leaves: each warpgroup writes it into shared memory in one go, and a warp
// of its own stores it during the next tile's MMAs.
//
// There is no room for a whole tile beside the stages, so a tall tile borrows the stage after its last.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace g8::sm90 {

// One warpgroup's share of a tile, as boxes of kStoreBoxRows tokens by kMmaRows features.
template <class T>
class Staging {
  static constexpr int kRowBytes = kMmaRows * 2;
  static constexpr int kBoxBytes = kStoreBoxRows * kRowBytes;

 public:
  static constexpr int kBoxes = T::kTokens / kStoreBoxRows;
  static constexpr int kOwnBoxes = T::kStagedTokens / kStoreBoxRows;

  // `pipeline` is at the stage that the tile borrows, if it does.
  __device__ Staging(const Pipeline<T>& pipeline, int warpgroup)
      : own_(pipeline.staging() + warpgroup * kOwnBoxes * kBoxBytes),
        borrowed_(pipeline.weights(0) + (warpgroup * (kBoxes - kOwnBoxes) - kOwnBoxes) * kBoxBytes) {
    static_assert(T::kWarpgroups * (kBoxes - kOwnBoxes) * kBoxBytes <= T::kOperandBytes,
                  "staged_tokens and one stage must hold a whole tile");
  }

  __device__ static bool borrows_stage(const Params& params, int rows) {
    return T::kStagedTokens > 0 && params.staged && rows > first_token(0, kOwnBoxes);
  }

  // Where a box lies in its tile. With tokens on the rows, each warp has two boxes in each of its runs.
  __device__ static int first_token(int warpgroup, int box) {
    if constexpr (!T::kTokensOnRows) return box * kStoreBoxRows;
    return (box / 8 * T::kWarpgroups + warpgroup) * kMmaRows + box % 8 / 2 * kStoreBoxRows;
  }
  __device__ static int first_feature(int warpgroup, int box) {
    return (T::kTokensOnRows ? box % 2 : warpgroup) * kMmaRows;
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
template <int kFirst, int kEnd, class T>
__device__ __forceinline__ void store_whole_boxes(const Params& params, const Staging<T>& staging,
                                                  const StagedTile& tile, int warpgroup) {
  if (cute::elect_one_sync()) {
#pragma unroll
    for (int box = kFirst; box < kEnd; ++box) {
      const int token = Staging<T>::first_token(warpgroup, box);
      if (token + kStoreBoxRows > tile.rows) break;
      cute::SM90_TMA_STORE_2D::copy(&params.out_map, &staging.at(box),
                                    tile.feature + Staging<T>::first_feature(warpgroup, box),
                                    tile.row + token);
    }
    cute::tma_store_arrive();
  }
  __syncwarp();
}

// A box would spill into the next group, so a group's last few rows go one vector a lane.
template <class T>
__device__ __forceinline__ void store_last_rows(const Params& params, const Staging<T>& staging,
                                                const StagedTile& tile, int warpgroup) {
  const int lane = threadIdx.x % kWarp, vector = lane % 8;
  const int rows = tile.rows % kStoreBoxRows, token = tile.rows - rows;
  const OutputView& out = params.args.out;
  const bool is_cut = lane < Staging<T>::kBoxes && rows && Staging<T>::first_token(warpgroup, lane) == token;
#pragma unroll 1
  for (unsigned boxes = __ballot_sync(kAllLanes, is_cut); boxes; boxes &= boxes - 1) {
    const int box = __ffs(boxes) - 1;
    const int feature = tile.feature + Staging<T>::first_feature(warpgroup, box) + vector * kVectorBytes / 2;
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

// Called by a warpgroup's storing warp, once for each tile.
template <class T>
__device__ __forceinline__ void drain_staging(const Params& params, Pipeline<T> pipeline, int warpgroup,
                                              uint32_t phase) {
  using Boxes = Staging<T>;
  Control<T>& control = pipeline.control();
  control.staging_full[warpgroup].wait(phase);
  cute::tma_store_fence();  // orders the consumers' writes before TMA's reads
  const StagedTile& noted = control.staged[warpgroup];
  const StagedTile tile{uniform(noted.row), uniform(noted.rows), uniform(noted.feature),
                        uniform(noted.stage)};
  pipeline.move_to(tile.stage);
  const Boxes staging(pipeline, warpgroup);
  // The borrowed stage goes first, since the loader is waiting for it.
  store_whole_boxes<Boxes::kOwnBoxes, Boxes::kBoxes>(params, staging, tile, warpgroup);
  store_last_rows(params, staging, tile, warpgroup);
  if (Boxes::borrows_stage(params, tile.rows)) {
    cute::tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int warp = 0; warp < kWarpgroup / kWarp; ++warp) pipeline.release();
  }
  store_whole_boxes<0, Boxes::kOwnBoxes>(params, staging, tile, warpgroup);
  cute::tma_store_wait<0>();
  control.staging_empty[warpgroup].arrive();
}

// Called by a warpgroup. `write` puts its share of the tile into the Staging that it is given.
template <class T, class Write>
__device__ __forceinline__ void fill_staging(const Params& params, Pipeline<T>& pipeline, const Tile& tile,
                                             int rows, int warpgroup, uint32_t phase, Write write) {
  Control<T>& control = pipeline.control();
  const bool borrows = Staging<T>::borrows_stage(params, rows);
  control.staging_empty[warpgroup].wait(phase ^ 1);
  if (borrows) pipeline.wait_full();
  write(Staging<T>(pipeline, warpgroup));
  if (threadIdx.x % kWarpgroup == 0)
    control.staged[warpgroup] = {tile.row, rows, tile.feature, pipeline.stage()};
  control.staging_full[warpgroup].arrive();
  if (borrows) pipeline.advance();
}

}  // namespace g8::sm90
