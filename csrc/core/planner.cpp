#include "core/planner.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "core/cost_model.h"
#include "core/errors.h"

namespace g8 {
namespace {

constexpr int kReservedSharedBytes = 1024;  // the driver's share of each block
constexpr int kBandFeatures = 2048;
constexpr int kMinStages = 2;

// Tile + 1 above the SM limit, in one word so that a reader never sees half of a change.
std::atomic<uint64_t> packed_overrides{0};

// Nothing if the tile cannot run on this many SMs.
std::optional<Plan> lay_out(const Problem& problem, const Gpu& gpu, int sm_count, TileId id,
                            int token_limit) {
  const TileConfig& tile = kTiles[id];
  // Extra blocks would spread over the SMs that a limit is meant to leave free; so would an early start.
  const bool whole_gpu = sm_count == gpu.sm_count;
  const int blocks_per_sm = whole_gpu ? tile.blocks_per_sm : 1;
  const int64_t resident_clusters = sm_count * blocks_per_sm / tile.cluster;
  const SharedLayout shared =
      shared_layout(tile, problem, gpu.shared_bytes_per_sm / blocks_per_sm - kReservedSharedBytes);
  if (resident_clusters == 0 || shared.stages < kMinStages) return std::nullopt;

  const int features = tile.features * tile.cluster;
  const int slab_rows = has_slabs(problem.grouping) ? problem.m / problem.groups : 0;
  const Schedule schedule{token_limit,
                          token_step(tile, problem.scaling, problem.sums_groups),
                          slab_rows,
                          features,
                          ceil_div(problem.n, features),
                          kBandFeatures / features};
  const int64_t groups_with_rows = std::min(problem.groups, problem.m);
  const int64_t most_token_tiles = groups_with_rows + (problem.m - groups_with_rows) / token_limit;
  const int clusters = std::min(resident_clusters, most_token_tiles * schedule.feature_tiles);
  return Plan{id, schedule, shared, clusters * tile.cluster, whole_gpu};
}

// The next narrower cut worth costing, or 0. Narrower tiles give a small problem enough of them for all the
// SMs; and where sizes are known, a slightly narrower one may fill the last wave better.
int next_limit(const Problem& problem, const Routing& routing, const TileConfig& tile, int limit) {
  if (limit <= kMmaRows) return 0;
  const int step = token_step(tile, problem.scaling, problem.sums_groups);
  if (routing.spread == 0 && step < kMmaRows && limit > tile.tokens * 3 / 4) return limit - step;
  return limit > tile.tokens / 2 ? tile.tokens / 2 : limit / 2;
}

}  // namespace

Gpu named_gpu(std::string_view name) {
  if (name == "H100") return {132, 233472, 3352e9 / 1980e6};
  if (name == "H200") return {132, 233472, 4814e9 / 1980e6};
  refuse("plan", "gpu must be one that has kernels, 'H100' or 'H200', got '", name, "'");
}

Overrides current_overrides() {
  const uint64_t packed = packed_overrides.load(std::memory_order_relaxed);
  Overrides overrides;
  if (packed >> 32) overrides.tile = static_cast<TileId>((packed >> 32) - 1);
  overrides.sm_limit = static_cast<uint32_t>(packed);
  return overrides;
}

void set_overrides(const Overrides& overrides) {
  const uint64_t tile = overrides.tile ? *overrides.tile + 1 : 0;
  packed_overrides.store(tile << 32 | static_cast<uint32_t>(overrides.sm_limit), std::memory_order_relaxed);
}

TileId tile_named(std::string_view name) {
  std::string known;
  for (int id = 0; id < kTileCount; ++id) {
    if (name == kTiles[id].name) return static_cast<TileId>(id);
    known += (id ? ", " : "") + std::string(kTiles[id].name);
  }
  refuse("override", "config must be one of ", known, ", got '", name, "'");
}

Plan make_plan(const Problem& problem, const Gpu& gpu, const Overrides& overrides) {
  const int sm_count = overrides.sm_limit ? std::min(overrides.sm_limit, gpu.sm_count) : gpu.sm_count;
  const Routing routing = expected_routing(problem);
  const auto can_run = [&](int id) {
    return !problem.sums_groups || can_sum_groups(kTiles[id], problem.scaling);
  };
  std::optional<Plan> best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (int id = 0; id < kTileCount; ++id) {
    if (!can_run(id) || (overrides.tile && can_run(*overrides.tile) && id != *overrides.tile)) continue;
    const TileConfig& tile = kTiles[id];
    for (int limit = tile.tokens; limit > 0; limit = next_limit(problem, routing, tile, limit)) {
      const std::optional<Plan> plan = lay_out(problem, gpu, sm_count, static_cast<TileId>(id), limit);
      if (!plan) break;
      const double cycles = estimate_cycles(problem, routing, gpu, sm_count, *plan);
      if (cycles < best_cycles) {
        best = plan;
        best_cycles = cycles;
      }
    }
  }
  if (best) return *best;
  refuse("override", "config ", overrides.tile ? kTiles[*overrides.tile].name : "(any)", " cannot run ",
         problem.groups, " groups on ", sm_count, " SM; raise sm_limit or leave config unset");
}

}  // namespace g8
