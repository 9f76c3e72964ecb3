// One scale a row for a trainable weight, noting each column's maximum on the way. That spares the backward
// pass, which scales by column, one of its two reads of the weight.
#include <algorithm>

#include "kernels/common/fp8_rows.cuh"
#include "kernels/layout/layout.h"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace quantize {

constexpr int kWeightThreads = kMaxAmaxColumns / (kVector * kVectorsPerThread);
// Many waves of blocks are faster, until so many share a slab that their atomics queue.
constexpr int kFewestWaves = 4, kMostWaves = 16, kMostSlabBlocks = 256;
constexpr int kMinRunRows = 8;
constexpr int kStagedWarpWords = kWarp * (kVector + 1);

// Goes through shared memory, so that a warp's atomics fall on adjacent words.
__device__ __forceinline__ void raise_maxima(const Vector& own, uint32_t* staged, uint32_t* maxima,
                                             int columns) {
  const int lane = threadIdx.x % kWarp;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kVector; ++i) staged[lane * (kVector + 1) + i] = __float_as_uint(own.values[i]);
  __syncwarp();
  for (int column = lane; column < min(columns, kWarp * kVector); column += kWarp) {
    atomicMax(maxima + column, staged[column + column / kVector]);
  }
}

// A block takes a run of one slab's rows, with `lanes` threads to a row. It is one warp if those are fewer.
template <class Input, bool kFoldMx>
__global__ void __launch_bounds__(kWeightThreads, 1)
    weight_rows_kernel(const __grid_constant__ QuantizeArgs args, int slab_rows, int run_rows, int lanes,
                       uint32_t* column_amax) {
  extern __shared__ uint32_t staged[];
  pdl_wait();
  const int first = blockIdx.y * slab_rows + blockIdx.x * run_rows;
  const int end = min(first + run_rows, (blockIdx.y + 1) * slab_rows);
  const int rows_at_once = blockDim.x / lanes, own_row = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  const auto column = [&](int i) { return (i * lanes + lane) * kVector; };
  Input next[kVectorsPerThread];
  const auto fetch = [&](int row) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) next[i].load(args, row, column(i), row < end);
  };

  Vector maxima[kVectorsPerThread] = {};
  fetch(first + own_row);
#pragma unroll 1
  for (int row = first + own_row; row - own_row < end; row += rows_at_once) {
    Vector vectors[kVectorsPerThread];
    uint32_t vector_amax[kVectorsPerThread], amax = 0;
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) vectors[i] = next[i].widen();
    fetch(row + rows_at_once);
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      vector_amax[i] = vectors[i].amax_bits();
      amax = max(amax, vector_amax[i]);
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        maxima[i].values[j] = max_or_nan(maxima[i].values[j], fabsf(vectors[i].values[j]));
      }
    }
    const RowScale<kFoldMx> scale(lanes > kWarp ? max_over_block(amax) : max_over_lanes(amax, lanes), args);
    __syncthreads();  // the next row's reduction reuses the same shared memory
    if (lane == 0 && row < end) static_cast<float*>(args.scale.data)[row] = scale.value;
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint4 data = scale.encode(vectors[i], vector_amax[i]);
      if (row < end) store_fp8_vector(args.data, row, column(i), args.columns, data);
    }
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
#pragma unroll 1
    for (int distance = lanes; distance < kWarp; distance *= 2)
      maxima[i].apply([&](float x) { return max_or_nan(x, __shfl_xor_sync(kAllLanes, x, distance)); });
    const int warp_start = column(i) - lane % kWarp * kVector;
    raise_maxima(maxima[i], staged + threadIdx.x / kWarp * kStagedWarpWords,
                 column_amax + int64_t{blockIdx.y} * args.columns + warp_start,
                 min(args.columns - warp_start, lanes * kVector));
  }
}

}  // namespace quantize

void quantize_weight_rows(const QuantizeArgs& args, int slabs, bool fold_mx, uint32_t* column_amax,
                          int sm_count, cudaStream_t stream) {
  using namespace quantize;
  const int lanes = row_lanes(args.columns, kVectorsPerThread), threads = std::max(lanes, kWarp);
  const int slab_rows = args.groups.rows / slabs;
  const int in_one_wave = ceil_div(args.groups.rows, sm_count * (kWeightThreads / threads));
  const int run_rows = std::max(kMinRunRows * (threads / lanes),
                                std::clamp(slab_rows / kMostSlabBlocks, ceil_div(in_one_wave, kMostWaves),
                                           ceil_div(in_one_wave, kFewestWaves)));
  LaunchShape shape{ceil_div(slab_rows, run_rows), dim3(threads), threads / kWarp * kStagedWarpWords * 4};
  shape.groups = slabs;
  clear_words(column_amax, int64_t{slabs} * args.columns, stream);
  dispatch_element(args.dtype, [&](auto element) {
    using In = Input<decltype(element), false>;
    launch(fold_mx ? weight_rows_kernel<In, true> : weight_rows_kernel<In, false>, shape, stream, args,
           slab_rows, run_rows, lanes, column_amax);
  });
}

}  // namespace g8
