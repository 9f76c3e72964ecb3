// MX tokens to bfloat16, for the tiles that multiply them so.
#include "kernels/common/fp8_rows.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/common/used_rows.cuh"
#include "kernels/gemm/gemm.h"

namespace g8::sm90 {

constexpr int kExpandThreads = 256;
constexpr int kRunLanes = kExpandedK / kVectorBytes;

// Four lanes share a run of 64. In the GEMM, lane c gives MMA s its weights 16c + 4s to 16c + 4s + 3, where
// the MMA sees columns 2c, 2c + 1, 2c + 8 and 2c + 9. So the tokens go to those columns of step s: lane s
// gathers word s from each of the four lanes.
__device__ __forceinline__ void expand_vector(const ExpandArgs& args, int row, int column) {
  const int lane = threadIdx.x % kRunLanes;
  const int run_start = column - lane * kVectorBytes;
  const uint8_t* scales = static_cast<const uint8_t*>(args.scale.data) + row * args.scale.row_stride +
                          run_start / kMxBlock * args.scale.k_stride;
  const unsigned bytes[] = {scales[0],
                            run_start + kMxBlock < args.columns ? scales[args.scale.k_stride] : 0u};
  uint4 own = load_fp8_vector(args.x, row, column, args.columns);

  // A 4x4 transpose of words, as two exchanges.
  const unsigned run_lanes = 0xfu << threadIdx.x % kWarp / kRunLanes * kRunLanes;
  const auto exchange = [&](uint32_t& low, uint32_t& high, int distance) {
    const uint32_t received = __shfl_xor_sync(run_lanes, lane & distance ? low : high, distance);
    low = lane & distance ? received : low;
    high = lane & distance ? high : received;
  };
  exchange(own.x, own.y, 1);
  exchange(own.z, own.w, 1);
  exchange(own.x, own.z, 2);
  exchange(own.y, own.w, 2);

  const __nv_bfloat162 first = e8m0_to_bf16x2(bytes[0]), second = e8m0_to_bf16x2(bytes[1]);
  auto* target = reinterpret_cast<uint4*>(static_cast<uint16_t*>(args.expanded.data) +
                                          row * args.expanded.row_stride + column);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    target[half] = {scaled_bf16x2(own.x >> 16 * half, first), scaled_bf16x2(own.y >> 16 * half, first),
                    scaled_bf16x2(own.z >> 16 * half, second), scaled_bf16x2(own.w >> 16 * half, second)};
  }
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
