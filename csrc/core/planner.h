// Choosing a tile, a schedule and a grid for a problem.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/schedule.h"
#include "core/tile_config.h"

namespace g8 {

inline constexpr int kMaxDevices = 64;

struct Gpu {
  int sm_count;
  int shared_bytes_per_sm;
  double memory_bytes_per_cycle;  // DRAM bandwidth over the SM clock
};

// "H100" or "H200".
Gpu named_gpu(std::string_view name);

struct Overrides {
  std::optional<TileId> tile;
  int sm_limit = 0;  // 0 is no limit
};

// Process-wide, so that they also reach the threads that torch runs work on.
Overrides current_overrides();
void set_overrides(const Overrides& overrides);

TileId tile_named(std::string_view name);

struct Plan {
  TileId tile;
  Schedule schedule;
  SharedLayout shared;
  int blocks;
  bool overlap;  // may start while the kernel before it is finishing
};

// A forced narrow tile does not bind a weight gradient. Throws ArgumentError if a forced tile cannot run
// within the SM limit.
Plan make_plan(const Problem& problem, const Gpu& gpu, const Overrides& overrides = {});

}  // namespace g8
