// The Hopper grouped GEMM: one persistent, warp-specialized launch for all groups.
//
// Every block scans the group sizes into shared memory, so an empty group costs nothing, and then takes
// every gridDim-th tile. Its warps are consumers, which multiply, and helpers: two load, and in a wide tile
// two store. Weights sit on the MMA's 64-row side and tokens on the side whose width can vary.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/loaders.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/token_rows.cuh"
#include "kernels/sm90/work.cuh"

namespace g8::sm90 {

inline constexpr int kHelperRegisters = 40;
inline constexpr int kConsumerRegisters = 232;

template <class T>
__device__ __forceinline__ void run_operand_loader(const Params& params, Pipeline<T> pipeline,
                                                   const BlockWork<T>& work) {
  work.for_each_tile([&](const Tile& tile) {
    load_operands(params, pipeline, tile, work.rank());
    if (Staging<T>::borrows_stage(params, tile.rows)) pipeline.lend(threadIdx.x % kWarp == 0);
  });
}

template <class T>
__device__ __forceinline__ void run_scale_loader(const Params& params, Pipeline<T> pipeline,
                                                 const BlockWork<T>& work) {
  Control<T>& control = pipeline.control();
  const int lane = threadIdx.x % kWarp;
  RingCursor slot;
  work.for_each_tile([&](const Tile& tile) {
    control.slot_empty[slot.index].wait(slot.phase ^ 1);
    load_slot(params.args, control.slots[slot.index], tile, lane);
    if constexpr (T::kRowScaled)
      cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&control.slot_full[slot.index]));
    control.slot_full[slot.index].arrive();
    slot.advance(T::kSlots);
    if constexpr (!T::kRowScaled) {
      load_stage_scales(params, pipeline, tile, lane);
      if (Staging<T>::borrows_stage(params, tile.rows)) pipeline.lend(true);
    }
  });
  wait_for_copies();
}

template <class T>
__device__ __forceinline__ void run_storer(const Params& params, const Pipeline<T>& pipeline,
                                           const BlockWork<T>& work, int warpgroup) {
  if (!params.staged) return;
  await_earlier_kernels();
  work.await_confirmation();
  uint32_t phase = 0;
  work.for_each([&] {
    drain_staging(params, pipeline, warpgroup, phase);
    phase ^= 1;
  });
}

template <class T>
__device__ __forceinline__ void run_consumer(const Params& params, Pipeline<T> pipeline,
                                             const BlockWork<T>& work) {
  Control<T>& control = pipeline.control();
  RingCursor slot;
  const auto take_slot = [&]() -> const TileSlot<T>& {
    control.slot_full[slot.index].wait(slot.phase);
    return control.slots[slot.index];
  };
  const auto return_slot = [&] {
    control.slot_empty[slot.index].arrive();
    slot.advance(T::kSlots);
  };
  work.confirm([&] {
    const bool borrows = Staging<T>::borrows_stage(params, uniform(take_slot().tile.rows));
    pipeline.discard(ceil_div(params.args.problem.k, T::kDepth) + borrows);
    return_slot();
  });
  fill_unused_rows<T>(params.args, work.table(), params.schedule.slab_rows);

  const Fragment fragment = Fragment::of_this_thread();
  uint32_t staging_phase = 0;
  work.for_each([&] {
    const TileSlot<T>& current = take_slot();
    float sums[T::kTokens / 2];
    const int rows = uniform(current.tile.rows);
    const int depth = T::kSumsGroups ? uniform(current.tile.depth) : params.args.problem.k;
    if constexpr (T::kTokensOnRows) {
      multiply_token_rows(pipeline, fragment, sums, rows, ceil_div(depth, T::kDepth));
    } else {
      multiply_tile(pipeline, fragment, sums, rows, depth);
    }
    using Finish = std::conditional_t<T::kTokensOnRows, TokenRowsEpilogue<T>, Epilogue<T>>;
    store_tile(params, Finish(params, current, fragment, sums), pipeline, current.tile, rows,
               fragment.warpgroup, staging_phase);
    staging_phase ^= 1;
    return_slot();
  });
}

template <class T>
__device__ __forceinline__ void sync_cluster() {
  if constexpr (T::kCluster > 1) {
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    grouped_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Pipeline<T> pipeline(shared, params.shared);
  const int helper = uniform(threadIdx.x / kWarp) - T::kConsumerThreads / kWarp;

  if (helper == 0 && cute::elect_one_sync()) pipeline.init_barriers();
  if (helper == 1 && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.w_map);
    cute::prefetch_tma_descriptor(&params.x_map);
    if (params.staged) cute::prefetch_tma_descriptor(&params.out_map);
  }
  const BlockWork<T> work(params, pipeline);
  // A block's barriers must exist before anyone signals them.
  sync_cluster<T>();
  work.guess();

  if (helper >= 0) {
    if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
    if (helper == 0) run_operand_loader(params, pipeline, work);
    if (helper == 1) run_scale_loader(params, pipeline, work);
    if constexpr (T::kStagedTokens > 0) {
      if (helper >= 2) run_storer(params, pipeline, work, helper - 2);
    }
  } else {
    if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer(params, pipeline, work);
  }

  // Nor may a block leave while its partner can still signal it.
  sync_cluster<T>();
}

}  // namespace g8::sm90
