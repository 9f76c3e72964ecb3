// MX tokens to bfloat16, for the tiles that multiply them so.
#include "kernels/common/expanded.cuh"
#include "kernels/common/fp8_rows.cuh"
#include "kernels/common/used_rows.cuh"
#include "kernels/gemm/gemm.h"

namespace g8::sm90 {

constexpr int kExpandThreads = 256;

__device__ __forceinline__ void expand_vector(const ExpandArgs& args, int row, int column) {
  const uint8_t* scales = static_cast<const uint8_t*>(args.scale.data) + row * args.scale.row_stride;
  const int block = column / kMxBlock;
  const unsigned scale_byte = block * kMxBlock < args.columns ? scales[block * args.scale.k_stride] : 0u;
  ExpandedVector(load_fp8_vector(args.x, row, column, args.columns), scale_byte)
      .store(args.expanded, row, column);
}

G8_HOST_DEVICE int64_t expand_units(int rows, unsigned row_vectors) {
  return ceil_div(int64_t{rows} * row_vectors, kExpandThreads);
}

__global__ void __launch_bounds__(kExpandThreads)
    expand_kernel(const __grid_constant__ ExpandArgs args, const __grid_constant__ UsedRows rows,
                  unsigned row_vectors) {
  const RowRange used = rows.wait();
  const auto expand_unit = [&](unsigned unit) {
    const uint64_t index = uint64_t{unit} * kExpandThreads + threadIdx.x;
    const unsigned row = index / row_vectors;
    if (row < used.count)
      expand_vector(args, used.first + row,
                    (static_cast<unsigned>(index) - row * row_vectors) * kVectorBytes);
  };
  rows.for_each_unit<true>([&] { return expand_units(used.count, row_vectors); }, expand_unit);
}

void expand_mx(const ExpandArgs& args, cudaStream_t stream) {
  const unsigned row_vectors = round_up(args.columns, kExpandedK) / kVectorBytes;
  const UsedRows rows(args.groups);
  launch(expand_kernel, rows.launch_shape(expand_units(rows.slab_rows(), row_vectors), kExpandThreads),
         stream, args, rows, row_vectors);
}

}  // namespace g8::sm90
