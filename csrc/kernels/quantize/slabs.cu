// One scale for a whole tensor, or for each group of a weight. The maximum needs a pass of its own.
#include <algorithm>

#include "kernels/layout/layout.h"
#include "kernels/quantize/flat.cuh"

namespace g8 {
namespace quantize {

constexpr int kAmaxThreads = 256;
constexpr int kAmaxBlocksPerSm = 8;

// Raises each scale entry, which starts at zero, to the bits of its maximum.
template <class Input>
__global__ void __launch_bounds__(kAmaxThreads)
    amax_kernel(const __grid_constant__ QuantizeArgs args, const __grid_constant__ UsedRows rows,
                bool each_slab) {
  const RowRange used = rows.wait();
  const unsigned row_vectors = ceil_div(args.columns, kVector);
  const unsigned first = blockIdx.x * kAmaxThreads + threadIdx.x, step = gridDim.x * kAmaxThreads;
  const unsigned row_step = step / row_vectors, vector_step = step % row_vectors;
  uint32_t amax = 0;
  for (unsigned row = first / row_vectors, vector = first % row_vectors; row < used.count; row += row_step) {
    Input input;
    input.load(args, used.first + row, vector * kVector, true);
    amax = max(amax, input.activate(args.activation).amax_bits());
    vector += vector_step;
    if (vector >= row_vectors) vector -= row_vectors, ++row;
  }
  amax = max_over_block(amax);
  if (threadIdx.x == 0)
    atomicMax(static_cast<uint32_t*>(args.scale.data) + (each_slab ? blockIdx.y : 0), amax);
}

__global__ void amax_to_scale_kernel(const __grid_constant__ QuantizeArgs args, int count) {
  pdl_wait();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  float* scales = static_cast<float*>(args.scale.data);
  if (index < count) scales[index] = float_scale(__float_as_uint(scales[index]), args);
}

struct KnownScale {
  static constexpr int kBlock = kVector;
  bool each_slab;

  __device__ __forceinline__ float operator()(const QuantizeArgs& args, int, int, const Vector&) const {
    return __frcp_rn(static_cast<const float*>(args.scale.data)[each_slab ? blockIdx.y : 0]);
  }
};

}  // namespace quantize

void amax_to_scales(const QuantizeArgs& args, int count, cudaStream_t stream) {
  using namespace quantize;
  launch(amax_to_scale_kernel, {ceil_div(count, kAmaxThreads), kAmaxThreads}, stream, args, count);
}

void quantize_slabs(const QuantizeArgs& args, bool each_slab, int sm_count, cudaStream_t stream) {
  using namespace quantize;
  const UsedRows rows(args.groups);
  const int scales = each_slab ? args.groups.count : 1;
  const int64_t slab_vectors = int64_t{rows.slab_rows()} * ceil_div(args.columns, kVector);
  LaunchShape shape = rows.launch_shape(ceil_div(slab_vectors, kAmaxThreads), kAmaxThreads);
  shape.blocks = std::min<int64_t>(shape.blocks, ceil_div(sm_count * kAmaxBlocksPerSm, shape.groups));
  clear_words(args.scale.data, scales, stream);
  dispatch_input(
      args, [&](auto input) { launch(amax_kernel<decltype(input)>, shape, stream, args, rows, each_slab); });
  amax_to_scales(args, scales, stream);
  launch_flat(args, KnownScale{each_slab}, stream);
}

}  // namespace g8
