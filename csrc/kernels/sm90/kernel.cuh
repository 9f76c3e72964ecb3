// The Hopper grouped GEMM: one persistent, warp-specialized launch for all groups.
//
// Every block scans the group sizes into shared memory, so an empty group costs nothing, and then takes
// every gridDim-th tile. Weights sit on the MMA's 64-row side and tokens on the side whose width can vary.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/loaders.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/token_rows.cuh"

namespace g8::sm90 {

inline constexpr int kLoaderRegisters = 40;
inline constexpr int kConsumerRegisters = 232;
inline constexpr int kPrefetchDepth = 512;  // of K; more only competes with the earlier kernel's last loads

// This block's share of the work, which is none if the groups are not valid.
template <class T>
struct BlockWork {
  const Params& params;
  GroupTable table;
  int count;

  __device__ BlockWork(const Params& params, const GroupTable& table)
      : params(params),
        table(table),
        count(uniform(table.total_rows() <= params.args.problem.m ? params.schedule.work_count(table) : 0)) {}

  __device__ int first() const { return blockIdx.x / T::kCluster; }
  __device__ int rank() const { return blockIdx.x % T::kCluster; }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int work = first(); work < count; work += gridDim.x / T::kCluster) visit(work);
  }

  __device__ __forceinline__ Tile locate(int work) const {
    Tile tile = params.schedule.locate(table, work);
    tile.feature += rank() * T::kFeatures;
    if constexpr (T::kSumsGroups) {
      tile.first_k = params.args.spans[tile.group].first_column;
      tile.depth = params.args.spans[tile.group].rows;
    }
    return tile;
  }
};

template <class T>
__device__ __forceinline__ void run_operand_loader(const Params& params, Pipeline<T> pipeline,
                                                   const BlockWork<T>& work) {
  if (!cute::elect_one_sync()) return;
  work.for_each([&](int index) { load_operands(params, pipeline, work.locate(index), work.rank()); });
}

template <class T>
__device__ __forceinline__ void run_scale_loader(const Params& params, Pipeline<T> pipeline,
                                                 const BlockWork<T>& work) {
  Control<T>& control = pipeline.control();
  const int lane = threadIdx.x % kWarp;
  RingCursor slot;
  work.for_each([&](int index) {
    const Tile tile = work.locate(index);
    control.slot_empty[slot.index].wait(slot.phase ^ 1);
    load_slot(params.args, control.slots[slot.index], tile, lane);
    if constexpr (T::kRowScaled)
      cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&control.slot_full[slot.index]));
    control.slot_full[slot.index].arrive();
    slot.advance(T::kSlots);
    if constexpr (!T::kRowScaled) load_stage_scales(params, pipeline, tile, lane);
  });
  wait_for_copies();
}

template <class T>
__device__ __forceinline__ void run_consumer(const Params& params, Pipeline<T> pipeline,
                                             const BlockWork<T>& work) {
  fill_unused_rows<T>(params.args, work.table, params.schedule.slab_rows);
  Control<T>& control = pipeline.control();
  const Fragment fragment = Fragment::of_this_thread();
  RingCursor slot;
  work.for_each([&](int) {
    control.slot_full[slot.index].wait(slot.phase);
    const TileSlot<T>& current = control.slots[slot.index];
    float sums[T::kTokens / 2];
    const int rows = uniform(current.tile.rows);
    const int depth = T::kSumsGroups ? uniform(current.tile.depth) : params.args.problem.k;
    if constexpr (T::kTokensOnRows) {
      multiply_token_rows(pipeline, fragment, sums, rows, ceil_div(depth, T::kDepth));
      store_tile<T>(params, TokenRowsEpilogue<T>(params, current, fragment, sums), pipeline.staging());
    } else {
      multiply_tile(pipeline, fragment, sums, rows, depth);
      store_tile<T>(params, Epilogue<T>(params, current, fragment, sums), pipeline.staging());
    }
    control.slot_empty[slot.index].arrive();
    slot.advance(T::kSlots);
  });
  // Shared memory must outlive the TMA stores that read it.
  if constexpr (T::kStagedTokens > 0) cute::tma_store_wait<0>();
}

template <class T>
__device__ __forceinline__ GroupTable scan_token_tiles(const Params& params, const Pipeline<T>& pipeline) {
  return scan_groups(params.args.groups, pipeline.table_storage(), pipeline.control().scan_totals,
                     T::kThreads, [&](int rows) { return params.schedule.token_tiles(rows); });
}

// Keeps DRAM busy while the earlier kernels finish. They may still be writing the offsets, or even the
// weights, so this only guesses at the block's first tile and only asks L2 for it: a wrong guess costs time,
// never a bit.
template <class T>
__device__ __forceinline__ void prefetch_first_weights(const Params& params, const Pipeline<T>& pipeline,
                                                       int loader) {
  const GroupTable guess = scan_token_tiles(params, pipeline);
  if (loader == 0) {
    const BlockWork<T> work(params, guess);
    if (work.first() < work.count && cute::elect_one_sync()) {
      const Tile tile = work.locate(work.first());
      for (int k = 0; k < min(kPrefetchDepth, params.args.problem.k); k += T::kSliceDepth) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&params.w_map, k, tile.feature, tile.group);
      }
    }
  }
  __syncthreads();  // the real scan reuses the table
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
  const int loader = uniform(threadIdx.x / kWarp) - T::kConsumerThreads / kWarp;

  if (loader == 0 && cute::elect_one_sync()) pipeline.init_barriers();
  if (loader == 1 && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.w_map);
    cute::prefetch_tma_descriptor(&params.x_map);
    if (params.staged) cute::prefetch_tma_descriptor(&params.out_map);
  }
  // A block's barriers must exist before its partner signals them. The scan syncs the block itself.
  sync_cluster<T>();
  if (!T::kSumsGroups && params.overlap) prefetch_first_weights(params, pipeline, loader);
  await_earlier_kernels();
  const GroupTable table = scan_token_tiles(params, pipeline);

  if (loader >= 0) {
    if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (loader == 0) run_operand_loader(params, pipeline, BlockWork<T>(params, table));
    if (loader == 1) run_scale_loader(params, pipeline, BlockWork<T>(params, table));
  } else {
    if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer(params, pipeline, BlockWork<T>(params, table));
  }

  // Nor may a block leave while its partner can still signal it.
  sync_cluster<T>();
}

}  // namespace g8::sm90
