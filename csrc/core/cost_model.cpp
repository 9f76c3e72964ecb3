// A call is bound by the SMs, by DRAM or by L2.
#include "core/cost_model.h"

#include <algorithm>
#include <cmath>

namespace g8 {
namespace {

double square(double value) { return value * value; }

// A maximum that also charges for a close second.
double soft_max(double a, double b, double c) {
  return std::sqrt(std::sqrt(square(square(a)) + square(square(b)) + square(square(c))));
}

// FBGEMM's best tiles for Llama4's 16 experts are the narrowest that hold twice the mean group.
double blackwell_rank(const Problem& problem, int tokens) {
  const double mean_rows = double(problem.m) / std::clamp(problem.m, 1, problem.groups);
  const double wanted = knows_sizes(problem) ? mean_rows : 2 * mean_rows;
  return tokens >= wanted ? -1.0 / tokens : 1.0 / tokens;
}

}  // namespace

CostModel::CostModel(const Problem& problem, const Gpu& gpu, int sm_count, const Costs& costs)
    : problem_(problem),
      costs_(costs),
      per_sm_(1.0 / sm_count),
      cycles_per_byte_(1 / gpu.memory_bytes_per_cycle) {
  const double rows = std::max(problem.m, 1), groups = problem.groups;
  const bool known = knows_sizes(problem);
  active_groups_ = known ? groups : std::min(rows, groups * -std::expm1(-rows / groups));
  mean_rows_ = rows / active_groups_;
  spread_ = known ? 0 : std::sqrt(mean_rows_ - 1 + square(costs.routing_skew * (mean_rows_ - 1)));
  if (problem.scaling == Scaling::kMx) {
    narrow_ = {costs.mx_narrow, costs.mx_narrow_per_token}, wide_ = {costs.mx_wide, costs.mx_wide_per_token};
  } else if (problem.scaling == Scaling::kBlock128) {
    narrow_ = {costs.block_narrow, costs.block_narrow_per_token},
    wide_ = {costs.block_wide, costs.block_wide_per_token};
  } else {
    narrow_ = {costs.row_narrow, costs.row_narrow_per_token},
    wide_ = {costs.row_wide, costs.row_wide_per_token};
  }
}

double CostModel::tiles_per_group(double limit) const {
  if (spread_ == 0) return std::ceil(mean_rows_ / limit);
  if (mean_rows_ >= limit) return mean_rows_ / limit + 0.5;
  // The share of groups that outgrow one tile: half when the mean just fits, none two deviations below that.
  return 1 + 0.5 * square(std::max(0.0, 1 - (limit - mean_rows_) / (2 * spread_)));
}

double CostModel::cycles(const Plan& plan) const {
  const TileConfig& tile = kTiles[plan.tile];
  if (tile.architecture == Architecture::kSm100) return blackwell_rank(problem_, tile.tokens);
  const bool is_wide = tile.warpgroups() > 1, is_clustered = tile.cluster > 1, is_exact = spread_ == 0;
  const double m = problem_.m, n = problem_.n, k = problem_.k;
  const double limit = plan.schedule.token_limit, step = plan.schedule.token_step;

  const double per_group = tiles_per_group(limit);
  const double width = is_exact ? std::ceil(mean_rows_ / per_group / step) * step
                                : std::clamp((mean_rows_ + step / 2) / per_group, step, limit);
  const double tiles = active_groups_ * per_group * plan.schedule.feature_tiles * tile.cluster;
  const double waves = is_exact ? std::ceil(tiles * per_sm_) : std::max(1.0, tiles * per_sm_ + 0.5);
  const double slices = round_up(problem_.k, tile.depth) / kSliceBytes;

  const double multiply = is_wide ? std::sqrt(square(wide_.fixed) + square(wide_.per_token * width))
                                  : narrow_.fixed + narrow_.per_token * width;
  const double slice = std::max(multiply, (tile.features + width) * costs_.load_per_row) *
                       (is_clustered ? costs_.cluster_factor : 1);
  const double sm = waves * (slices * slice + (is_wide ? costs_.wide_tile + costs_.store_per_token * width
                                                       : costs_.narrow_tile));
  const double dram = (active_groups_ * n * k + m * k + 2 * m * n) * cycles_per_byte_ *
                      (is_clustered ? costs_.cluster_dram_factor : costs_.dram_factor);
  const double l2 =
      tiles * slices * kSliceBytes * (tile.features + width / tile.cluster) * per_sm_ * costs_.l2_per_byte;
  const double expand =
      expands_to_bf16(tile, problem_.scaling) ? costs_.expand_launch + 3 * m * k * cycles_per_byte_ : 0;
  return soft_max(sm, dram, l2) + expand + costs_.launch + (is_clustered ? costs_.cluster_launch : 0);
}

}  // namespace g8
