// One scale for each run of 128 or 32 elements in a row, and for each 128x128 square of a weight.
#include "kernels/quantize/flat.cuh"

namespace g8 {
namespace quantize {

// Finds the scale of a vector's block, and writes it once.
template <class BlockScale>
struct FoundScale {
  static constexpr int kBlock = BlockScale::kBlock;

  __device__ __forceinline__ float operator()(const QuantizeArgs& args, int row, int column,
                                              const Vector& vector) const {
    const BlockScale scale(vector, args);
    auto* scales = static_cast<std::decay_t<decltype(scale.stored)>*>(args.scale.data);
    if (column % kBlock == 0 && row >= 0 && column < args.columns)
      scales[row * args.scale.row_stride + column / kBlock * args.scale.k_stride] = scale.stored;
    return scale.reciprocal();
  }
};

struct WriteExpanded {
  static constexpr int kBlock = sm90::kExpandedK;

  __device__ __forceinline__ void operator()(const QuantizeArgs& args, int row, int column,
                                             const Vector& vector) const {
    const ExpandedVector expanded = expanded_mx(vector, args);
    if (row >= 0) expanded.store(args.data, row, column);
  }
};

template <class Element>
struct RoundedGate : Input<Element, true> {
  __device__ __forceinline__ Vector activate(const Activation& activation) const {
    Vector result = Input<Element, true>::activate(activation);
    round_to(Dtype::kBfloat16, result.values);
    return result;
  }
};

constexpr int kSquareLanes = kBlockwiseBlock / kVector;
constexpr int kSquareThreads = 256;
constexpr int kSquareRowStep = kSquareThreads / kSquareLanes;

template <class Input>
__global__ void __launch_bounds__(kSquareThreads)
    squares_kernel(const __grid_constant__ QuantizeArgs args, int slab_rows) {
  pdl_wait();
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
  for (const Input& input : inputs) amax = max(amax, input.widen().amax_bits());
  const float scale = float_scale(max_over_block(amax), args);
  if (threadIdx.x == 0) static_cast<float*>(args.scale.data)[blockIdx.x] = scale;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = first_row + i * kSquareRowStep;
    const uint4 data = inputs[i].widen().to_e4m3(__frcp_rn(scale));
    if (row < slab_rows) store_fp8_vector(args.data, slab_start + row, column, args.columns, data);
  }
}

}  // namespace quantize

void quantize_blockwise(const QuantizeArgs& args, cudaStream_t stream) {
  quantize::launch_flat(args, quantize::FoundScale<quantize::BlockwiseScale>{}, stream);
}

void quantize_gated_blocks(const QuantizeArgs& args, cudaStream_t stream) {
  using namespace quantize;
  dispatch_element(args.dtype, [&](auto element) {
    launch_flat_on<RoundedGate<decltype(element)>>(args, WriteFp8<FoundScale<BlockwiseScale>>{}, stream);
  });
}

void quantize_mx(const QuantizeArgs& args, cudaStream_t stream) {
  quantize::launch_flat(args, quantize::FoundScale<quantize::MxScale>{}, stream);
}

void quantize_mx_expanded(const QuantizeArgs& args, cudaStream_t stream) {
  using namespace quantize;
  dispatch_input(args, [&](auto input) { launch_flat_on<decltype(input)>(args, WriteExpanded{}, stream); });
}

void quantize_squares(const QuantizeArgs& args, cudaStream_t stream) {
  using namespace quantize;
  const int slabs = args.groups.count, slab_rows = args.groups.slab_rows();
  const int64_t squares =
      int64_t{slabs} * ceil_div(slab_rows, kBlockwiseBlock) * ceil_div(args.columns, kBlockwiseBlock);
  dispatch_element(args.dtype, [&](auto element) {
    launch(squares_kernel<Input<decltype(element), false>>, {squares, kSquareThreads}, stream, args,
           slab_rows);
  });
}

}  // namespace g8
