// Choosing a tile, a schedule and a grid for a problem.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/sm90/kernels.h"

namespace g8 {

inline constexpr int kMaxDevices = 64;

struct Gpu {
  std::string name;  // as the driver gives it
  int sm_count;
  int shared_bytes_per_sm;
  double memory_bytes_per_cycle;  // DRAM bandwidth over the SM clock
  Architecture architecture = Architecture::kSm90;
};

// "H100", "H200" or "B200".
Gpu named_gpu(std::string_view name);

struct Overrides {
  std::optional<TileId> tile;
  int sm_limit = 0;  // 0 is no limit
  int tokens = 0;    // goes with `tile`; 0 leaves it to the planner
};

// Process-wide, so that they also reach the threads that torch runs work on.
Overrides current_overrides();
void set_overrides(const Overrides& overrides);

TileId tile_named(std::string_view name);

struct Plan {
  TileId tile;
  Schedule schedule;
  int blocks;
  bool overlap = false;  // launched with PDL, so it may start while the kernel before it is finishing
  // These two are for Hopper.
  const sm90::Kernel* kernel = nullptr;
  sm90::SharedLayout shared{};
  bool tuned = false;
};

// Whether the tile has a kernel for the problem, and can be cut to that many tokens.
bool is_valid(const Choice& choice, const Problem& problem);

// Everything that the cost model chooses among; none if the GPU has no kernel for the problem.
std::vector<Choice> candidates(const Problem& problem, const Gpu& gpu);

// A forced tile comes first, but binds only the problems that it can run. The tuning table comes next, unless
// there is an SM limit. Throws ArgumentError if what is forced does not fit.
Plan make_plan(const Problem& problem, const Gpu& gpu, const Overrides& overrides = {});

}  // namespace g8
