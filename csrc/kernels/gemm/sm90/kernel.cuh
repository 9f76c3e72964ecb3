// The Hopper grouped GEMM: one persistent, warp-specialized launch for all groups.
//
// A line of kernels.def composes it of a token loader (load/), a mainloop (mainloop/) and an epilogue
// (epilogue/). docs/architecture.md has a table of its warps and barriers.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/gemm/sm90/epilogue/gate.cuh"
#include "kernels/gemm/sm90/epilogue/store.cuh"
#include "kernels/gemm/sm90/load/producers.cuh"
#include "kernels/gemm/sm90/mainloop/multiply.cuh"

namespace g8::sm90 {

// Of each thread. Gathering and quantizing keep more in flight, where the consumers can spare the registers.
template <class C>
inline constexpr uint32_t kProducerRegisters = C::kGates || Tokens<C>::kCopies ? 56 : 40;
template <class C>
inline constexpr uint32_t kConsumerRegisters = kProducerRegisters<C> > 40 ? 224 : 232;

template <class C>
__device__ __forceinline__ void run_storer(const Params& params, const Pipeline<C>& pipeline,
                                           const Scheduler<C>& scheduler, int warpgroup) {
  if (!params.staged) return;
  pdl_wait();
  scheduler.await_confirmation();
  uint32_t phase = 0;
  scheduler.consume([&] {
    if constexpr (C::kGates) {
      quantize_staging(params.args, pipeline, warpgroup, phase);
    } else {
      drain_staging(params, pipeline, warpgroup, phase);
    }
    phase ^= 1;
  });
}

template <class C>
__device__ __forceinline__ void run_consumer(const Params& params, Pipeline<C> pipeline,
                                             const Scheduler<C>& scheduler) {
  Control<C>& control = pipeline.control();
  unsigned taken = 0;  // one count for every ring, since registers are scarce
  const auto take_info = [&]() -> const TileInfo<C>& {
    control.info_full[taken % C::kQueuedTiles].wait(taken / C::kQueuedTiles % 2);
    return control.infos[taken % C::kQueuedTiles];
  };
  const auto return_info = [&] { control.info_empty[taken++ % C::kQueuedTiles].arrive(); };
  // A forward tile sums over all of K. Read from the parameters, that costs no trip to shared memory.
  const auto k_of = [&](const Tile& tile) { return C::kWgrad ? uniform(tile.k) : params.args.problem.k; };
  scheduler.confirm([&] {
    const Tile& guessed = take_info().tile;
    const bool borrows = uniform(borrows_stage<C>(params, guessed));
    pipeline.discard(ceil_div(k_of(guessed), C::kStageK) + borrows);
    return_info();
  });
  if constexpr (!C::kGates) fill_unused_rows<C>(params.args, scheduler.table(), params.schedule.slab_rows);

  Fragment fragment = Fragment::of_this_thread();
  fragment.has_rows_instead = has_rows_instead<C>(params.args);
  const unsigned discarded = taken;
  scheduler.consume([&]() __attribute__((always_inline)) {
    const TileInfo<C>& info = take_info();
    const int rows = uniform(info.tile.rows);
    if constexpr (C::kHasFp4Weights)
      fragment.scale_skew = Mxfp4Scales<C>::skew(params.args.w_scale, info.tile.group, fragment.row);
    float acc[C::kAccumulators];
    multiply_tile(pipeline, fragment, acc, rows, k_of(info.tile));
    const uint32_t staging_phase = (taken - discarded) % 2;
    if constexpr (C::kGates) {
      fill_staging(params, pipeline, info.tile, fragment.warpgroup, staging_phase,
                   [&]() __attribute__((always_inline)) {
                     GatingEpilogue<C>(pipeline, info, fragment.warpgroup, rows, acc)
                         .stage(params.args.activation, params.args.out_dtype);
                   });
    } else {
      StoringEpilogue<C> epilogue(params, info, fragment, acc);
      if (!C::kWgrad && params.args.row_weights)
        epilogue.weigh_rows(pipeline.displaced_scales(taken % C::kQueuedTiles));
      store_tile(params, epilogue, pipeline, info.tile, fragment.warpgroup, staging_phase);
    }
    return_info();
  });
}

template <class C>
__device__ __forceinline__ void sync_cluster() {
  if constexpr (C::kCluster > 1) {
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    grouped_gemm(const __grid_constant__ Params params) {
  enum Role { kTmaWarp, kScaleWarp, kFirstStorer };  // the warps after the consumers
  extern __shared__ __align__(1024) uint8_t shared[];
  const Pipeline<C> pipeline(shared, params.shared);
  const int role = uniform(threadIdx.x / kWarp) - C::kConsumerThreads / kWarp;

  if (role == kTmaWarp && cute::elect_one_sync()) pipeline.init_barriers(Producers<C>::kStageArrivals);
  if (role == kScaleWarp && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.w_map);
    Tokens<C>::prefetch_descriptor(params);
    if (params.stores_boxes) cute::prefetch_tma_descriptor(&params.out_map);
  }
  const Scheduler<C> scheduler(params, pipeline);
  // A block's barriers must exist before anyone signals them.
  sync_cluster<C>();
  scheduler.guess();

  if (role >= 0) {
    if constexpr (C::kIsLarge) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters<C>>();
    if (role == kTmaWarp) Producers<C>::run_tma_warp(params, pipeline, scheduler);
    if (role == kScaleWarp) Producers<C>::run_scale_warp(params, pipeline, scheduler);
    if constexpr (C::kIsLarge) {
      if (role >= kFirstStorer) run_storer(params, pipeline, scheduler, role - kFirstStorer);
    }
  } else {
    if constexpr (C::kIsLarge) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters<C>>();
    run_consumer(params, pipeline, scheduler);
  }

  // Nor may a block leave while its partner can still signal it.
  sync_cluster<C>();
}

}  // namespace g8::sm90
