// MX data to rowwise, one warp a row.
#include "kernels/common/fp8_rows.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace quantize {

constexpr int kFoldRowsPerBlock = 4;
constexpr int kFoldLoadsInFlight = 4;
constexpr int kFoldBlocksPerSm = 8;  // left to choose, nvcc 12.9 fits more on sm_120 by spilling

__global__ void __launch_bounds__(kFoldRowsPerBlock* kWarp, kFoldBlocksPerSm)
    fold_kernel(const __grid_constant__ FoldArgs args) {
  pdl_wait();
  const int row = blockIdx.x * kFoldRowsPerBlock + threadIdx.y;
  if (row >= args.rows) return;
  const uint8_t* scales = static_cast<const uint8_t*>(args.scale.data) + row * args.scale.row_stride;
  uint32_t row_byte = 0;
#pragma unroll 4
  for (int block = threadIdx.x; block < ceil_div(args.columns, kMxBlock); block += kWarp) {
    row_byte = max(row_byte, scales[block * args.scale.k_stride]);
  }
  row_byte = max_over_lanes(row_byte, kWarp);
  if (threadIdx.x == 0) args.row_scales[row] = folded_scale(row_byte);

  constexpr int kStep = kWarp * kVector;
  for (int first = threadIdx.x * kVector; first < args.columns; first += kFoldLoadsInFlight * kStep) {
    uint4 data[kFoldLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kFoldLoadsInFlight; ++i) {
      data[i] = load_fp8_vector(args.data, row, first + i * kStep, args.columns);
    }
#pragma unroll
    for (int i = 0; i < kFoldLoadsInFlight; ++i) {
      const int column = first + i * kStep;
      if (column >= args.columns) break;
      const int block_byte = scales[column / kMxBlock * args.scale.k_stride];
      store_fp8_vector(args.folded, row, column, args.columns, fold_vector(data[i], block_byte, row_byte));
    }
  }
}

}  // namespace quantize

void fold_mx(const FoldArgs& args, cudaStream_t stream) {
  using namespace quantize;
  launch(fold_kernel, {ceil_div(args.rows, kFoldRowsPerBlock), dim3(kWarp, kFoldRowsPerBlock)}, stream, args);
}

}  // namespace g8
