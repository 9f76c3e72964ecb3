// A call is bound by the SMs, by DRAM or by L2. The constants are in SM cycles, and were fitted to choose
// well among the tiles on an H100; docs/architecture.md gives the method.
#include "core/cost_model.h"

#include <algorithm>
#include <cmath>

namespace g8 {
namespace {

// The time for 128 of K in one tile.
struct SliceCost {
  double fixed;
  double per_token;
};

struct ScalingCost {
  SliceCost narrow;  // these add up
  SliceCost wide;    // two warpgroups overlap them
  double cluster_gain;
};

constexpr ScalingCost scaling_cost(Scaling scaling) {
  if (scaling == Scaling::kMx) return {{102, 19.0}, {1216, 11.6}, 0.98};
  if (scaling == Scaling::kBlock128) return {{32, 7.8}, {128, 6.0}, 0.965};
  return {{50, 6.0}, {448, 5.4}, 0.97};
}

constexpr double kLaunchCycles = 5940;
constexpr double kClusterLaunchCycles = 3610;
constexpr double kExpandLaunchCycles = 3860;
constexpr double kNarrowTileCycles = 395;
constexpr double kWideTileCycles = 1990;
constexpr double kStoreCyclesPerToken = 5.4;
constexpr double kLoadCyclesPerRow = 2.9;  // for one SM to fetch a slice of a weight or token row
constexpr double kL2BytesPerSmCycle = 33.9;
constexpr double kDramSlowdown = 1.09;
constexpr double kClusterDramSlowdown = 1.34;  // clustered tiles keep fewer loads in flight
constexpr double kRoutingSkew = 0.3;           // real routers' spread, beyond chance, as a share of the mean

double square(double value) { return value * value; }

// A maximum that also charges for a close second.
double soft_max(double a, double b, double c) {
  return std::sqrt(std::sqrt(square(square(a)) + square(square(b)) + square(square(c))));
}

double token_tiles_per_group(const Routing& routing, double limit) {
  if (routing.spread == 0) return std::ceil(routing.mean_rows / limit);
  if (routing.mean_rows >= limit) return routing.mean_rows / limit + 0.5;
  // The share of groups that outgrow one tile: half when the mean just fits, none two deviations below that.
  return 1 + 0.5 * square(std::max(0.0, 1 - (limit - routing.mean_rows) / (2 * routing.spread)));
}

}  // namespace

Routing expected_routing(const Problem& problem) {
  const double rows = std::max(problem.m, 1), groups = problem.groups;
  if (problem.grouping == Grouping::kUniform || problem.groups == 1) return {groups, rows / groups, 0};
  const double active = std::min(rows, groups * -std::expm1(-rows / groups));
  const double mean = rows / active;
  return {active, mean, std::sqrt(mean - 1 + square(kRoutingSkew * (mean - 1)))};
}

double estimate_cycles(const Problem& problem, const Routing& routing, const Gpu& gpu, int sm_count,
                       const Plan& plan) {
  const TileConfig& tile = kTiles[plan.tile];
  const bool is_wide = tile.warpgroups() > 1, is_clustered = tile.cluster > 1, is_exact = routing.spread == 0;
  const double m = problem.m, n = problem.n, k = problem.k;
  const double limit = plan.schedule.token_limit, step = plan.schedule.token_step;

  const double per_group = token_tiles_per_group(routing, limit);
  const double width = is_exact ? std::ceil(routing.mean_rows / per_group / step) * step
                                : std::clamp((routing.mean_rows + step / 2) / per_group, step, limit);
  const double tiles = routing.active_groups * per_group * plan.schedule.feature_tiles * tile.cluster;
  const double waves = is_exact ? std::ceil(tiles / sm_count) : std::max(1.0, tiles / sm_count + 0.5);
  const double slices = round_up(problem.k, tile.depth) / kSliceBytes;

  const ScalingCost cost = scaling_cost(problem.scaling);
  const double multiply = is_wide ? std::sqrt(square(cost.wide.fixed) + square(cost.wide.per_token * width))
                                  : cost.narrow.fixed + cost.narrow.per_token * width;
  const double slice = std::max(multiply, (tile.features + width) * kLoadCyclesPerRow) *
                       (is_clustered ? cost.cluster_gain : 1);
  const double sm = waves * (slices * slice +
                             (is_wide ? kWideTileCycles + kStoreCyclesPerToken * width : kNarrowTileCycles));
  const double dram = (routing.active_groups * n * k + m * k + 2 * m * n) / gpu.memory_bytes_per_cycle *
                      (is_clustered ? kClusterDramSlowdown : kDramSlowdown);
  const double l2 =
      tiles * slices * kSliceBytes * (tile.features + width / tile.cluster) / (sm_count * kL2BytesPerSmCycle);

  const double expand = expands_to_bf16(tile, problem.scaling)
                            ? kExpandLaunchCycles + 3 * m * k / gpu.memory_bytes_per_cycle
                            : 0;
  return soft_max(sm, dram, l2) + expand + kLaunchCycles + (is_clustered ? kClusterLaunchCycles : 0);
}

}  // namespace g8
