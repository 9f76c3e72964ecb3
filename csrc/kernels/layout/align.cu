// Copying 16-bit rows so that each starts on a vector. Torch's strided copy takes twice as long.
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/layout/layout.h"

namespace g8 {
namespace layout {

constexpr int kAlignThreads = 256;
constexpr int kAlignColumns = kVectorBytes / 2;

__global__ void __launch_bounds__(kAlignThreads)
    align_kernel(const InputView source, const OutputView target, int rows, int columns) {
  pdl_wait();
  const unsigned row_vectors = ceil_div(columns, kAlignColumns);
  const uint64_t index = uint64_t{blockIdx.x} * kAlignThreads + threadIdx.x;
  const unsigned row = index / row_vectors;
  const int column = (static_cast<unsigned>(index) - row * row_vectors) * kAlignColumns;
  if (row >= rows) return;
  Elements<__half, kAlignColumns> values;
  values.load(static_cast<const __half*>(source.data) + row * source.row_stride + column, columns - column);
  *reinterpret_cast<uint4*>(static_cast<__half*>(target.data) + row * target.row_stride + column) =
      values.vector(0);
}

}  // namespace layout

void align_rows(InputView source, OutputView target, int rows, int columns, cudaStream_t stream) {
  using namespace layout;
  const int64_t vectors = int64_t{rows} * ceil_div(columns, kAlignColumns);
  launch(align_kernel, {ceil_div(vectors, kAlignThreads), kAlignThreads}, stream, source, target, rows,
         columns);
}

}  // namespace g8
