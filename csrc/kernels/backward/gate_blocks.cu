// The gradient of a gate under the blockwise recipe, quantized for dgrad and both wgrads without a trip
// through global memory. A block stages three squares, and replaces each with a result of the same size.
#include "kernels/backward/backward.h"
#include "kernels/backward/derivatives.cuh"
#include "kernels/quantize/block_columns.cuh"

namespace g8 {
namespace backward {

constexpr int kRowLanes = kBlockwiseBlock / kVector;

struct GateSquares {
  StagedTile hidden[2];  // gate and up, or 256 interleaved columns; then their gradients
  StagedTile grad;       // then the activation's result
  float weights[StagedTile::kRows];
};

// The 16 bfloat16 elements from `column` on of a staged row.
struct StagedRun {
  StagedTile& tile;
  int row;
  int column;

  __device__ __forceinline__ uint4& half(int index) const { return tile.vector(row, column / 8 + index); }

  __device__ __forceinline__ Elements<__nv_bfloat16, kVector> read() const {
    Elements<__nv_bfloat16, kVector> elements;
    elements.set_vector(0, half(0)), elements.set_vector(1, half(1));
    return elements;
  }

  // Gives the values as they were rounded.
  __device__ __forceinline__ Vector write(const Vector& vector) const {
    Elements<__nv_bfloat16, kVector> elements;
#pragma unroll
    for (int i = 0; i < 2; ++i) elements.set_vector(i, half(i) = vector.to_bfloat16(i));
    return Vector::of(elements);
  }
};

// The first column of hidden[part], in the activation's input.
__device__ __forceinline__ int hidden_column(const GateBlocksArgs& args, const SquarePlace& place, int part) {
  return args.activation.gate == GateLayout::kInterleaved
             ? (2 * place.across + part) * kBlockwiseBlock
             : place.across * kBlockwiseBlock + part * args.columns;
}

// Eight lanes share a row. They write its blocks for dgrad, and its share of the routing weight's gradient.
__device__ __forceinline__ void differentiate_staged_row(const GateBlocksArgs& args, const SquarePlace& place,
                                                         GateSquares& squares, int row) {
  const int lane = threadIdx.x % kRowLanes;
  const bool alternates = args.activation.gate == GateLayout::kInterleaved, exists = row < place.rows();
  const auto square_of = [&](int part) { return alternates ? 2 * lane / kRowLanes : part; };
  const auto run_of = [&](int part) {
    return StagedRun{squares.hidden[square_of(part)], row,
                     (alternates ? 2 * lane % kRowLanes + part : lane) * kVector};
  };
  const StagedRun grad{squares.grad, row, lane * kVector};
  const Derivatives<true> own(Input<__nv_bfloat16, true>(run_of(0).read(), run_of(1).read()), grad.read(),
                              squares.weights[row], args.activation, clamps(args.activation));
  grad.write(own.activated);
  const Vector rounded[] = {run_of(0).write(alternates ? own.interleaved(0) : own.grads[0]),
                            run_of(1).write(alternates ? own.interleaved(1) : own.grads[1])};

  if (args.weights) {
    float dot = own.dot;
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2)
      dot += __shfl_xor_sync(kAllLanes, dot, distance);
    if (exists && lane == 0) {
      const int slot = args.slot_of_row ? args.slot_of_row[place.row(row)] : place.row(row);
      args.weight_grads[place.across * args.slots + slot] = dot;
    }
  }
  const auto& [data, scales] = args.hidden_grad;
  if (!data.data) return;
  const uint32_t maxima[] = {rounded[0].amax_bits(), rounded[1].amax_bits()};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const uint32_t amax = alternates ? max(maxima[0], maxima[1]) : maxima[part];
    const float scale = float_scale(max_over_lanes(amax, alternates ? kRowLanes / 2 : kRowLanes));
    if (!exists) continue;
    const int column = hidden_column(args, place, square_of(part)) + run_of(part).column;
    const int64_t index = place.row(row);
    *reinterpret_cast<uint4*>(static_cast<uint8_t*>(data.data) + index * data.row_stride + column) =
        rounded[part].to_e4m3(__frcp_rn(scale));
    if (column % kBlockwiseBlock == 0)
      static_cast<float*>(
          scales.data)[index * scales.row_stride + column / kBlockwiseBlock * scales.k_stride] = scale;
  }
}

__global__ void __launch_bounds__(StagedTile::kThreads, 2)
    gate_blocks_kernel(const __grid_constant__ GateBlocksArgs args) {
  extern __shared__ uint4 shared[];
  GateSquares& squares = *reinterpret_cast<GateSquares*>(shared);
  pdl_wait();
  const SquarePlace place(args.extents, args.groups, args.squares, block_from_the_end(), false);
  if (place.rows() <= 0) return;
  const int first_column = place.across * kBlockwiseBlock;
#pragma unroll
  for (int part = 0; part < 2; ++part)
    squares.hidden[part].load<__nv_bfloat16>(args.hidden, nullptr, place, hidden_column(args, place, part),
                                             2 * args.columns);
  squares.grad.load<__nv_bfloat16>(args.grad, nullptr, place, first_column, args.columns);
  if (const int row = threadIdx.x; row < StagedTile::kRows) {
    const bool has_weight = args.weights && row < place.rows();
    const int slot = has_weight && args.slot_of_row ? args.slot_of_row[place.row(row)] : place.row(row);
    squares.weights[row] = has_weight ? load_float(args.weights, args.weight_dtype, slot) : 1.0f;
  }
  StagedTile::wait();

#pragma unroll 1
  for (int row = threadIdx.x / kRowLanes; row < StagedTile::kRows; row += StagedTile::kThreads / kRowLanes)
    differentiate_staged_row(args, place, squares, row);
  __syncthreads();

#pragma unroll
  for (int part = 0; part < 2; ++part)
    quantize_columns(squares.hidden[part], place, hidden_column(args, place, part), 2 * args.columns,
                     args.transposed_hidden_grad);
  quantize_columns(squares.grad, place, first_column, args.columns, args.transposed_activated);
}

}  // namespace backward

void gate_backward_blockwise(const GateBlocksArgs& args, cudaStream_t stream) {
  using namespace backward;
  allow_all_shared_memory<gate_blocks_kernel>();
  const int64_t blocks = int64_t{args.squares} * (args.columns / kBlockwiseBlock);
  launch(gate_blocks_kernel, {blocks, StagedTile::kThreads, sizeof(GateSquares)}, stream, args);
}

}  // namespace g8
