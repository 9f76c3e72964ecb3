// The two producer warps. The TMA warp loads operands, the scale warp scales, and one of them TileInfo.
#pragma once

#include "kernels/gemm/sm90/epilogue/staging.cuh"
#include "kernels/gemm/sm90/load/scales.cuh"
#include "kernels/gemm/sm90/load/total.cuh"
#include "kernels/gemm/sm90/load/weights.cuh"
#include "kernels/gemm/sm90/scheduler.cuh"

namespace g8::sm90 {

// Each tile's TileInfo goes through a ring, which one of the two warps fills.
template <class C>
class InfoQueue {
 public:
  __device__ __forceinline__ InfoQueue(const Params& params, const Pipeline<C>& pipeline, bool is_own) {
    if (is_own && !C::kWgrad && !params.args.bias.data) clear_biases(pipeline.control());
  }

  __device__ __forceinline__ void push(const Params& params, const Pipeline<C>& pipeline, const Tile& tile) {
    Control<C>& control = pipeline.control();
    control.info_empty[next_.index].wait(next_.phase ^ 1);
    load_tile_info(params.args, control.infos[next_.index], pipeline.displaced_scales(next_.index), tile);
    arrive_after_copies_and_stores(control.info_full[next_.index]);
    next_.advance(C::kQueuedTiles);
  }

 private:
  RingCursor next_;
};

template <class C>
struct Producers {
  static constexpr bool kScaleWarpFillsStages = C::kHasStageScales || Tokens<C>::kCopies;
  // On a stage's full barrier: the thread that starts TMA, and each lane of a warp that copies.
  static constexpr int kStageArrivals = 1 + kWarp * (Tokens<C>::kCopies + kScaleWarpFillsStages);

  __device__ __forceinline__ static void run_tma_warp(const Params& params, Pipeline<C> pipeline,
                                                      const Scheduler<C>& scheduler) {
    const auto start_stage = [](const Pipeline<C>& stage, const Weights<C>& weights, const Tokens<C>& tokens,
                                int k) {
      stage.full().arrive_and_expect_tx(C::kWeightBytes + tokens.tma_bytes());
      weights.start_tma(stage, k);
    };
    int preloaded = 0;  // stages that have their weights, and still need their tokens
    const auto preload = [&](const Tile& tile) {
      const int stages = uniform(min(params.shared.stages - preloaded, ceil_div(tile.k, C::kStageK)));
      Pipeline<C> stage = pipeline;
#pragma unroll 1
      for (int i = 0; i < stages; ++i) {
        stage.move_to(preloaded + i);
        if (cute::elect_one_sync())
          start_stage(stage, Weights<C>(params, tile), Tokens<C>(params, tile, 0), i * C::kStageK);
        __syncwarp();
      }
      preloaded += stages;
    };
    InfoQueue<C> infos(params, pipeline, C::kTmaWarpLoadsInfo);
    scheduler.produce(preload, [&](const Tile& tile) {
      const Weights<C> weights(params, tile);
      const Tokens<C> tokens(params, tile, 0);
      const int ready = C::kPreloads ? uniform(min(preloaded, ceil_div(tile.k, C::kStageK))) : 0;
      const int first_k_without_weights = tile.first_k + ready * C::kStageK;
      preloaded -= ready;
#pragma unroll 1
      for (int k = tile.first_k; k < tile.first_k + tile.k; k += C::kStageK) {
        pipeline.wait_empty();
        if (cute::elect_one_sync()) {
          if (ready == 0 || k >= first_k_without_weights) start_stage(pipeline, weights, tokens, k);
          tokens.start_tma(pipeline, k);
        }
        __syncwarp();
        if constexpr (Tokens<C>::kCopies) {
          tokens.start_copies(pipeline, k);
          arrive_after_copies(pipeline.full());
        }
        pipeline.advance();
        if (C::kTmaWarpLoadsInfo && k == tile.first_k) infos.push(params, pipeline, tile);
      }
      if (C::kWgrad && params.args.adds) prefetch_total<C>(params, tile);
      if (borrows_stage<C>(params, tile)) pipeline.lend(Tokens<C>::kCopies + (threadIdx.x % kWarp == 0));
    });
    if constexpr (Tokens<C>::kCopies || C::kTmaWarpLoadsInfo) wait_for_copies();
  }

  __device__ __forceinline__ static void run_scale_warp(const Params& params, Pipeline<C> pipeline,
                                                        const Scheduler<C>& scheduler) {
    InfoQueue<C> infos(params, pipeline, !C::kTmaWarpLoadsInfo);
    const auto prefetch = [&](const Tile& tile) { prefetch_weight_scales<C>(params.args, tile); };
    scheduler.produce(prefetch, [&](const Tile& tile) {
      if constexpr (C::kInfo.scaling == Scaling::kMx && !C::kWgrad)
        prefetch_skewed_scales<C>(params.args, tile);
      if constexpr (!C::kTmaWarpLoadsInfo) infos.push(params, pipeline, tile);
      if constexpr (kScaleWarpFillsStages) fill_stages(params, pipeline, tile);
    });
    wait_for_copies();
  }

 private:
  __device__ __forceinline__ static void fill_stages(const Params& params, Pipeline<C>& pipeline,
                                                     const Tile& tile) {
    const BlockScales<C> scales(params, tile);
    const Tokens<C> tokens(params, tile, 1);
#pragma unroll 1
    for (int k = tile.first_k; k < tile.first_k + tile.k; k += C::kStageK) {
      pipeline.wait_empty();
      tokens.start_copies(pipeline, k);
      if (scales.start_copies(pipeline, k)) {
        arrive_after_copies(pipeline.full());
      } else {
        arrive_after_copies_and_stores(pipeline.full());
      }
      pipeline.advance();
    }
    if (borrows_stage<C>(params, tile)) pipeline.lend(1);
  }
};

}  // namespace g8::sm90
