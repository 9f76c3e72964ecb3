// Asking L2 for the part of a 16-bit total that a tile's weight gradient will be added to.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/sm90/config.cuh"

namespace g8::sm90 {

// A warp calls this once the tile's last stage is on its way. Any sooner, and L2 drops the total before its
// use.
template <class C>
__device__ __forceinline__ void prefetch_total(const Params& params, const Tile& tile) {
  if (params.stores_boxes && cute::elect_one_sync()) {
#pragma unroll 1
    for (int row = 0; row < tile.rows; row += kStoreBoxRows) {
#pragma unroll
      for (int feature = 0; feature < C::kFeatures; feature += kMmaRows)
        cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&params.out_map, tile.feature + feature, tile.row + row);
    }
  }
  __syncwarp();
}

}  // namespace g8::sm90
