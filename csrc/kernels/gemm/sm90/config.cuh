// Compile-time facts about one line of kernels.def, and the parameters that its kernel is launched with.
#pragma once

#include <cuda.h>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/gemm.h"

namespace g8::sm90 {

inline constexpr int kWarpgroup = 128;

struct Params {
  CUtensorMap x_map;  // not set for TokenLoader::kGather
  CUtensorMap w_map;
  CUtensorMap out_map;  // set only if `stores_boxes`
  Schedule schedule;
  SharedLayout shared;
  int guessed_tiles;  // that a block loads before its guess is confirmed, or 0 if it makes none: see
                      // scheduler.cuh
  bool staged;        // the output leaves through shared memory
  bool stores_boxes;  // it is also aligned to vectors, so TMA can store it
  bool stores_pairs;  // it is at least aligned to pairs of elements
  GemmArgs args;
};

template <TileId kTileId, GemmKind kKind, MainloopId kMainloopId, TokenLoader kLoader, Epilogue kEpilogue>
struct Config {
  static constexpr Kernel kKernel{kTileId, kKind, kMainloopId, kLoader, kEpilogue};
  static constexpr TileConfig kTile = kKernel.tile();
  static constexpr MainloopInfo kInfo = kKernel.mainloop();
  static constexpr StageShape kStage = kKernel.stage();

  static constexpr bool kWgrad = kKind == GemmKind::kWgrad;
  static constexpr MainloopId kMainloop = kMainloopId;
  static constexpr TokenLoader kTokenLoader = kLoader;
  static constexpr bool kPreloads = kLoader == TokenLoader::kLateTma;
  // A tile of short K waits for the busier producer warp, which with 4-bit weights is the scale warp.
  static constexpr bool kTmaWarpLoadsInfo =
      kInfo.scaling == Scaling::kMxfp4 && kLoader != TokenLoader::kGather && kStage.token_slices > 1;
  static constexpr bool kGates = kEpilogue == Epilogue::kGate;
  // Counting picks pays only where they are few, or where it lets weights be loaded early.
  static constexpr bool kCountsPicks = kTile.tokens <= 16 || kPreloads;
  static constexpr bool kTokensOnRows = kInfo.tokens_on_rows;
  static constexpr int kTokenElementBytes = kInfo.expands_tokens ? 2 : 1;
  static constexpr bool kHasFp4Weights = kInfo.scaling == Scaling::kMxfp4;
  static constexpr bool kTransposes = kInfo.scaling == Scaling::kTransposed;
  static constexpr int kWeightsPerByte = weights_per_byte(kInfo.scaling);
  static constexpr bool kHasStageScales = kStage.scale_bytes() > 0;
  static constexpr bool kEpilogueScalesWeights = kInfo.weight_scales == StageScales::kNone;
  static constexpr bool kEpilogueScalesTokens = kKernel.epilogue_scales_tokens();
  static constexpr bool kTakesRowsToo = kKernel.takes_rows_too();
  static constexpr bool kHasByteScales = kInfo.scaling == Scaling::kMx || kHasFp4Weights;
  static constexpr int kWeightScaleRows =
      kInfo.weight_scales == StageScales::kEachRow || kHasFp4Weights ? kTile.features : 1;

  static constexpr int kFeatures = kTile.features;
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kTokenStep = kKernel.token_step();
  static constexpr int kTokenBox = token_box(kTile);
  static constexpr int kCluster = kTile.cluster;
  static constexpr bool kSharesWeights = kTile.shares_weights;
  static constexpr int kTokenSharers = kSharesWeights ? 1 : kCluster;
  static constexpr bool kIsLarge = is_large(kTile);
  static constexpr bool kIsWide = is_wide(kTile);
  static constexpr int kBlocksPerSm = kKernel.most_blocks_per_sm();
  static constexpr int kStagedTokens = kTile.staged_tokens;
  // For a 16-bit output of odd width, consumers store faster than the storing warps. But that needs lanes
  // that hold adjacent features, and registers that the blockwise weight gradient does not have.
  static constexpr bool kStagesOddRows = kTokensOnRows || kMainloopId == MainloopId::kBlockWgrad;
  static constexpr int kQueuedTiles = queued_tiles(kTile);
  static constexpr int kControlBytes = control_bytes(kTile);

  static constexpr int kStageK = kStage.k;
  static constexpr int kWeightSlices = kStage.weight_slices;
  static constexpr int kWeightSliceK = kStageK / kWeightSlices;
  static constexpr int kWeightRowBytes = kWeightSliceK / kWeightsPerByte;  // in one slice
  static constexpr int kWeightSliceBytes = kStage.weight_slice_bytes;
  static constexpr int kWeightBytes = kStage.weight_bytes();
  static constexpr int kTokenSlices = kStage.token_slices;
  static constexpr int kTokenSliceK = kStageK / kTokenSlices;
  static constexpr int kTokenSliceBytes = kStage.token_slice_bytes;
  static constexpr int kOperandBytes = kStage.operand_bytes();
  static constexpr int kTokenScaleWords = kStage.token_scale_words;
  static constexpr bool kGathersScales = kKernel.gathers_scales();
  static constexpr int kSliceScaleWords = kStage.token_scale_words + kStage.weight_scale_words;

  static constexpr int kWarpgroups = warpgroups(kTile);
  static constexpr int kConsumerThreads = kWarpgroups * kWarpgroup;
  static constexpr int kAccumulators = kTokens / (kIsWide ? 1 : 2);
  // Each warpgroup has its own staging and storing warp, unless they fill one block of gated values together.
  static constexpr int kStagings = kGates ? 1 : kWarpgroups;
  // A large tile's consumers need the other warps' registers, which change hands a warpgroup at a time.
  static constexpr int kThreads = kConsumerThreads + (kIsLarge ? kWarpgroup : 2 * kWarp);

  static_assert(kBlockwiseBlock % (kFeatures / kWarpgroups) == 0,
                "a warpgroup's weights must lie within one block of blockwise scales");
  static_assert(
      kGates == (kFeatures == 2 * kBlockwiseBlock) && kGates == kSharesWeights,
      "a wide tile makes one block of each token's gated values, in a pair that shares its weights");
  static_assert(kTokenSlices * kTokenSliceBytes >= (kMmaRows - kFeatures) * kSliceBytes,
                "the MMA rows that a tile of few features does not fill must still lie inside its stage");
  static_assert(kStagedTokens % kStoreBoxRows == 0 && (!kIsLarge || kWarpgroups == 2),
                "staging holds whole store boxes, and needs the storing warps of a two-warpgroup tile");
};

// Whether a kernel for block scales has been given row scales.
template <class C>
__device__ __forceinline__ bool has_rows_instead(const GemmArgs& args) {
  return C::kTakesRowsToo && args.problem.scaling == Scaling::kRowPrecise;
}

}  // namespace g8::sm90
