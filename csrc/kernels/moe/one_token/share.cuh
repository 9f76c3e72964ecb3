// How the blocks share a token's layer, and what each keeps in shared memory.
//
// Each block takes a run of the units of every pick's up weights. It also takes a run of the result's
// columns, in eights, from every pick's down weights.
#pragma once

#include "kernels/moe/decode/steps.cuh"
#include "kernels/moe/one_token/one_token.h"

namespace g8::one_token {

using namespace decode;

inline constexpr int kTeams = 4;  // warpgroups, which take steps in turn
inline constexpr int kWarps = kTeams * kStepWarps, kThreads = kWarps * kWarp;
inline constexpr int kChunkK = kStepWarps * kStepK;
inline constexpr int kMaxPicks = 16;
inline constexpr int kGatedLoads = 7;  // slices that each warp gathers
inline constexpr int kMaxGatedSlices = kWarps * kGatedLoads;

// The ring has a step for each team, or two of 4-bit weights. The tokens' operand follows it.
inline constexpr int kRingBytes = kTeams * kStepBytes;
inline constexpr int kMaxRingSteps = 2 * kTeams;

// A value is stored as its bits plus one, so zero means that it has not come. No computed NaN has every bit
// set. Launches take the two halves in turn, and each clears the one that it does not use.
struct Exchange {
  alignas(kVectorBytes) uint32_t gated[2][kMaxGatedSlices * kSlice];
  unsigned tickets;
};

struct Params {
  WeightMaps up_maps, down_maps;
  Layer layer;
  Layout layout;
  Exchange* exchange;
  void* out;
  Dtype out_dtype;
  Divisor blocks, pick_units, up_chunks, down_stages, down_slices;
};

struct Control {
  sm90::TransactionBarrier full[kMaxRingSteps];
  sm90::TransactionBarrier scales_full;  // of 4-bit up weights
  float token_scales[kMaxGatedSlices];   // of x, and later of the gated values
  uint32_t warp_maxima[kWarps];
  uint32_t pick_maxima[kMaxPicks];
  unsigned turn;  // which half of the exchange this launch fills
};

// The table has a row for each weight row, with the sum of each of its slices. An odd pitch avoids bank
// conflicts.
G8_HOST_DEVICE constexpr int table_pitch(int k) { return ceil_div(k, kStepK) * 2 + 1; }

__device__ __forceinline__ Control& control_of(const Params& params) {
  return *shared_at<Control>(params.layout.control);
}

// Whether this warp has any of the block's first `threads`.
__device__ __forceinline__ bool is_warp_among(int threads) {
  return sm90::uniform(threadIdx.x / kWarp) * kWarp < threads;
}

// The picks that have an expert here, in their order. Whole warps use it. Until settle(), it takes that to be
// all.
class Picks {
 public:
  __device__ explicit Picks(const Layer& layer) : count(layer.picks.slots), slot(threadIdx.x % kWarp) {}

  __device__ __forceinline__ void fetch(const Layer& layer) {
    group_ = slot < count ? group_of_slot(layer.picks, layer.groups, slot) : 0;
  }

  // Returns whether any was dropped.
  __device__ __forceinline__ bool settle() {
    if (__builtin_expect(!__any_sync(kAllLanes, group_ < 0), 1)) return false;
    const unsigned kept = __ballot_sync(kAllLanes, slot < count && group_ >= 0);
    count = sm90::uniform(__popc(kept));
    slot = slot < count ? __fns(kept, 0, slot + 1) : 0;
    group_ = __shfl_sync(kAllLanes, group_, slot);
    return true;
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
    const int all = params.layer.up.k / kGroupRows, first = params.blocks.quotient(blockIdx.x * all);
    const int count = params.blocks.quotient((blockIdx.x + 1) * all) - first;
    first_column = first * kGroupRows, columns = count * kGroupRows, eights = Divisor::of(max(count, 1));
  }

  __device__ int row_groups(int picks) const { return picks * columns / kGroupRows; }
  __device__ int first_row(int row_group) const {
    return first_column + eights.remainder(row_group) * kGroupRows;
  }
};

// Makes what the block has written to the tokens' operand visible to its wgmmas.
__device__ __forceinline__ void publish_operand() {
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
}

}  // namespace g8::one_token
