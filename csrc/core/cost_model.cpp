// A call is bound by the SMs or by DRAM.
#include "core/cost_model.h"

#include <algorithm>
#include <cmath>

namespace g8 {
namespace {

// Faster than std::ceil where the compiler may not assume SSE4.1.
double ceiling(double value) {
  const double whole = static_cast<int64_t>(value);
  return whole + (whole < value);
}

double square(double value) { return value * value; }

// A maximum that also charges for a close second.
double soft_max(double a, double b) { return std::sqrt(std::sqrt(square(square(a)) + square(square(b)))); }

// Rows that do not start on a 32-byte sector load about this much slower, unless a cluster has halved the
// tokens' traffic. No fitted model has such rows.
constexpr double kMisalignedLoads = 1.4;
constexpr int kSectorBytes = 32;

// Long calls are held back by the card's power, which a cluster saves by halving the tokens' traffic. Over
// still longer sums it has measured up to 10% slower.
bool suits_a_cluster(const Problem& problem, double mean_rows) {
  return problem.m >= 8192 && mean_rows >= 768 && problem.k >= 2048 && problem.k < 16384;
}

struct Mainloop {
  double slice, token, tile, cluster;
};

Mainloop mainloop_costs(const Costs& costs, const Problem& problem, bool is_wide) {
#define G8_MAINLOOP(kind) costs.kind##_slice, costs.kind##_token, costs.kind##_tile
#define G8_MAINLOOPS(scaling)                                                                        \
  (problem.sums_groups ? Mainloop{G8_MAINLOOP(scaling##_gradient), costs.scaling##_gradient_cluster} \
   : is_wide           ? Mainloop{G8_MAINLOOP(scaling##_wide), costs.scaling##_wide_cluster}         \
                       : Mainloop{G8_MAINLOOP(scaling##_narrow), 1})
  if (problem.scaling == Scaling::kMx) return G8_MAINLOOPS(mx);
  return problem.scaling == Scaling::kBlock128 ? G8_MAINLOOPS(block) : G8_MAINLOOPS(row);
#undef G8_MAINLOOPS
#undef G8_MAINLOOP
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
}

double CostModel::tiles_per_group(double limit) const {
  if (spread_ == 0) return ceiling(mean_rows_ / limit);
  if (mean_rows_ >= limit) return mean_rows_ / limit + 0.5;
  // The share of groups that outgrow one tile: half when the mean just fits, and none far below that.
  return 1 + 0.5 * square(std::max(0.0, 1 - (limit - mean_rows_) / (costs_.routing_reach * spread_)));
}

// The tiles of the busiest SM, less what a short last wave saves. Where their number depends on the routing,
// the last wave is half full on average.
double CostModel::waves(double tiles, bool is_cut, bool is_tall) const {
  const double mean = tiles * per_sm_, count = ceiling(mean - 1e-9);
  const double halving = is_tall && mean > 1 ? costs_.halved_wave : 0;
  const double halved = count - (count - mean >= 0.5 ? halving : 0);
  const double exact = halved - (is_tall && mean > 2 ? costs_.idle_power * (halved - mean) : 0);
  if (spread_ == 0) return exact;
  const double blur = std::min(1.0, costs_.wave_blur * (is_cut ? 2 * mean : mean));
  return exact + blur * (std::max(1.0, mean + (1 - halving) / 2) - exact);
}

double CostModel::slices(const TileConfig& tile) const {
  const int depth = expands_to_bf16(tile, problem_.scaling) ? kExpandedDepth : tile.depth;
  const bool varies = problem_.sums_groups && problem_.groups > 1;
  if (!varies) return round_up(problem_.k, depth) * (1.0 / kSliceBytes);
  // Groups that differ leave half a stage empty on average. Short ones differ by less than a stage, so they
  // go from needing one to needing two nearly together.
  const double mean = double(problem_.k) / depth;
  return (mean < 1.5 ? std::min(1 + square(square(mean)) / 2, 2.0) : mean + 0.5) * depth / kSliceBytes;
}

double CostModel::cycles(const Choice& choice) const {
  const TileConfig& tile = kTiles[choice.tile];
  if (tile.architecture == Architecture::kSm100) return blackwell_rank(problem_, tile.tokens);
  const bool is_wide = tile.warpgroups() > 1, is_clustered = tile.cluster > 1;
  const double m = problem_.m, n = problem_.n, k = problem_.k;
  const double limit = choice.tokens, step = token_step(tile, problem_.scaling, problem_.sums_groups);

  const double per_group = tiles_per_group(limit);
  // A gradient's cuts differ by a large step, and each SM takes many, so their mean counts and not the
  // widest.
  const double width = problem_.sums_groups ? ceiling(mean_rows_ / step) * step / per_group
                       : spread_ == 0       ? ceiling(mean_rows_ / (per_group * step)) * step
                                            : std::clamp((mean_rows_ + step / 2) / per_group, step, limit);
  const double tiles =
      active_groups_ * per_group * ceil_div(problem_.n, tile.features * tile.cluster) * tile.cluster;

  const Mainloop mainloop = mainloop_costs(costs_, problem_, is_wide);
  const double multiply = std::sqrt(square(mainloop.slice) + square(mainloop.token * width));
  const bool is_misaligned =
      !problem_.sums_groups && !is_clustered && round_up(problem_.k, kVectorBytes) % kSectorBytes;
  const double load = (tile.features + width) * costs_.load_per_row * (is_misaligned ? kMisalignedLoads : 1);
  const double cluster_share = suits_a_cluster(problem_, mean_rows_) ? costs_.long_cluster : mainloop.cluster;
  const double slice = std::max(multiply, load) * (is_clustered ? cluster_share : 1);
  const double ends = mainloop.tile + costs_.store_per_token * width;
  const double turns = waves(tiles, per_group > 1, std::min(limit, mean_rows_) >= kMinHalvedRows);
  // An SM's second block runs beside its first, and hides some of its waits.
  const double hidden = is_wide ? 0
                                : std::min(turns - 1, 1.0) * costs_.second_block *
                                      std::min(slices(tile) * slice + ends, costs_.hidden_cycles);
  const double sm = turns * (slices(tile) * slice + ends) - hidden;

  const double read = is_clustered ? costs_.cluster_dram : is_wide ? costs_.wide_dram : costs_.narrow_dram;
  const double write = costs_.write_dram + costs_.write_dram_per_token * width;
  const double passes = 1 + costs_.second_read * std::min(per_group - 1, 1.0);
  const double dram = ((active_groups_ * n * passes + m) * k * read + 2 * m * n * write) * cycles_per_byte_;

  const double expand =
      expands_to_bf16(tile, problem_.scaling) ? costs_.expand_launch + 3 * m * k * cycles_per_byte_ : 0;
  return soft_max(sm, dram) + expand + costs_.launch + (is_wide ? costs_.wide_launch : 0) +
         (is_clustered ? costs_.cluster_launch : 0);
}

}  // namespace g8
