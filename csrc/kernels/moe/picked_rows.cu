// Sums and dot products of rows that an index picks: the weighted combine, the gather and their gradients.
#include "kernels/elements.cuh"
#include "kernels/launch.cuh"
#include "kernels/moe.h"

namespace g8 {
namespace moe {

constexpr int kPickThreads = 128;
constexpr int kThreadColumns = 8;
constexpr int kRowsInFlight = 4;

template <class Element>
using Run = Elements<Element, kThreadColumns>;

// A negative row reads as zeros.
template <class Element>
__device__ __forceinline__ Run<Element> load_run(const InputView& rows, int row, int column, int columns) {
  Run<Element> run;
  run.load(static_cast<const Element*>(rows.data) + row * rows.row_stride + column,
           row < 0 ? 0 : columns - column);
  return run;
}

template <class Element>
__device__ __forceinline__ void store_run(Element* target, const float (&values)[kThreadColumns], int count) {
  struct alignas(kVectorBytes) {
    Element elements[kThreadColumns];
  } run;
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) run.elements[i] = Element(values[i]);
  if (count >= kThreadColumns && is_aligned(target, 0)) {
    *reinterpret_cast<decltype(run)*>(target) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    if (i < count) target[i] = run.elements[i];
  }
}

template <class Element>
__global__ void __launch_bounds__(kPickThreads)
    sum_kernel(const __grid_constant__ PickedRows picked, const void* weights, Dtype weight_dtype,
               OutputView out, unsigned blocks_across) {
  await_earlier_kernels();
  const int64_t result = blockIdx.x / blocks_across;
  const int column = (blockIdx.x % blocks_across * blockDim.x + threadIdx.x) * kThreadColumns;
  if (column >= picked.columns) return;
  float sums[kThreadColumns] = {};
#pragma unroll 1
  for (int first = 0; first < picked.picks; first += kRowsInFlight) {
    int rows[kRowsInFlight];
    float factors[kRowsInFlight];
    Run<Element> runs[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t entry = result * picked.picks + first + i;
      const bool exists = first + i < picked.picks;
      rows[i] = exists ? picked.index[entry] : -1;
      factors[i] = exists && weights ? load_float(weights, weight_dtype, entry) : 1.0f;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i)
      runs[i] = load_run<Element>(picked.rows, rows[i], column, picked.columns);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (rows[i] < 0) continue;  // its weight may be NaN
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j) sums[j] = fmaf(runs[i][j], factors[i], sums[j]);
    }
  }
  store_run(static_cast<Element*>(out.data) + result * out.row_stride + column, sums,
            picked.columns - column);
}

// A warp for each entry of the index.
template <class Element>
__global__ void __launch_bounds__(kPickThreads)
    dot_kernel(const __grid_constant__ PickedRows picked, InputView others, float* dots) {
  await_earlier_kernels();
  const int64_t entry = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (entry >= int64_t{picked.count} * picked.picks) return;
  const int row = picked.index[entry], result = entry / picked.picks;
  float sum = 0.0f;
#pragma unroll 2
  for (int column = threadIdx.x * kThreadColumns; row >= 0 && column < picked.columns;
       column += kWarp * kThreadColumns) {
    const Run<Element> a = load_run<Element>(picked.rows, row, column, picked.columns);
    const Run<Element> b = load_run<Element>(others, result, column, picked.columns);
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) sum = fmaf(a[i], b[i], sum);
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (threadIdx.x == 0) dots[entry] = sum;
}

}  // namespace moe

void sum_picked_rows(const PickedRows& picked, const void* weights, Dtype weight_dtype, OutputView out,
                     cudaStream_t stream) {
  using namespace moe;
  const unsigned across = ceil_div(picked.columns, kPickThreads * kThreadColumns);
  const int threads = round_up(ceil_div(picked.columns, across * kThreadColumns), kWarp);
  dispatch_element(picked.dtype, [&](auto element) {
    launch(sum_kernel<decltype(element)>, {int64_t{picked.count} * across, dim3(threads)}, stream, picked,
           weights, weight_dtype, out, across);
  });
}

void dot_picked_rows(const PickedRows& picked, InputView others, float* dots, cudaStream_t stream) {
  using namespace moe;
  constexpr int kWarps = kPickThreads / kWarp;
  dispatch_element(picked.dtype, [&](auto element) {
    launch(dot_kernel<decltype(element)>,
           {ceil_div(int64_t{picked.count} * picked.picks, kWarps), dim3(kWarp, kWarps)}, stream, picked,
           others, dots);
  });
}

}  // namespace g8
