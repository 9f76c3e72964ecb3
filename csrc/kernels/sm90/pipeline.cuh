// A block's shared memory, and the barriers that pass it between the loaders and the consumers.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/groups.cuh"
#include "kernels/sm90/traits.cuh"

namespace g8::sm90 {

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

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
template <class T>
struct alignas(16) TileSlot {
  float token_scales[T::kTokens];
  float feature_scales[T::kFeatures];
  float bias[T::kFeatures];
  Tile tile;
};

// What a storing warp needs to know about the tile in its staging.
struct alignas(16) StagedTile {
  int row;
  int rows;
  int feature;
  int stage;  // that it may have borrowed
};

template <class T>
struct Control {
  TileSlot<T> slots[T::kSlots];
  StagedTile staged[T::kWarpgroups];
  TransactionBarrier stage_full[kMaxStages];
  Barrier stage_empty[kMaxStages];
  Barrier slot_full[T::kSlots];
  Barrier slot_empty[T::kSlots];
  Barrier staging_full[T::kWarpgroups];
  Barrier staging_empty[T::kWarpgroups];
  Barrier guess_taken;  // the loaders have read all that they need of the guessed table
  Barrier table_confirmed;
  uint2 scan_totals[kMaxScanWarps];
  bool guess_was_right;
};

// Each role walks the stages with its own copy.
template <class T>
class Pipeline {
  static_assert(sizeof(Control<T>) <= T::kControlBytes, "control_bytes() must cover Control");

 public:
  __device__ Pipeline(uint8_t* shared, const SharedLayout& layout) : shared_(shared), layout_(layout) {}

  __device__ Control<T>& control() const { return *reinterpret_cast<Control<T>*>(shared_ + layout_.control); }
  __device__ int* table_storage() const { return reinterpret_cast<int*>(shared_ + layout_.table); }
  __device__ uint8_t* staging() const { return shared_ + layout_.staging; }

  // Called by one thread.
  __device__ void init_barriers() const {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      control().stage_full[stage].init(T::kRowScaled ? 1 : 1 + kWarp);
      // A multicast writes into every block of the cluster, so all their consumers must be done.
      control().stage_empty[stage].init((kReleasingLanes + T::kCluster - 1) * T::kConsumerThreads / kWarp);
    }
    for (int slot = 0; slot < T::kSlots; ++slot) {
      control().slot_full[slot].init(kWarp);
      control().slot_empty[slot].init(T::kConsumerThreads);
    }
    for (int warpgroup = 0; T::kStagedTokens > 0 && warpgroup < T::kWarpgroups; ++warpgroup) {
      control().staging_full[warpgroup].init(kWarpgroup);
      control().staging_empty[warpgroup].init(kWarp);
    }
    control().guess_taken.init(2 * kWarp);
    control().table_confirmed.init(T::kConsumerThreads);
    cutlass::arch::fence_barrier_init();
  }

  // The current stage's parts.
  __device__ uint8_t* weights(int slice) const {
    return shared_ + stage_.index * T::kOperandBytes + slice * T::kWeightSliceBytes;
  }
  __device__ uint8_t* tokens(int slice) const { return weights(T::kSlices) + slice * T::kTokenSliceBytes; }
  __device__ uint32_t* token_scales(int slice) const {
    return reinterpret_cast<uint32_t*>(shared_ + layout_.scales) +
           (stage_.index * T::kSlices + slice) * T::kSliceScaleWords;
  }
  __device__ uint32_t* feature_scales(int slice) const { return token_scales(slice) + T::kTokenScaleWords; }
  __device__ TransactionBarrier& full() const { return control().stage_full[stage_.index]; }

  __device__ void wait_empty() const { control().stage_empty[stage_.index].wait(stage_.phase ^ 1); }
  __device__ void wait_full() const { full().wait(stage_.phase); }
  __device__ bool is_full() const { return full().test_wait(stage_.phase); }
  __device__ void advance() { stage_.advance(layout_.stages); }

  // Passes the current stage to the consumers with nothing loaded into it. Each loader does so.
  __device__ void lend(bool arrives) {
    wait_empty();
    __syncwarp();
    if (arrives) full().arrive();
    advance();
  }

  // For a storing warp, which never waits for a stage.
  __device__ int stage() const { return stage_.index; }
  __device__ void move_to(int stage) { stage_.index = stage; }

  // Called by each consumer warp once its MMAs and its own reads of the stage are complete.
  __device__ void release() const {
    static_assert(T::kCluster <= 2, "a block signals one partner");
    const Barrier& empty = control().stage_empty[stage_.index];
    const int lane = threadIdx.x % kWarp;
    if (lane < kReleasingLanes) empty.arrive();
    if constexpr (T::kCluster > 1) empty.arrive(blockIdx.x % 2 ^ 1, lane == 0);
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
  static constexpr int kReleasingLanes = T::kRowScaled ? 1 : kWarp;

  uint8_t* shared_;
  const SharedLayout& layout_;
  RingCursor stage_;
};

// Orders each 16 tokens' scales so that the four which one thread needs are adjacent.
template <class T>
__device__ __forceinline__ int token_scale_position(int token) {
  if constexpr (T::kTokensOnRows) return token;
  return (token & ~15) | (token & 6) << 1 | (token & 8) >> 2 | (token & 1);
}

}  // namespace g8::sm90
