// One scale for a whole tensor, or for each group of a weight. The maximum needs a pass of its own.
#include <algorithm>

#include "kernels/groups.cuh"
#include "kernels/layout.h"
#include "kernels/quantize/flat.cuh"

namespace g8 {
namespace quantize {

constexpr int kAmaxThreads = 256;
constexpr int kAmaxBlocksPerSm = 8;

// Raises each slab's scale entry, which starts at zero, to the bits of its maximum.
template <class Input>
__global__ void __launch_bounds__(kAmaxThreads)
    amax_kernel(const __grid_constant__ QuantizeArgs args, const __grid_constant__ GroupsView groups,
                int slab_rows, unsigned blocks_per_slab) {
  await_earlier_kernels();
  const UsedRows used(groups);
  const int slab = blockIdx.x / blocks_per_slab;
  const unsigned row_vectors = ceil_div(args.columns, kVector);
  const uint64_t end = uint64_t{row_vectors} * slab_rows;
  uint32_t amax = 0;
  for (uint64_t index = blockIdx.x % blocks_per_slab * kAmaxThreads + threadIdx.x; index < end;
       index += blocks_per_slab * kAmaxThreads) {
    const int row = slab * slab_rows + index / row_vectors;
    Input input;
    input.load(args, row, index % row_vectors * kVector, used.contains(row));
    amax = max(amax, input.activate(args.activation).amax_bits());
  }
  amax = max_over_block(amax);
  if (threadIdx.x == 0) atomicMax(static_cast<uint32_t*>(args.scale.data) + slab, amax);
}

__global__ void amax_to_scale_kernel(const __grid_constant__ QuantizeArgs args, int slabs) {
  await_earlier_kernels();
  const int slab = blockIdx.x * blockDim.x + threadIdx.x;
  float* scales = static_cast<float*>(args.scale.data);
  if (slab < slabs) scales[slab] = float_scale(__float_as_uint(scales[slab]), args);
}

struct SlabScales {
  static constexpr int kBlock = kVector;
  unsigned slab_rows;

  __device__ __forceinline__ float reciprocal(const QuantizeArgs& args, int row, int, const Vector&) const {
    return __frcp_rn(static_cast<const float*>(args.scale.data)[min(row, args.rows - 1) / slab_rows]);
  }
};

}  // namespace quantize

void quantize_slabs(const QuantizeArgs& args, int slabs, const GroupsView& groups, int sm_count,
                    cudaStream_t stream) {
  using namespace quantize;
  const int slab_rows = args.rows / slabs;
  const int64_t slab_vectors = int64_t{slab_rows} * ceil_div(args.columns, kVector);
  const unsigned blocks_per_slab =
      std::min<int64_t>(ceil_div(slab_vectors, kAmaxThreads), ceil_div(sm_count * kAmaxBlocksPerSm, slabs));
  clear_words(args.scale.data, slabs, stream);
  dispatch_input(args, [&](auto input) {
    launch(amax_kernel<decltype(input)>, {blocks_per_slab * slabs, kAmaxThreads}, stream, args, groups,
           slab_rows, blocks_per_slab);
  });
  launch(amax_to_scale_kernel, {ceil_div(slabs, kAmaxThreads), kAmaxThreads}, stream, args, slabs);
  launch_flat(args, SlabScales{static_cast<unsigned>(slab_rows)}, stream);
}

}  // namespace g8
