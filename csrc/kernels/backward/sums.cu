// Column sums within each group, added in a fixed order.
#include "kernels/backward.h"
#include "kernels/elements.cuh"
#include "kernels/launch.cuh"

namespace g8 {
namespace backward {

constexpr int kLaneColumns = 8;
constexpr int kSumLanes = 2;
constexpr int kSumColumns = kLaneColumns * kSumLanes;
constexpr int kSumRows = 256;

template <class Element>
__global__ void __launch_bounds__(kSumLanes* kSumRows)
    sums_kernel(const __grid_constant__ FloatRows x, const GroupSpan* spans, float* sums) {
  __shared__ float partial[kSumRows][kSumColumns + 1];
  await_earlier_kernels();
  const GroupSpan span = spans[blockIdx.y];
  const int first = threadIdx.x * kLaneColumns, column = blockIdx.x * kSumColumns + first;
  float own[kLaneColumns] = {};
#pragma unroll 4
  for (int row = threadIdx.y; row < span.rows; row += kSumRows) {
    Elements<Element, kLaneColumns> values;
    values.load(
        static_cast<const Element*>(x.rows.data) + (span.first_row + row) * x.rows.row_stride + column,
        x.columns - column);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) own[i] += values[i];
  }
  for (int holders = kSumRows / 2; holders > 0; holders /= 2) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      if (threadIdx.y >= holders && threadIdx.y < 2 * holders) partial[threadIdx.y][first + i] = own[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      if (threadIdx.y < holders) own[i] += partial[threadIdx.y + holders][first + i];
    }
  }
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    if (threadIdx.y > 0 || column + i >= x.columns) return;
    sums[int64_t{blockIdx.y} * x.columns + column + i] = span.rows < 0 ? NAN : own[i];
  }
}

}  // namespace backward

void sum_groups(const FloatRows& x, const GroupSpan* spans, int groups, float* sums, cudaStream_t stream) {
  using namespace backward;
  LaunchShape shape{ceil_div(x.columns, kSumColumns), dim3(kSumLanes, kSumRows)};
  shape.groups = groups;
  dispatch_element(
      x.dtype, [&](auto element) { launch(sums_kernel<decltype(element)>, shape, stream, x, spans, sums); });
}

}  // namespace g8
