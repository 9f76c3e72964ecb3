// Compile-time facts about one kernel instance, and the parameters that it is launched with.
#pragma once

#include <cuda.h>

#include "kernels/gemm.h"
#include "kernels/launch.cuh"

namespace g8::sm90 {

inline constexpr int kWarpgroup = 128;
inline constexpr int kStoreBoxRows = 16;

struct Params {
  CUtensorMap x_map;
  CUtensorMap w_map;
  CUtensorMap out_map;  // set only if `staged`
  GemmArgs args;
  Schedule schedule;
  SharedLayout shared;
  bool overlap;  // the kernel may start while earlier ones are finishing
  bool staged;   // the output is 16-bit and aligned, so TMA can store it
};

template <TileId kId, Scaling kHow, bool kWeightGradient>
struct Traits {
  static constexpr TileConfig kTile = kTiles[kId];
  static constexpr StageShape kStage = stage_shape(kTile, kHow, kWeightGradient);
  static constexpr bool kSumsGroups = kWeightGradient;
  static constexpr Scaling kScaling = kHow;
  static constexpr bool kExpanded = expands_to_bf16(kTile, kHow);
  static constexpr bool kTokensOnRows = has_tokens_on_rows(kTile, kHow, kSumsGroups);
  static constexpr bool kRowScaled = kStage.scale_bytes() == 0;

  static constexpr int kFeatures = kTile.features;
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kTokenStep = token_step(kTile, kHow, kSumsGroups);
  static constexpr int kTokenBox = kTile.token_box();
  static constexpr int kCluster = kTile.cluster;
  static constexpr int kBlocksPerSm = kTile.blocks_per_sm;
  static constexpr int kStagedTokens = kTile.staged_tokens;
  static constexpr int kSlots = tile_slots(kTile);
  static constexpr int kControlBytes = control_bytes(kTile);

  static constexpr int kSlices = kStage.slices;
  static constexpr int kSliceDepth = kStage.slice_depth;
  static constexpr int kDepth = kStage.depth();
  static constexpr int kWeightSliceBytes = kStage.weight_slice_bytes;
  static constexpr int kTokenSliceBytes = kStage.token_slice_bytes;
  static constexpr int kOperandBytes = kStage.operand_bytes();
  static constexpr int kTokenScaleWords = kStage.token_scale_words;
  static constexpr int kSliceScaleWords = kStage.token_scale_words + kStage.feature_scale_words;

  static constexpr int kWarpgroups = kTile.warpgroups();
  static constexpr int kConsumerThreads = kWarpgroups * kWarpgroup;
  // Two consumer warpgroups need the loaders' registers, which change hands a warpgroup at a time.
  static constexpr bool kMovesRegisters = kWarpgroups > 1;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters ? kWarpgroup : 2 * kWarp);

  static_assert(kFeatures <= kBlockwiseBlock && kBlockwiseBlock % kFeatures == 0,
                "a tile must lie within one block of blockwise weight scales");
  static_assert(kSlices * kTokenSliceBytes >= (kMmaRows - kFeatures) * kSliceBytes,
                "the MMA rows that a thin tile does not fill must still lie inside its stage");
  static_assert(kStagedTokens % kStoreBoxRows == 0 && (kStagedTokens == 0 || kMovesRegisters),
                "staging holds whole store boxes, and needs the storing warps of a wide tile");
};

}  // namespace g8::sm90
