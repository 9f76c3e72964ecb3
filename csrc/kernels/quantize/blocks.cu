// One scale for each run of 128 or 32 elements in a row, and for each 128x128 square of a weight.
#include "kernels/quantize/flat.cuh"

namespace g8 {
namespace quantize {

// Writes the scale of the block that starts at `column`.
template <class Scale>
__device__ __forceinline__ void store_scale(const QuantizeArgs& args, int row, int column, int block,
                                            Scale scale) {
  if (column % block != 0 || row >= args.rows || column >= args.columns) return;
  static_cast<Scale*>(args.scale.data)[row * args.scale.row_stride + column / block * args.scale.k_stride] =
      scale;
}

struct BlockwiseScales {
  static constexpr int kBlock = kBlockwiseBlock;

  __device__ __forceinline__ float reciprocal(const QuantizeArgs& args, int row, int column,
                                              const Vector& vector) const {
    const float scale = float_scale(max_over_lanes(vector.amax_bits(), kBlock / kVector), args);
    store_scale(args, row, column, kBlock, scale);
    return __frcp_rn(scale);
  }
};

struct MxScales {
  static constexpr int kBlock = kMxBlock;

  __device__ __forceinline__ float reciprocal(const QuantizeArgs& args, int row, int column,
                                              const Vector& vector) const {
    const int byte = mx_scale_byte(max_over_lanes(vector.amax_bits(), kBlock / kVector), args.floor);
    store_scale(args, row, column, kBlock, static_cast<uint8_t>(byte));
    return mx_reciprocal(byte);
  }
};

constexpr int kSquareLanes = kBlockwiseBlock / kVector;
constexpr int kSquareThreads = 256;
constexpr int kSquareRowStep = kSquareThreads / kSquareLanes;

template <class Input>
__global__ void __launch_bounds__(kSquareThreads)
    squares_kernel(const __grid_constant__ QuantizeArgs args, int slab_rows) {
  await_earlier_kernels();
  constexpr int kCount = kBlockwiseBlock / kSquareRowStep;
  const unsigned across = ceil_div(args.columns, kBlockwiseBlock),
                 down = ceil_div(slab_rows, kBlockwiseBlock);
  const int slab_start = blockIdx.x / across / down * slab_rows;
  const int first_row = blockIdx.x / across % down * kBlockwiseBlock + threadIdx.x / kSquareLanes;
  const int column = blockIdx.x % across * kBlockwiseBlock + threadIdx.x % kSquareLanes * kVector;

  Input inputs[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = first_row + i * kSquareRowStep;
    inputs[i].load(args, slab_start + row, column, row < slab_rows);
  }
  uint32_t amax = 0;
#pragma unroll
  for (const Input& input : inputs) amax = max(amax, input.activate(Activation::kNone).amax_bits());
  const float scale = float_scale(max_over_block(amax), args);
  if (threadIdx.x == 0) static_cast<float*>(args.scale.data)[blockIdx.x] = scale;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = first_row + i * kSquareRowStep;
    const uint4 data = inputs[i].activate(Activation::kNone).to_e4m3(__frcp_rn(scale));
    if (row < slab_rows) store_fp8_vector(args.data, slab_start + row, column, args.columns, data);
  }
}

}  // namespace quantize

void quantize_blockwise(const QuantizeArgs& args, cudaStream_t stream) {
  quantize::launch_flat(args, quantize::BlockwiseScales{}, stream);
}

void quantize_mx(const QuantizeArgs& args, cudaStream_t stream) {
  quantize::launch_flat(args, quantize::MxScales{}, stream);
}

void quantize_squares(const QuantizeArgs& args, int slabs, cudaStream_t stream) {
  using namespace quantize;
  const int slab_rows = args.rows / slabs;
  const int64_t squares =
      int64_t{slabs} * ceil_div(slab_rows, kBlockwiseBlock) * ceil_div(args.columns, kBlockwiseBlock);
  dispatch_element(args.dtype, [&](auto element) {
    launch(squares_kernel<Input<decltype(element), false>>, {squares, kSquareThreads}, stream, args,
           slab_rows);
  });
}

}  // namespace g8
