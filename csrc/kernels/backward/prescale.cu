// Moving a rowwise weight's scales into the gradient that dgrad multiplies it by.
#include <algorithm>

#include "kernels/backward/backward.h"
#include "kernels/quantize/rows.cuh"

namespace g8 {
namespace backward {

using namespace quantize;

constexpr int kPrescaleThreads = 256;
constexpr int kFewestRuns = 2048, kMaxRunSteps = 16;  // a run is the rows of one block
constexpr int kPartBytes = 4 << 20, kMaxParts = 64;   // of x

__device__ __forceinline__ bool has_values(const RowwiseWeight& weight, int64_t index, int column) {
  const auto* matrix =
      static_cast<const uint8_t*>(weight.data.data) + index / weight.rows * weight.data.group_stride;
  const uint4 bytes =
      load_fp8_vector({matrix, weight.data.row_stride}, index % weight.rows, column, weight.columns);
  return (bytes.x | bytes.y | bytes.z | bytes.w) & 0x7f7f7f7f;
}

// A row's first vector nearly always decides, so a thread reads that. Its warp searches the rest of any
// other.
__global__ void __launch_bounds__(kPrescaleThreads)
    prescales_kernel(const __grid_constant__ RowwiseWeight weight, float* factors) {
  pdl_wait();
  const int lane = threadIdx.x % kWarp;
  const int64_t index = int64_t{blockIdx.x} * kPrescaleThreads + threadIdx.x;
  const bool exists = index < int64_t{weight.groups} * weight.rows;
  bool is_zero = exists && !has_values(weight, index, 0);
  for (unsigned lanes = __ballot_sync(kAllLanes, is_zero); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    bool has_any = false;
    for (int column = lane * kVectorBytes; column < weight.columns; column += kWarp * kVectorBytes)
      has_any |= has_values(weight, index - lane + owner, column);
    if (__any_sync(kAllLanes, has_any) && lane == owner) is_zero = false;
  }
  if (!exists) return;
  const InputFactors& scales = weight.scale;
  const float scale = static_cast<const float*>(
      scales.data)[index / weight.rows * scales.group_stride + index % weight.rows * scales.row_stride];
  factors[index] = is_zero ? 0 * scale : scale;  // a scale that is not finite still spoils the result
}

template <class Element>
class PrescaledInput {
 public:
  __device__ __forceinline__ void load(const QuantizeArgs& args, int, int column, bool exists, int x_row,
                                       const float* factors) {
    input_.load(args, x_row, column, exists);
    factors_.load(factors + column, exists ? args.columns - column : 0);
  }

  __device__ __forceinline__ Vector activate(const Activation&) const {
    return input_.widen().times(factors_);
  }

 private:
  Input<Element, false> input_;
  Elements<float, kVector> factors_;
};

// Quantizes the rows from `first` to `end` of one group. Its factors stay in registers, and each row is
// loaded while the one before it is quantized.
template <class Element>
__device__ __forceinline__ void quantize_run(const QuantizeArgs& args, const int* x_row_of_row,
                                             const float* group_factors, int first, int end) {
  const auto column = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x) * kVector; };
  const auto x_row_of = [&](int row) { return row < end && x_row_of_row ? x_row_of_row[row] : row; };
  const int step = blockDim.y;
  Elements<float, kVector> factors[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i)
    factors[i].load(group_factors + column(i), args.columns - column(i));
  Input<Element, false> next[kVectorsPerThread];
  int next_x_row = x_row_of(first + threadIdx.y);
  const auto fetch = [&](int row) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) next[i].load(args, next_x_row, column(i), row < end);
    next_x_row = x_row_of(row + step);
  };
  fetch(first + threadIdx.y);
#pragma unroll 1
  for (int row = first + threadIdx.y; row - static_cast<int>(threadIdx.y) < end; row += step) {
    Vector vectors[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) vectors[i] = next[i].widen().times(factors[i]);
    fetch(row + step);
    uint32_t amax = 0;
#pragma unroll
    for (const Vector& vector : vectors) amax = max(amax, vector.amax_bits());
    const float scale =
        float_scale(blockDim.x > kWarp ? max_over_block(amax) : max_over_lanes(amax, blockDim.x));
    if (blockDim.x > kWarp) __syncthreads();
    if (row >= end) continue;
    if (threadIdx.x == 0) static_cast<float*>(args.scale.data)[row] = scale;
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      store_fp8_vector(args.data, row, column(i), args.columns, vectors[i].to_e4m3(__frcp_rn(scale)));
  }
}

// The same for rows that are too long for the registers.
template <class Element>
__device__ __forceinline__ void quantize_long_run(const QuantizeArgs& args, const int* x_row_of_row,
                                                  const float* factors, int first, int end) {
#pragma unroll 1
  for (int row = first; row < end; ++row) {
    const int x_row = x_row_of_row ? x_row_of_row[row] : row;
    quantize_row<PrescaledInput<Element>, false, true, kVectorsPerThread>(args, row, true, x_row, factors);
    __syncthreads();
  }
}

// Each group is cut into gridDim.y equal parts. The same part of every group is gathered from about the same
// rows of x, which stay in L2 while those parts run. A block has a span of the rows, and for each group that
// overlaps it, takes the same share of that group's part.
template <class Element, bool kLong>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    prescaled_rows_kernel(const __grid_constant__ QuantizeArgs args,
                          const __grid_constant__ Prescales prescales, const int* x_row_of_row,
                          unsigned span) {
  pdl_wait();
  const unsigned span_end = (blockIdx.x + 1) * span, parts = gridDim.y;
#pragma unroll 1
  for (unsigned row = span_end - span; row < span_end;) {
    const int group = prescales.group_of(row);
    const GroupExtent extent = prescales.extents[group];
    const unsigned rows = max(extent.rows, 0), part_start = blockIdx.y * ceil_div(rows, parts);
    const auto own_row = [&](unsigned of_span) -> int {
      return extent.first_row +
             min(part_start + ceil_div(min(of_span - extent.first_row, rows), parts), rows);
    };
    const int first = own_row(row), end = own_row(span_end);
    if constexpr (kLong) {
      quantize_long_run<Element>(args, x_row_of_row, prescales.of_group(group), first, end);
    } else if (first < end) {
      quantize_run<Element>(args, x_row_of_row, prescales.of_group(group), first, end);
    }
    row = group + 1 < prescales.groups ? prescales.extents[group + 1].first_row : span_end;
  }
}

}  // namespace backward

void find_prescales(const RowwiseWeight& weight, float* factors, cudaStream_t stream) {
  using namespace backward;
  const int64_t blocks = ceil_div(int64_t{weight.groups} * weight.rows, kPrescaleThreads);
  launch(prescales_kernel, {blocks, kPrescaleThreads}, stream, weight, factors);
}

void quantize_prescaled(const QuantizeArgs& args, const Prescales& prescales, const PrescaledRows& rows,
                        cudaStream_t stream) {
  using namespace backward;
  const int wanted = row_lanes(args.columns, kVectorsPerThread);
  const bool is_long = wanted > kMaxRowThreads;
  const dim3 threads = block_for_rows(is_long ? kMaxRowThreads / 2 : wanted);
  const int run = threads.y * std::clamp<int>(rows.count / (threads.y * kFewestRuns), 1, kMaxRunSteps);
  dispatch_element(args.dtype, [&](auto element) {
    using Element = decltype(element);
    const int64_t x_bytes = int64_t{rows.x_rows} * args.columns * sizeof(Element);
    const int parts =
        rows.count > rows.x_rows ? std::clamp<int64_t>(ceil_div(x_bytes, kPartBytes), 1, kMaxParts) : 1;
    LaunchShape shape{ceil_div(rows.count, run * parts), threads};
    shape.groups = parts;
    launch(is_long ? prescaled_rows_kernel<Element, true> : prescaled_rows_kernel<Element, false>, shape,
           stream, args, prescales, rows.x_row_of_row, static_cast<unsigned>(run * parts));
  });
}

}  // namespace g8
