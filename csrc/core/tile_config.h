// The tile shapes of every architecture.
#pragma once

#include "core/architectures.h"

namespace g8 {

struct TileConfig {
  const char* name;
  int features;       // weight rows; under 64, the MMA's other rows compute nothing useful
  int tokens;         // the most rows of x; a tile with fewer runs a smaller MMA
  int tile_k;         // bytes of each row in one pipeline stage
  int cluster;        // blocks that share one operand by multicast, and divide the other
  int blocks_per_sm;  // resident blocks, which divide the shared memory
  int staged_tokens;  // output rows buffered for TMA stores, beside a borrowed stage; 0 stores from registers
  bool shares_weights;  // otherwise a cluster shares its tokens
  Architecture architecture = Architecture::kSm90;
  bool is_mx = false;  // these two say which problems a Blackwell tile is compiled for
  bool has_float_output = false;

  constexpr int token_parts() const { return shares_weights ? cluster : 1; }
  constexpr int cluster_tokens() const { return tokens * token_parts(); }
  constexpr int cluster_features() const { return features * cluster / token_parts(); }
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
  {#name, 128, tokens, 128, 2, 1, 0, false, Architecture::kSm100, __VA_ARGS__},
#include "core/kernels.def"
};

// What the planner and the tuner choose.
struct Choice {
  TileId tile;
  int tokens;  // the most rows that any block or cluster takes of a group at one time
};

}  // namespace g8
