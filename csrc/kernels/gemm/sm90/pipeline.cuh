// A block's shared memory, and the barriers that pass it between the producers and the consumers.
// docs/architecture.md lists who arrives at each barrier and who waits.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/common/groups.cuh"
#include "kernels/gemm/sm90/config.cuh"

namespace g8::sm90 {

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ uint64_t* address_of(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

// Each of these counts as one arrival, once this thread's cp.async copies have landed. The second also makes
// its plain stores visible.
__device__ __forceinline__ void arrive_after_copies(Barrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive_noinc(address_of(barrier));
}

__device__ __forceinline__ void arrive_after_copies_and_stores(Barrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive(address_of(barrier));
  barrier.arrive();
}

// A place in a ring of buffers. Readers wait for `phase`, and writers for the one before it.
struct RingCursor {
  int index = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance(int size) {
    if (++index == size) {
      index = 0;
      phase ^= 1;
    }
  }
};

// What the consumers need to know about a tile, fetched ahead of them.
template <class C>
struct alignas(16) TileInfo {
  float token_scales[C::kTokens];  // or the row weights, if the call has those
  float weight_scales[C::kFeatures];
  float bias[C::kFeatures];
  Tile tile;
};

// What a storing warp needs to know about the tile in its staging.
struct alignas(16) StagedTile {
  int row;
  int rows;
  int feature;
  int stage;  // that it has borrowed, or -1
};

template <class C>
struct Control {
  TileInfo<C> infos[C::kQueuedTiles];
  StagedTile staged[C::kWarpgroups];
  TransactionBarrier stage_full[kMaxStages];
  Barrier stage_empty[kMaxStages];
  Barrier info_full[C::kQueuedTiles];
  Barrier info_empty[C::kQueuedTiles];
  Barrier staging_full[C::kWarpgroups];
  Barrier staging_empty[C::kWarpgroups];
  Barrier guess_taken;  // the producers have read all that they need of the guessed table
  Barrier table_confirmed;
  uint2 scan_totals[kMaxScanWarps];
  bool guess_was_right;
};

// Each role walks the stages with its own copy.
template <class C>
class Pipeline {
  static_assert(sizeof(Control<C>) <= C::kControlBytes, "control_bytes() must cover Control");

 public:
  __device__ Pipeline(uint8_t* shared, const SharedLayout& layout) : shared_(shared), layout_(layout) {}

  __device__ Control<C>& control() const { return *reinterpret_cast<Control<C>*>(shared_ + layout_.control); }
  __device__ int* table_storage() const { return reinterpret_cast<int*>(shared_ + layout_.table); }
  __device__ uint8_t* staging() const { return shared_ + layout_.staging; }
  __device__ float* displaced_scales(int queued_tile) const {
    return reinterpret_cast<float*>(shared_ + layout_.displaced_scales) + queued_tile * C::kTokens;
  }

  // Called by one thread.
  __device__ void init_barriers(int stage_arrivals) const {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      control().stage_full[stage].init(stage_arrivals);
      // A multicast writes into every block of the cluster, so all their consumers must be done.
      control().stage_empty[stage].init((kReleasingLanes + C::kCluster - 1) * C::kConsumerThreads / kWarp);
    }
    for (int index = 0; index < C::kQueuedTiles; ++index) {
      control().info_full[index].init(kWarp);
      control().info_empty[index].init(C::kConsumerThreads);
    }
    for (int index = 0; C::kStagedTokens > 0 && index < C::kStagings; ++index) {
      control().staging_full[index].init(C::kConsumerThreads / C::kStagings);
      control().staging_empty[index].init(C::kWarpgroups * kWarp / C::kStagings);
    }
    control().guess_taken.init(2 * kWarp);
    control().table_confirmed.init(C::kConsumerThreads);
    cutlass::arch::fence_barrier_init();
  }

  // The current stage's parts.
  __device__ uint8_t* weights(int slice) const {
    return shared_ + stage_.index * C::kOperandBytes + slice * C::kWeightSliceBytes;
  }
  __device__ uint8_t* tokens(int slice) const {
    return weights(C::kWeightSlices) + slice * C::kTokenSliceBytes;
  }
  __device__ uint32_t* token_scales(int slice) const {
    return reinterpret_cast<uint32_t*>(shared_ + layout_.scales) +
           (stage_.index * C::kWeightSlices + slice) * C::kSliceScaleWords;
  }
  __device__ uint32_t* weight_scales(int slice) const { return token_scales(slice) + C::kTokenScaleWords; }
  __device__ TransactionBarrier& full() const { return control().stage_full[stage_.index]; }

  __device__ void wait_empty() const { control().stage_empty[stage_.index].wait(stage_.phase ^ 1); }
  __device__ void wait_full() const { full().wait(stage_.phase); }
  __device__ bool is_full() const { return full().test_wait(stage_.phase); }
  __device__ void advance() { stage_.advance(layout_.stages); }

  // The compiler may not put this off until the next stage is used.
  __device__ void advance_now() {
    advance();
    asm volatile("" : "+r"(stage_.index), "+r"(stage_.phase));
  }

  // Passes the current stage to the consumers with nothing loaded into it. Each lane that would have
  // loaded it arrives as often as it would have.
  __device__ void lend(int arrivals) {
    wait_empty();
    __syncwarp();
    for (int i = 0; i < arrivals; ++i) full().arrive();
    advance();
  }

  // For reaching a stage with no wait.
  __device__ int stage() const { return stage_.index; }
  __device__ void move_to(int stage) { stage_.index = stage; }

  // Moves to where `other` is, with no branch.
  __device__ void follow_if(bool condition, const Pipeline& other) {
    stage_ = {condition ? other.stage_.index : stage_.index, condition ? other.stage_.phase : stage_.phase};
  }

  // Called by each consumer warp once its MMAs and its own reads of the stage are complete.
  __device__ void release() const {
    static_assert(C::kCluster <= 2, "a block signals one partner");
    const Barrier& empty = control().stage_empty[stage_.index];
    const int lane = threadIdx.x % kWarp;
    if (lane < kReleasingLanes) empty.arrive();
    if constexpr (C::kCluster > 1) empty.arrive(blockIdx.x % 2 ^ 1, lane == 0);
  }

  // Called by each consumer warp, for stages that it has no use for.
  __device__ void discard(int stages) {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      wait_full();
      __syncwarp();
      release();
      advance();
    }
  }

 private:
  // MMAs are done for the whole warp at once, but each lane reads a stage's scales for itself.
  static constexpr int kReleasingLanes = C::kHasStageScales ? kWarp : 1;

  uint8_t* shared_;
  const SharedLayout& layout_;
  RingCursor stage_;
};

// Orders each 16 tokens' scales so that the four which one thread needs are adjacent.
template <class C>
__device__ __forceinline__ int token_scale_position(int token) {
  if constexpr (C::kTokensOnRows) return token;
  return (token & ~15) | (token & 6) << 1 | (token & 8) >> 2 | (token & 1);
}

}  // namespace g8::sm90
