// Quantization in which no thread waits on another warp: scales are local, or already known.
#pragma once

#include "kernels/fp8_rows.cuh"
#include "kernels/quantize/vectors.cuh"

namespace g8::quantize {

inline constexpr int kFlatThreads = 128;

// A thread takes the same columns of adjacent rows. Rows count as whole scale blocks, so that a block's
// threads share a warp.
template <class Input, class Scales>
__global__ void __launch_bounds__(kFlatThreads)
    flat_kernel(const __grid_constant__ QuantizeArgs args, const Scales scales, unsigned row_vectors) {
  await_earlier_kernels();
  const uint64_t index = uint64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
  const unsigned run = index / row_vectors;
  const int first_row = run * kVectorsPerThread;
  const int column = (static_cast<unsigned>(index) - run * row_vectors) * kVector;

  Input inputs[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i)
    inputs[i].load(args, first_row + i, column, first_row + i < args.rows);
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int row = first_row + i;
    const Vector vector = inputs[i].activate(args.activation);
    const uint4 data = vector.to_e4m3(scales.reciprocal(args, row, column, vector));
    if (row < args.rows) store_fp8_vector(args.data, row, column, args.columns, data);
  }
}

template <class Scales>
void launch_flat(const QuantizeArgs& args, const Scales& scales, cudaStream_t stream) {
  const unsigned row_vectors = round_up(args.columns, Scales::kBlock) / kVector;
  const int64_t threads = int64_t{ceil_div(args.rows, kVectorsPerThread)} * row_vectors;
  dispatch_input(args, [&](auto input) {
    launch(flat_kernel<decltype(input), Scales>, {ceil_div(threads, kFlatThreads), kFlatThreads}, stream,
           args, scales, row_vectors);
  });
}

}  // namespace g8::quantize
