// One scale a row. A row waits in registers between finding its maximum and scaling it.
#include <algorithm>

#include "kernels/fp8_rows.cuh"
#include "kernels/quantize/vectors.cuh"

namespace g8 {
namespace quantize {

constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 512;

// blockDim.x threads share a row. A row too long for their registers is read again, from L2.
template <class Input, bool kFoldMx, bool kLong>
__global__ void __launch_bounds__(kMaxThreads, 1) rows_kernel(const __grid_constant__ QuantizeArgs args) {
  await_earlier_kernels();
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  const int step = blockDim.x * kVector, span = step * kVectorsPerThread;
  const int spans = kLong ? ceil_div(args.columns, span) : 1;
  const auto column = [&](int index, int i) { return index * span + i * step + threadIdx.x * kVector; };

  Vector vectors[kVectorsPerThread];
  uint32_t vector_amax[kVectorsPerThread];
  const auto read_span = [&](int index) {
    Input inputs[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) inputs[i].load(args, row, column(index, i), row < args.rows);
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      vectors[i] = inputs[i].activate(args.activation);
      vector_amax[i] = vectors[i].amax_bits();
    }
  };

  uint32_t amax = 0;
#pragma unroll 1
  for (int index = spans - 1; index >= 0; --index) {
    read_span(index);
#pragma unroll
    for (uint32_t bits : vector_amax) amax = max(amax, bits);
  }
  amax = blockDim.x > kWarp ? max_over_block(amax) : max_over_lanes(amax, blockDim.x);
  const int row_byte = mx_scale_byte(amax, args.floor);
  const float scale = kFoldMx ? folded_scale(row_byte) : float_scale(amax, args);
  if (threadIdx.x == 0 && row < args.rows) static_cast<float*>(args.scale.data)[row] = scale;

#pragma unroll 1
  for (int index = 0; index < spans; ++index) {
    if (index > 0) read_span(index);
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      uint4 data;
      if constexpr (kFoldMx) {
        const int byte = mx_scale_byte(max_over_lanes(vector_amax[i], kMxBlock / kVector), args.floor);
        data = fold_vector(vectors[i].to_e4m3(mx_reciprocal(byte)), byte, row_byte);
      } else {
        data = vectors[i].to_e4m3(__frcp_rn(scale));
      }
      if (row < args.rows) store_fp8_vector(args.data, row, column(index, i), args.columns, data);
    }
  }
}

}  // namespace quantize

void quantize_rows(const QuantizeArgs& args, bool fold_mx, cudaStream_t stream) {
  using namespace quantize;
  const int wanted = ceil_div(args.columns, kVector * kVectorsPerThread);
  const bool is_long = wanted > kMaxThreads;
  int lanes = kMxBlock / kVector;
  while (lanes < std::min(wanted, kWarp)) lanes *= 2;
  if (wanted > kWarp) lanes = is_long ? kMaxThreads / 2 : round_up(wanted, kWarp);
  const int rows_per_block = lanes > kWarp ? 1 : kMinThreads / lanes;
  dispatch_input(args, [&](auto input) {
    using In = decltype(input);
    const auto kernel = is_long ? (fold_mx ? rows_kernel<In, true, true> : rows_kernel<In, false, true>)
                                : (fold_mx ? rows_kernel<In, true, false> : rows_kernel<In, false, false>);
    launch(kernel, {ceil_div(args.rows, rows_per_block), dim3(lanes, rows_per_block)}, stream, args);
  });
}

}  // namespace g8
