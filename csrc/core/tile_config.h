// The tile shapes of every architecture.
#pragma once

#include "core/architectures.h"

namespace g8 {

struct TileConfig {
  const char* name;
  int features;       // weight rows; under 64, the MMA's other rows compute nothing useful
  int tokens;         // the most rows of x; a tile with fewer runs a smaller MMA
  int tile_k;         // bytes of each row in one pipeline stage
  int cluster;        // blocks along the features that share one multicast token tile
  int blocks_per_sm;  // resident blocks, which divide the shared memory
  int staged_tokens;  // output rows buffered for TMA stores, beside a borrowed stage; 0 stores from registers
  Architecture architecture = Architecture::kSm90;
  bool is_mx = false;  // these two say which problems a Blackwell tile is compiled for
  bool has_float_output = false;
};

enum TileId {
#define G8_SM90_TILE(name, ...) name,
#define G8_SM100_TILE(name, ...) name,
#include "core/kernels.def"
  kTileCount
};

inline constexpr TileConfig kTiles[] = {
#define G8_SM90_TILE(name, ...) {#name, __VA_ARGS__},
#define G8_SM100_TILE(name, tokens, ...) \
  {#name, 128, tokens, 128, 2, 1, 0, Architecture::kSm100, __VA_ARGS__},
#include "core/kernels.def"
};

// What the planner and the tuner choose.
struct Choice {
  TileId tile;
  int tokens;  // the most rows in any of a group's tiles
};

}  // namespace g8
