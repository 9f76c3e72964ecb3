// Quantization in which no thread waits on another warp: scales are local, or already known.
#pragma once

#include "kernels/common/fp8_rows.cuh"
#include "kernels/common/used_rows.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8::quantize {

inline constexpr int kFlatThreads = 128;

G8_HOST_DEVICE int64_t flat_units(int rows, unsigned row_vectors) {
  return ceil_div(int64_t{ceil_div(rows, kVectorsPerThread)} * row_vectors, kFlatThreads);
}

// A thread takes the same columns of adjacent rows. Rows count as whole scale blocks, so that a block's
// threads share a warp. `write(args, row, column, vector)` stores a vector; its row is -1 if it has none.
template <class Input, class Write, bool kLoops>
__global__ void __launch_bounds__(kFlatThreads)
    flat_kernel(const __grid_constant__ QuantizeArgs args, const __grid_constant__ UsedRows rows,
                const Write write, unsigned row_vectors) {
  const RowRange used = rows.wait<kLoops>();
  const auto quantize_unit = [&](unsigned unit) {
    const uint64_t index = uint64_t{unit} * kFlatThreads + threadIdx.x;
    const unsigned run = index / row_vectors;
    const int first_row = used.first + run * kVectorsPerThread;
    const int column = (static_cast<unsigned>(index) - run * row_vectors) * kVector;

    Input inputs[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      inputs[i].load(args, first_row + i, column, first_row + i < used.end());
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const int row = first_row + i < used.end() ? first_row + i : -1;
      write(args, row, column, inputs[i].activate(args.activation));
    }
  };
  rows.for_each_unit<kLoops>([&] { return flat_units(used.count, row_vectors); }, quantize_unit);
}

// Writes FP8. `scale_of` takes the same arguments, and gives the reciprocal of the vector's scale.
template <class ScaleOf>
struct WriteFp8 {
  static constexpr int kBlock = ScaleOf::kBlock;
  ScaleOf scale_of;

  __device__ __forceinline__ void operator()(const QuantizeArgs& args, int row, int column,
                                             const Vector& vector) const {
    const uint4 data = vector.to_e4m3(scale_of(args, row, column, vector));
    if (row >= 0) store_fp8_vector(args.data, row, column, args.columns, data);
  }
};

template <class Input, class Write>
void launch_flat_on(const QuantizeArgs& args, const Write& write, cudaStream_t stream) {
  const unsigned row_vectors = round_up(args.columns, Write::kBlock) / kVector;
  const UsedRows rows(args.groups);
  launch(rows.needs_loop() ? flat_kernel<Input, Write, true> : flat_kernel<Input, Write, false>,
         rows.shape_in_many_waves(flat_units(rows.slab_rows(), row_vectors), kFlatThreads), stream, args,
         rows, write, row_vectors);
}

template <class ScaleOf>
void launch_flat(const QuantizeArgs& args, const ScaleOf& scale_of, cudaStream_t stream) {
  dispatch_input(
      args, [&](auto input) { launch_flat_on<decltype(input)>(args, WriteFp8<ScaleOf>{scale_of}, stream); });
}

}  // namespace g8::quantize
