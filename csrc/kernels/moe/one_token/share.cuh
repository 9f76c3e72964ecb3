// How the blocks share a token's layer, and what each keeps in shared memory.
//
// A unit is 8 gated columns of one pick, and so 16 of up's rows. Each block takes a run of the units. It also
// takes a run of the result's columns, in eights, from every pick's down weights. A row group is 8 weight
// rows: half of a unit, or one eight of one pick.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"
#include "kernels/moe/one_token/one_token.h"

namespace g8::one_token {

inline constexpr int kTeams = 4;  // warpgroups, which take steps in turn
inline constexpr int kTeamWarps = sm90::kWarpgroup / kWarp;
inline constexpr int kWarps = kTeams * kTeamWarps, kThreads = kWarps * kWarp;
inline constexpr int kGroupRows = 8, kUnitRows = 2 * kGroupRows;
inline constexpr int kSlice = sm90::kSliceBytes;  // of K, which the tensor cores sum by themselves
inline constexpr int kStepK = 2 * kSlice;         // of each warp's 16 rows, in one step
inline constexpr int kChunkK = kTeamWarps * kStepK;
inline constexpr int kMaxPicks = 16;
inline constexpr int kGatedLoads = 7;  // slices that each warp gathers
inline constexpr int kMaxGatedSlices = kWarps * kGatedLoads;

// The ring has a step for each team. A step is eight row groups, and each of those is two slices.
inline constexpr int kGroupSliceBytes = kGroupRows * kSlice, kGroupBytes = kGroupRows * kStepK;
inline constexpr int kStepBytes = sm90::kMmaRows * kStepK;
inline constexpr int kRingBytes = kTeams * kStepBytes;

// For dividends whose product with it is under 2^31.
struct Divisor {
  unsigned value, magic;

  G8_HOST_DEVICE static Divisor of(unsigned value) { return {value, 0x7fffffffu / value + 1}; }
  __device__ unsigned quotient(unsigned n) const { return __umulhi(2 * n, magic); }
  __device__ unsigned remainder(unsigned n) const { return n - quotient(n) * value; }
};

// A value is stored as its bits plus one, so zero means that it has not come. No computed NaN has every bit
// set. Launches take the two halves in turn, and each clears the one that it does not use.
struct Exchange {
  alignas(kVectorBytes) uint32_t gated[2][kMaxGatedSlices * kSlice];
  unsigned tickets;
};

// Both see a weight as [G, half, N, K]. Up's halves are its gate and its up, and down has one.
struct WeightMaps {
  CUtensorMap steps;  // a box is a row group of each half. Its K is cut into whole slices
  CUtensorMap tail;   // a box is one slice of one row group. Set only if K ends inside a slice
};

struct Params {
  WeightMaps up_maps, down_maps;
  Args args;
  Layout layout;
  Exchange* exchange;
  Divisor blocks, pick_units, up_chunks, down_stages, down_slices;
};

struct Control {
  sm90::TransactionBarrier full[kTeams];
  float token_scales[kMaxGatedSlices];  // of x, and later of the gated values
  uint32_t warp_maxima[kWarps];
  uint32_t pick_maxima[kMaxPicks];
  unsigned turn;  // which half of the exchange this launch fills
};

// The table has a row for each weight row, with the sum of each of its slices. An odd pitch avoids bank
// conflicts.
G8_HOST_DEVICE constexpr int table_pitch(int k) { return ceil_div(k, kStepK) * 2 + 1; }

// How many of the weights' scales a row group has.
G8_HOST_DEVICE constexpr int group_scales(bool has_blocks, int k) {
  return has_blocks ? ceil_div(k, kSlice) : kGroupRows;
}

template <class T>
__device__ __forceinline__ T* shared_at(int offset) {
  extern __shared__ __align__(1024) uint8_t shared[];
  return reinterpret_cast<T*>(shared + offset);
}

__device__ __forceinline__ Control& control_of(const Params& params) {
  return *shared_at<Control>(params.layout.control);
}

// Whether this warp has any of the block's first `threads`.
__device__ __forceinline__ bool is_warp_among(int threads) {
  return sm90::uniform(threadIdx.x / kWarp) * kWarp < threads;
}

// The picks that have an expert here, in their order. Whole warps construct and ask it.
class Picks {
 public:
  __device__ __forceinline__ explicit Picks(const Args& args) {
    const int lane = threadIdx.x % kWarp;
    group_ = lane < args.picks.slots ? group_of_slot(args.picks, args.groups, lane) : -1;
    const unsigned kept = __ballot_sync(kAllLanes, group_ >= 0);
    count = sm90::uniform(__popc(kept));
    slot = lane;
    if (kept & (kept + 1)) {  // one before the last was dropped
      slot = lane < count ? __fns(kept, 0, lane + 1) : 0;
      group_ = __shfl_sync(kAllLanes, group_, slot);
    }
  }

  __device__ int group(int pick) const { return __shfl_sync(kAllLanes, group_, pick); }

  int count;
  int slot;  // of the pick whose number is this lane's

 private:
  int group_;
};

// A block's units, or those of a block that it stands in for.
struct UpShare {
  int first, units;

  __device__ UpShare(const Params& params, int picks, int block) {
    const int all = picks * params.pick_units.value;
    first = params.blocks.quotient(block * all);
    units = params.blocks.quotient((block + 1) * all) - first;
  }
};

// This block's columns of the result. Its row groups go pick by pick.
struct DownShare {
  unsigned first_column, columns;
  Divisor eights;

  __device__ explicit DownShare(const Params& params) {
    const int all = params.args.up.k / kGroupRows, first = params.blocks.quotient(blockIdx.x * all);
    const int count = params.blocks.quotient((blockIdx.x + 1) * all) - first;
    first_column = first * kGroupRows, columns = count * kGroupRows, eights = Divisor::of(max(count, 1));
  }

  __device__ int row_groups(int picks) const { return picks * columns / kGroupRows; }
  __device__ int first_row(int row_group) const {
    return first_column + eights.remainder(row_group) * kGroupRows;
  }
};

// The tokens' operand follows the ring, and is not swizzled. It has `rows` rows for each 16 of K.
__device__ __forceinline__ unsigned operand_offset(unsigned k, unsigned rows, unsigned row) {
  return (k / kVectorBytes * rows + row) * kVectorBytes + k % kVectorBytes;
}

// Makes what the block has written there visible to its wgmmas.
__device__ __forceinline__ void publish_operand() {
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
}

}  // namespace g8::one_token
