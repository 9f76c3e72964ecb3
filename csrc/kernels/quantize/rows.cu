// One scale a row. A row waits in registers between finding its maximum and scaling it.
#include "kernels/common/fp8_rows.cuh"
#include "kernels/common/used_rows.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace quantize {

constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 512;

// blockDim.x threads share a row. A row too long for their registers is read again, from L2.
template <class Input, bool kFoldMx, bool kLong, int kVectors>
__device__ __forceinline__ void quantize_row(const QuantizeArgs& args, int row, bool exists) {
  const int step = blockDim.x * kVector, pass_columns = step * kVectors;
  const int passes = kLong ? ceil_div(args.columns, pass_columns) : 1;
  const auto column = [&](int index, int i) {
    return index * pass_columns + i * step + threadIdx.x * kVector;
  };

  Vector vectors[kVectors];
  uint32_t vector_amax[kVectors];
  const auto read_pass = [&](int index) {
    Input inputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) inputs[i].load(args, row, column(index, i), exists);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = inputs[i].activate(args.activation);
      vector_amax[i] = vectors[i].amax_bits();
    }
  };

  uint32_t amax = 0;
#pragma unroll 1
  for (int index = passes - 1; index >= 0; --index) {
    read_pass(index);
#pragma unroll
    for (uint32_t bits : vector_amax) amax = max(amax, bits);
  }
  amax = blockDim.x > kWarp ? max_over_block(amax) : max_over_lanes(amax, blockDim.x);
  const RowScale<kFoldMx> scale(amax, args);
  if (threadIdx.x == 0 && exists) static_cast<float*>(args.scale.data)[row] = scale.value;

#pragma unroll 1
  for (int index = 0; index < passes; ++index) {
    if (index > 0) read_pass(index);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 data = scale.encode(vectors[i], vector_amax[i]);
      if (exists) store_fp8_vector(args.data, row, column(index, i), args.columns, data);
    }
  }
}

template <class Input, bool kFoldMx, bool kLong, int kVectors, bool kLoops>
__global__ void __launch_bounds__(kMaxThreads, 1)
    rows_kernel(const __grid_constant__ QuantizeArgs args, const __grid_constant__ UsedRows rows) {
  const RowRange used = rows.wait<kLoops>();
  const auto quantize_unit = [&](int unit) {
    const int row = unit * blockDim.y + threadIdx.y;
    quantize_row<Input, kFoldMx, kLong, kVectors>(args, used.first + row, row < used.count);
  };
  rows.for_each_unit<kLoops>([&] { return ceil_div(static_cast<unsigned>(used.count), blockDim.y); },
                             quantize_unit);
}

template <class Input, bool kLong, int kVectors, bool kLoops>
void launch_rows(const QuantizeArgs& args, bool fold_mx, int lanes, cudaStream_t stream) {
  const int rows_per_block = lanes > kWarp ? 1 : kMinThreads / lanes;
  const UsedRows rows(args.groups);
  launch(fold_mx ? rows_kernel<Input, true, kLong, kVectors, kLoops>
                 : rows_kernel<Input, false, kLong, kVectors, kLoops>,
         rows.shape_for_whole_rows(dim3(lanes, rows_per_block)), stream, args, rows);
}

}  // namespace quantize

void quantize_rows(const QuantizeArgs& args, bool fold_mx, cudaStream_t stream) {
  using namespace quantize;
  const int lanes = row_lanes(args.columns, 2), fewer_lanes = row_lanes(args.columns, 3);
  dispatch_input(args, [&](auto input) {
    using In = decltype(input);
    if (lanes > kMaxThreads) return launch_rows<In, true, 2, true>(args, fold_mx, kMaxThreads / 2, stream);
    if (UsedRows(args.groups).needs_loop())
      return launch_rows<In, false, 2, true>(args, fold_mx, lanes, stream);
    // Idle lanes hold registers that would keep loads in flight. Three vectors fit if they are 16-bit and
    // ungated.
    if constexpr (sizeof(In) < 2 * kVector * sizeof(__half)) {
      if (fewer_lanes * 3 < lanes * 2)
        return launch_rows<In, false, 3, false>(args, fold_mx, fewer_lanes, stream);
    }
    launch_rows<In, false, 2, false>(args, fold_mx, lanes, stream);
  });
}

}  // namespace g8
