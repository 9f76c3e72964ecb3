// Tile shapes, and the shared memory that each one needs.
#pragma once

#include "core/architectures.h"
#include "core/schedule.h"

namespace g8 {

inline constexpr int kMmaRows = 64;      // weight rows in one warpgroup's MMA
inline constexpr int kSliceBytes = 128;  // one swizzled row of an operand
inline constexpr int kMaxStages = 8;
inline constexpr int kLineBytes = 128;      // of L2
inline constexpr int kMinHalvedRows = 128;  // of a mean group; a narrower tile's loads are mostly weights

struct TileConfig {
  const char* name;
  int features;       // weight rows; under 64, the MMA's other rows compute nothing useful
  int tokens;         // the most rows of x; each tile runs only as wide as it needs
  int depth;          // elements of K in one pipeline stage
  int cluster;        // blocks along the features that share one multicast token tile
  int blocks_per_sm;  // resident blocks, which divide the shared memory
  int staged_tokens;  // output rows buffered for TMA stores, beside a borrowed stage; 0 stores from registers
  Architecture architecture = Architecture::kSm90;
  bool is_mx = false;  // these two say which problems a Blackwell tile is compiled for
  bool sums_to_float = false;

  constexpr int warpgroups() const { return ceil_div(features, kMmaRows); }
  constexpr int token_box() const { return tokens > 64 ? 32 : tokens > 16 ? 16 : 8; }
};

enum TileId {
#define G8_SM90_TILE(name, ...) name,
#define G8_SM100_TILE(name, ...) name,
#include "core/tiles.def"
  kTileCount
};

inline constexpr TileConfig kTiles[] = {
#define G8_SM90_TILE(name, ...) {#name, __VA_ARGS__},
#define G8_SM100_TILE(name, tokens, ...) \
  {#name, 128, tokens, 128, 2, 1, 0, Architecture::kSm100, __VA_ARGS__},
#include "core/tiles.def"
};

// Scaling every MMA's result is bound by the float32 units once tiles are wide, so those multiply MX
// operands as bfloat16, in which an e4m3 value times a power of two is exact.
constexpr bool expands_to_bf16(const TileConfig& tile, Scaling scaling) {
  return scaling == Scaling::kMx && tile.warpgroups() > 1;
}

inline constexpr int kExpandedDepth = kSliceBytes / 2;

// Tokens usually run along the MMA's flexible side, where a thread meets a quarter of their scales. Reading
// those for every 128 of K slows a wide tile by a third, so there they take the 64-row side instead.
constexpr bool has_tokens_on_rows(const TileConfig& tile, Scaling scaling, bool sums_groups) {
  return scaling == Scaling::kBlock128 && !sums_groups && tile.warpgroups() > 1;
}

// A weight gradient's tiles are never narrow, and its sums are never left to the tensor cores.
constexpr bool can_sum_groups(const TileConfig& tile, Scaling scaling) {
  return tile.warpgroups() > 1 && scaling != Scaling::kRowFast;
}

// A tile's width is a multiple of this.
constexpr int token_step(const TileConfig& tile, Scaling scaling, bool sums_groups) {
  if (tile.architecture == Architecture::kSm100) return tile.tokens;
  return sums_groups || has_tokens_on_rows(tile, scaling, false) ? kMmaRows : smaller(tile.token_box(), 16);
}

// What the planner and the tuner choose.
struct Choice {
  TileId tile;
  int tokens;  // the widest that a group's tiles are cut
};

constexpr bool can_run(const TileConfig& tile, const Problem& problem) {
  if (tile.architecture == Architecture::kSm90)
    return !problem.sums_groups || can_sum_groups(tile, problem.scaling);
  return problem.scaling != Scaling::kBlock128 && tile.is_mx == (problem.scaling == Scaling::kMx) &&
         tile.sums_to_float == problem.sums_to_float;
}

constexpr bool is_valid(const Choice& choice, const Problem& problem) {
  const TileConfig& tile = kTiles[choice.tile];
  return can_run(tile, problem) && choice.tokens > 0 && choice.tokens <= tile.tokens &&
         choice.tokens % token_step(tile, problem.scaling, problem.sums_groups) == 0;
}

// One pipeline stage is `slices` runs of K, each with its own weights, tokens and scales.
struct StageShape {
  int slices;
  int slice_depth;
  int weight_slice_bytes;
  int token_slice_bytes;
  int token_scale_words;    // per slice
  int feature_scale_words;  // per slice

  constexpr int depth() const { return slices * slice_depth; }
  constexpr int operand_bytes() const { return slices * (weight_slice_bytes + token_slice_bytes); }
  constexpr int scale_bytes() const { return slices * (token_scale_words + feature_scale_words) * 4; }
};

constexpr StageShape stage_shape(const TileConfig& tile, Scaling scaling, bool sums_groups) {
  const int token_bytes = tile.tokens * kSliceBytes;
  if (expands_to_bf16(tile, scaling)) {
    return {1, kExpandedDepth, tile.features * kExpandedDepth, token_bytes, 0, tile.features};
  }
  StageShape shape{tile.depth / kSliceBytes, kSliceBytes, tile.features * kSliceBytes, token_bytes, 0, 0};
  if (scaling == Scaling::kBlock128 || scaling == Scaling::kMx) {
    shape.token_scale_words = round_up(tile.tokens, 16);
    // Blockwise weights have one scale a slice, padded so that the next slice stays 16-byte aligned.
    shape.feature_scale_words = scaling == Scaling::kMx || sums_groups ? tile.features : 4;
  }
  return shape;
}

// Tiles whose description and row scales can wait in shared memory. Narrow tiles may be one stage long.
constexpr int tile_slots(const TileConfig& tile) { return tile.warpgroups() > 1 ? 2 : 4; }

// Room for the barriers and the tile slots.
constexpr int control_bytes(const TileConfig& tile) {
  return 448 + tile_slots(tile) * (32 + 4 * (tile.tokens + 2 * tile.features));
}

// Byte offsets into a block's shared memory. The operand stages come first.
struct SharedLayout {
  int stages;
  int staging;
  int scales;
  int control;
  int table;
  int bytes;
};

// Fits as many stages as `budget` bytes leave beside the group table.
constexpr SharedLayout shared_layout(const TileConfig& tile, const Problem& problem, int budget) {
  const StageShape stage = stage_shape(tile, problem.scaling, problem.sums_groups);
  const int staging_bytes = tile.staged_tokens * tile.features * 2;
  const int spare = budget - staging_bytes - control_bytes(tile) - table_bytes(problem.groups);
  SharedLayout layout{};
  layout.stages = smaller(kMaxStages, spare / (stage.operand_bytes() + stage.scale_bytes()));
  layout.staging = layout.stages * stage.operand_bytes();
  layout.scales = layout.staging + staging_bytes;
  layout.control = layout.scales + layout.stages * stage.scale_bytes();
  layout.table = layout.control + control_bytes(tile);
  layout.bytes = layout.table + table_bytes(problem.groups);
  return layout;
}

}  // namespace g8
