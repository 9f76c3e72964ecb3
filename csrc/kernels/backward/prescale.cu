// Moving a rowwise weight's scales into the gradient that dgrad multiplies it by.
#include "kernels/backward/backward.h"
#include "kernels/common/used_rows.cuh"
#include "kernels/quantize/rows.cuh"

namespace g8 {
namespace backward {

using namespace quantize;

constexpr int kPrescaleThreads = 256;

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

template <class Element, bool kLong>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    prescaled_rows_kernel(const __grid_constant__ QuantizeArgs args, const __grid_constant__ UsedRows rows,
                          const __grid_constant__ Prescales prescales, const int* x_row_of_row) {
  const RowRange used = rows.wait();
  const auto quantize_unit = [&](int unit) {
    const int offset = unit * blockDim.y + threadIdx.y, row = used.first + offset;
    const bool exists = offset < used.count;
    const int x_row = exists && x_row_of_row ? x_row_of_row[row] : row;
    quantize_row<PrescaledInput<Element>, false, kLong, kVectorsPerThread>(
        args, row, exists, x_row, prescales.of_group(prescales.group_of(row)));
  };
  rows.for_each_unit<true>([&] { return ceil_div(static_cast<unsigned>(used.count), blockDim.y); },
                           quantize_unit);
}

}  // namespace backward

void find_prescales(const RowwiseWeight& weight, float* factors, cudaStream_t stream) {
  using namespace backward;
  const int64_t blocks = ceil_div(int64_t{weight.groups} * weight.rows, kPrescaleThreads);
  launch(prescales_kernel, {blocks, kPrescaleThreads}, stream, weight, factors);
}

void quantize_prescaled(const QuantizeArgs& args, const Prescales& prescales, const int* x_row_of_row,
                        cudaStream_t stream) {
  using namespace backward;
  const int wanted = row_lanes(args.columns, kVectorsPerThread);
  const bool is_long = wanted > kMaxRowThreads;
  const UsedRows rows(args.groups);
  const LaunchShape shape = rows.shape_for_whole_rows(block_for_rows(is_long ? kMaxRowThreads / 2 : wanted));
  dispatch_element(args.dtype, [&](auto element) {
    using Element = decltype(element);
    launch(is_long ? prescaled_rows_kernel<Element, true> : prescaled_rows_kernel<Element, false>, shape,
           stream, args, rows, prescales, x_row_of_row);
  });
}

}  // namespace g8
