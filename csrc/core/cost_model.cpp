#include "core/cost_model.h"

#include <algorithm>
#include <cmath>

namespace g8 {

Routing expected_routing(const Problem& problem) {
  const double rows = std::max(problem.m, 1), groups = problem.groups;
  if (problem.grouping == Grouping::kUniform || problem.groups == 1) return {groups, rows / groups, 0};
  const double active = std::min(rows, groups * -std::expm1(-rows / groups));
  const double mean = rows / active;
  return {active, mean, std::sqrt(mean - 1)};
}

double estimate_cycles(const Problem& problem, const Routing& routing, const Gpu& gpu, int sm_count,
                       const Plan& plan) {
  const TileConfig& tile = kTiles[plan.tile];
  const double limit = plan.schedule.token_limit;
  const double token_tiles = routing.spread == 0 ? std::ceil(routing.mean_rows / limit)
                                                 : std::max(1.0, (routing.mean_rows + 2 * routing.spread) / limit);
  const double width = routing.mean_rows / token_tiles;
  const double tiles = routing.active_groups * token_tiles * plan.schedule.feature_tiles * tile.cluster;
  const double slices = round_up(problem.k, tile.depth) / 128;
  const double per_slice = std::max({2 * width * tile.warpgroups(), (tile.features + width / tile.cluster) * 128 / 40, 80.0});
  const double sm = std::ceil(tiles / sm_count) * (slices * per_slice + 500);
  const double memory = routing.active_groups * problem.n * problem.k / gpu.memory_bytes_per_cycle;
  return std::max(sm, memory) + 0.1 * std::min(sm, memory);
}

}  // namespace g8
