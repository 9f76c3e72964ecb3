// Moving each group of columns to where a weight gradient's kernel reads it.
#include "kernels/common/launch.cuh"
#include "kernels/layout/layout.h"

namespace g8 {
namespace layout {

constexpr int kColumnWarps = 8;

// A warp for each row of each group.
__global__ void __launch_bounds__(kColumnWarps* kWarp)
    columns_kernel(InputView source, OutputView target, int rows, const GroupExtent* extents, int alignment) {
  pdl_wait();
  const GroupExtent extent = extents[blockIdx.y];
  const int row = blockIdx.x * kColumnWarps + threadIdx.y;
  if (row >= rows || extent.rows <= 0) return;
  const uint8_t* from = static_cast<const uint8_t*>(source.data) + row * source.row_stride + extent.first_row;
  uint8_t* to = static_cast<uint8_t*>(target.data) + row * target.row_stride + extent.first_column;
  const int vectors = is_aligned(from, 0) && is_aligned(to, 0) ? extent.rows / kVectorBytes : 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < vectors; i += kWarp) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (int i = vectors * kVectorBytes + threadIdx.x; i < round_up(extent.rows, alignment); i += kWarp) {
    to[i] = i < extent.rows ? from[i] : 0;
  }
}

}  // namespace layout

void pad_columns(InputView source, OutputView target, int rows, const GroupExtent* extents, int groups,
                 int alignment, cudaStream_t stream) {
  using namespace layout;
  LaunchShape shape{ceil_div(rows, kColumnWarps), dim3(kWarp, kColumnWarps)};
  shape.groups = groups;
  launch(columns_kernel, shape, stream, source, target, rows, extents, alignment);
}

}  // namespace g8
