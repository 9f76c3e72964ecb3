// Column sums within each group, added in a fixed order. A first pass sums each run of 128 rows, so that one
// large group still fills the GPU, and a second sums each group's runs.
#include "kernels/backward/backward.h"
#include "kernels/common/elements.cuh"
#include "kernels/common/groups.cuh"

namespace g8 {
namespace backward {

constexpr int kLaneColumns = 8;
constexpr int kSumColumns = kLaneColumns * kWarp;
constexpr int kSumWarps = 8;
static_assert(kSumColumns == kSumWarps * kWarp, "a thread finishes each column");

// The block sums `rows` rows of its columns into `sums`, a whole row. If `rows` is negative, they are NaN.
template <class Element>
__device__ __forceinline__ void sum_rows(const FloatRows& x, int first_row, int rows, int first_column,
                                         float* sums) {
  __shared__ float partial[kSumWarps][kLaneColumns][kWarp + 4];
  const int column = first_column + threadIdx.x * kLaneColumns;
  const Element* source = static_cast<const Element*>(x.rows.data) + first_row * x.rows.row_stride + column;
  constexpr int kInFlight = 4;
  float own[kLaneColumns] = {};
#pragma unroll 1
  for (int first = threadIdx.y; first < rows; first += kInFlight * kSumWarps) {
    Elements<Element, kLaneColumns> values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * kSumWarps;
      values[i].load(source + row * x.rows.row_stride, row < rows ? x.columns - column : 0);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kLaneColumns; ++i)
      own[i % kLaneColumns] += values[i / kLaneColumns][i % kLaneColumns];
  }
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) partial[threadIdx.y][i][threadIdx.x] = own[i];
  __syncthreads();
  const int thread = threadIdx.y * kWarp + threadIdx.x;
  float sum = rows < 0 ? NAN : 0.0f;
#pragma unroll
  for (const auto& warp : partial) sum += warp[thread % kLaneColumns][thread / kLaneColumns];
  if (first_column + thread < x.columns) sums[first_column + thread] = sum;
}

template <class Element>
__global__ void __launch_bounds__(kSumColumns)
    run_sums_kernel(const __grid_constant__ FloatRows x, const GroupExtent* extents, int groups,
                    float* run_sums) {
  pdl_wait();
  const unsigned across = ceil_div(x.columns, kSumColumns);
  const int run = blockIdx.x / across;
  const GroupExtent extent = extents[group_of_square(extents, groups, run)];
  const int first = (run - extent.first_square) * kBlockwiseBlock;
  if (first >= extent.rows) return;
  sum_rows<Element>(x, extent.first_row + first, min(extent.rows - first, kBlockwiseBlock),
                    blockIdx.x % across * kSumColumns, run_sums + int64_t{run} * x.columns);
}

__global__ void __launch_bounds__(kSumColumns)
    group_sums_kernel(const __grid_constant__ FloatRows run_sums, const GroupExtent* extents, float* sums) {
  pdl_wait();
  const GroupExtent extent = extents[blockIdx.y];
  sum_rows<float>(run_sums, extent.first_square,
                  extent.rows < 0 ? -1 : ceil_div(extent.rows, kBlockwiseBlock), blockIdx.x * kSumColumns,
                  sums + int64_t{blockIdx.y} * run_sums.columns);
}

}  // namespace backward

void sum_groups(const FloatRows& x, const GroupExtent* extents, int groups, int squares, float* run_sums,
                float* sums, cudaStream_t stream) {
  using namespace backward;
  const int64_t across = ceil_div(x.columns, kSumColumns);
  const dim3 threads(kWarp, kSumWarps);
  dispatch_element(x.dtype, [&](auto element) {
    launch(run_sums_kernel<decltype(element)>, {across * squares, threads}, stream, x, extents, groups,
           run_sums);
  });
  LaunchShape shape{across, threads};
  shape.groups = groups;
  launch(group_sums_kernel, shape, stream, FloatRows{{run_sums, x.columns}, Dtype::kFloat32, x.columns},
         extents, sums);
}

}  // namespace g8
