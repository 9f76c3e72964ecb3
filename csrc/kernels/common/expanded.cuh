// MXFP8 tokens as bfloat16, in the order that Hopper's MainloopId::kMxExpanded reads.
#pragma once

#include "core/sm90/kernels.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/common/views.h"

namespace g8 {

// Four lanes share a run of 64. In the GEMM, lane c gives MMA s its weights 16c + 4s to 16c + 4s + 3, where
// the MMA sees columns 2c, 2c + 1, 2c + 8 and 2c + 9. So the tokens go to those columns of step s: lane s
// gathers word s from each of the four lanes.
class ExpandedVector {
  static constexpr int kRunLanes = sm90::kExpandedK / kVectorBytes;

 public:
  // The four lanes each give their 16 elements, which are zero past the row's end, and those elements' scale.
  __device__ __forceinline__ ExpandedVector(uint4 own, unsigned scale_byte) {
    const int lane = threadIdx.x % kRunLanes;
    const unsigned run_lanes = 0xfu << threadIdx.x % kWarp / kRunLanes * kRunLanes;
    // A 4x4 transpose of words, as two exchanges.
    const auto exchange = [&](uint32_t& low, uint32_t& high, int distance) {
      const uint32_t received = __shfl_xor_sync(run_lanes, lane & distance ? low : high, distance);
      low = lane & distance ? received : low;
      high = lane & distance ? high : received;
    };
    exchange(own.x, own.y, 1);
    exchange(own.z, own.w, 1);
    exchange(own.x, own.z, 2);
    exchange(own.y, own.w, 2);
    uint32_t first_byte = scale_byte, second_byte = scale_byte;
    exchange(first_byte, second_byte, 2);

    const __nv_bfloat162 first = e8m0_to_bf16x2(first_byte), second = e8m0_to_bf16x2(second_byte);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      halves_[half] = {scaled_bf16x2(own.x >> 16 * half, first), scaled_bf16x2(own.y >> 16 * half, first),
                       scaled_bf16x2(own.z >> 16 * half, second), scaled_bf16x2(own.w >> 16 * half, second)};
    }
  }

  // Rows are padded to whole runs.
  __device__ __forceinline__ void store(const OutputView& rows, int row, int column) const {
    auto* target =
        reinterpret_cast<uint4*>(static_cast<uint16_t*>(rows.data) + row * rows.row_stride + column);
    target[0] = halves_[0], target[1] = halves_[1];
  }

 private:
  uint4 halves_[2];
};

}  // namespace g8
