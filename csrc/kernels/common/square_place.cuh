// Where a block works when a grid covers each group with tiles that are 128 rows high.
#pragma once

#include "kernels/common/groups.cuh"

namespace g8 {

struct SquarePlace {
  int group;
  GroupExtent extent;
  int first_row;  // within the group; the tile is idle if that is past its end
  int across;     // the tiles to its left

  // The grid is `down` tiles high. Gathered rows are each read several times, and `goes_down` takes a column
  // of tiles at a time, which keeps them in L2. Whole warps construct this.
  __device__ __forceinline__ SquarePlace(const GroupExtent* extents, int groups, unsigned down,
                                         unsigned block, bool goes_down) {
    const unsigned width = gridDim.x / down;
    const int square = goes_down ? block % down : block / width;
    across = goes_down ? block / down : block % width;
    group = group_of_square(extents, groups, square);
    extent = extents[group];
    first_row = (square - extent.first_square) * kBlockwiseBlock;
  }

  // Reorders a grid that goes across, so that a group's tiles of the same columns have consecutive blocks.
  __device__ __forceinline__ void go_down_within_group(unsigned width) {
    const unsigned index = first_row / kBlockwiseBlock * width + across;
    across = index / group_squares(), first_row = index % group_squares() * kBlockwiseBlock;
  }

  __device__ int group_squares() const { return ceil_div(extent.rows, kBlockwiseBlock); }
  // From the tile's first to the group's last.
  __device__ int rows() const { return extent.rows - first_row; }
  __device__ int row(int offset) const { return extent.first_row + first_row + offset; }
  // Where the tile's first row lies along a transposed copy.
  __device__ int transposed_column() const { return extent.first_column + first_row; }
};

// Takes the last tile first: what the kernel before this one read or wrote last is still in L2.
__device__ __forceinline__ unsigned block_from_the_end() { return gridDim.x - 1 - blockIdx.x; }

}  // namespace g8
