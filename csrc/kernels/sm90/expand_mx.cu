// MX tokens to bfloat16, for the tiles that multiply them so.
#include <algorithm>

#include "kernels/fp8_rows.cuh"
#include "kernels/gemm.h"
#include "kernels/groups.cuh"
#include "kernels/numeric.cuh"

namespace g8 {
namespace sm90 {

constexpr int kExpandThreads = 256;
constexpr int kExpandBlocksPerSm = 32;
constexpr int kRunLanes = kExpandedDepth / kVectorBytes;

// Four lanes share a run of 64. In the GEMM, lane c gives MMA s its weights 16c + 4s to 16c + 4s + 3, where
// the MMA sees columns 2c, 2c + 1, 2c + 8 and 2c + 9. So the tokens go to those columns of step s: lane s
// gathers word s from each of the four lanes.
__global__ void __launch_bounds__(kExpandThreads)
    expand_kernel(const __grid_constant__ GemmArgs args, const OutputView expanded, unsigned row_vectors) {
  await_earlier_kernels();
  const UsedRows used(args.groups);
  const int lane = threadIdx.x % kRunLanes;
  const uint64_t end = uint64_t{row_vectors} * args.problem.m;
  for (uint64_t index = blockIdx.x * kExpandThreads + threadIdx.x; index < end;
       index += gridDim.x * kExpandThreads) {
    const unsigned row = index / row_vectors;
    const int column = (static_cast<unsigned>(index) - row * row_vectors) * kVectorBytes;
    if (!used.contains(row)) continue;

    const int run_start = column - lane * kVectorBytes;
    const uint8_t* scales = static_cast<const uint8_t*>(args.x_scale.data) + row * args.x_scale.row_stride +
                            run_start / kMxBlock * args.x_scale.k_stride;
    const unsigned bytes[] = {scales[0],
                              run_start + kMxBlock < args.problem.k ? scales[args.x_scale.k_stride] : 0u};
    uint4 own = load_fp8_vector(args.x, row, column, args.problem.k);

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
    auto* target =
        reinterpret_cast<uint4*>(static_cast<uint16_t*>(expanded.data) + row * expanded.row_stride + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      target[half] = {scaled_bf16x2(own.x >> 16 * half, first), scaled_bf16x2(own.y >> 16 * half, first),
                      scaled_bf16x2(own.z >> 16 * half, second), scaled_bf16x2(own.w >> 16 * half, second)};
    }
  }
}

}  // namespace sm90

void expand_mx(const GemmArgs& args, OutputView expanded, int sm_count, cudaStream_t stream) {
  using namespace sm90;
  const unsigned row_vectors = round_up(args.problem.k, kExpandedDepth) / kVectorBytes;
  const int64_t blocks = std::min<int64_t>(ceil_div(int64_t{args.problem.m} * row_vectors, kExpandThreads),
                                           sm_count * kExpandBlocksPerSm);
  launch(expand_kernel, {blocks, kExpandThreads}, stream, args, expanded, row_vectors);
}

}  // namespace g8
