// One scale a row. A row waits in registers between finding its maximum and scaling it.
#include <algorithm>

#include "kernels/fp8_rows.cuh"
#include "kernels/quantize/vectors.cuh"

namespace g8 {
namespace quantize {

constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 512;

// blockDim.x threads share a row. A row too long for their registers is read again, from L2.
template <class Input, bool kFoldMx, bool kLong, int kVectors>
__global__ void __launch_bounds__(kMaxThreads, 1) rows_kernel(const __grid_constant__ QuantizeArgs args) {
  await_earlier_kernels();
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  const int step = blockDim.x * kVector, span = step * kVectors;
  const int spans = kLong ? ceil_div(args.columns, span) : 1;
  const auto column = [&](int index, int i) { return index * span + i * step + threadIdx.x * kVector; };

  Vector vectors[kVectors];
  uint32_t vector_amax[kVectors];
  const auto read_span = [&](int index) {
    Input inputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) inputs[i].load(args, row, column(index, i), row < args.rows);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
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
  const RowScale<kFoldMx> scale(amax, args);
  if (threadIdx.x == 0 && row < args.rows) static_cast<float*>(args.scale.data)[row] = scale.value;

#pragma unroll 1
  for (int index = 0; index < spans; ++index) {
    if (index > 0) read_span(index);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 data = scale.encode(vectors[i], vector_amax[i]);
      if (row < args.rows) store_fp8_vector(args.data, row, column(index, i), args.columns, data);
    }
  }
}

// Threads for one row: a power of two within a warp, or whole warps.
int row_lanes(int columns, int vectors) {
  const int wanted = ceil_div(columns, kVector * vectors);
  int lanes = kMxBlock / kVector;
  while (lanes < std::min(wanted, kWarp)) lanes *= 2;
  return wanted > kWarp ? round_up(wanted, kWarp) : lanes;
}

template <class Input, bool kLong, int kVectors>
void launch_rows(const QuantizeArgs& args, bool fold_mx, int lanes, cudaStream_t stream) {
  const int rows_per_block = lanes > kWarp ? 1 : kMinThreads / lanes;
  launch(fold_mx ? rows_kernel<Input, true, kLong, kVectors> : rows_kernel<Input, false, kLong, kVectors>,
         {ceil_div(args.rows, rows_per_block), dim3(lanes, rows_per_block)}, stream, args);
}

}  // namespace quantize

void quantize_rows(const QuantizeArgs& args, bool fold_mx, cudaStream_t stream) {
  using namespace quantize;
  const int lanes = row_lanes(args.columns, 2), fewer_lanes = row_lanes(args.columns, 3);
  dispatch_input(args, [&](auto input) {
    using In = decltype(input);
    if (lanes > kMaxThreads) return launch_rows<In, true, 2>(args, fold_mx, kMaxThreads / 2, stream);
    // Idle lanes hold registers that would keep loads in flight. Three vectors fit if they are 16-bit and
    // ungated.
    if constexpr (sizeof(In) < 2 * kVector * sizeof(__half)) {
      if (fewer_lanes * 3 < lanes * 2) return launch_rows<In, false, 3>(args, fold_mx, fewer_lanes, stream);
    }
    launch_rows<In, false, 2>(args, fold_mx, lanes, stream);
  });
}

}  // namespace g8
