// A call is bound by the SMs or by DRAM.
#include "core/sm90/cost_model.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace g8::sm90 {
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
  return problem.likely_rows() >= 8192 && mean_rows >= 768 && problem.k >= 2048 && problem.k < 16384;
}

// How much a call on one hot expert counts beside the expected one, and the tokens of a tile that suits it.
constexpr double kHotExpertWeight = 0.15;
constexpr int kHotExpertTokens = 64;

// Hot groups are rare, so only a call with this many bytes of weights can afford a launch for them.
constexpr double kMinHotSplitBytes = 600e6;

struct MainloopCosts {
  double slice, token, tile, cluster;
};

MainloopCosts mainloop_costs(const Costs& costs, const Kernel& kernel) {
#define G8_COSTS(name) MainloopCosts{costs.name##_slice, costs.name##_token, costs.name##_tile, 1}
#define G8_CLUSTER_COSTS(name) \
  MainloopCosts { costs.name##_slice, costs.name##_token, costs.name##_tile, costs.name##_cluster }
  const bool is_wgrad = kernel.kind == GemmKind::kWgrad, is_small = !is_large(kernel.tile());
  // MXFP8's large tiles share their warps and their epilogue.
  const auto mx_large_with = [&](double slice) {
    return MainloopCosts{slice, costs.mx_large_token, costs.mx_large_tile, 1};
  };
  switch (kernel.mainloop_id) {
    case MainloopId::kRowFast:
    case MainloopId::kRowPrecise:
    case MainloopId::kTransposing:
      return is_wgrad   ? G8_CLUSTER_COSTS(row_wgrad)
             : is_small ? G8_COSTS(row_small)
                        : G8_CLUSTER_COSTS(row_large);
    case MainloopId::kBlockScaled:
    case MainloopId::kMixedScaled: return G8_COSTS(block_small);
    case MainloopId::kBlockTokenRows:
    case MainloopId::kMixedTokenRows: return G8_CLUSTER_COSTS(block_large);
    case MainloopId::kBlockWgrad: return G8_CLUSTER_COSTS(block_wgrad);
    case MainloopId::kMxScaled:
      return kernel.tile_id == sm90_64x32 ? G8_COSTS(mx_64x32) : G8_COSTS(mx_scaled);
    case MainloopId::kMxExpanded:
      return is_wgrad                         ? G8_CLUSTER_COSTS(mx_wgrad)
             : kernel.tile_id == sm90_128x96  ? mx_large_with(costs.mx_128x96_slice)
             : kernel.tile_id == sm90_128x160 ? mx_large_with(costs.mx_128x160_slice)
             : is_small                       ? G8_COSTS(mx_small)
                                              : G8_CLUSTER_COSTS(mx_large);
    case MainloopId::kMxfp4:
      return kernel.tile_id == sm90_128x16    ? G8_COSTS(mxfp4_128x16)
             : kernel.tile_id == sm90_128x48  ? G8_COSTS(mxfp4_128x48)
             : kernel.tile_id == sm90_128x96  ? G8_COSTS(mxfp4_128x96)
             : kernel.tile_id == sm90_128x160 ? G8_COSTS(mxfp4_128x160)
             : is_small                       ? G8_COSTS(mxfp4_small)
                                              : G8_CLUSTER_COSTS(mxfp4_large);
  }
#undef G8_CLUSTER_COSTS
#undef G8_COSTS
  throw std::logic_error("grouped_fp8: a mainloop has no costs");
}

}  // namespace

bool splits_off_hot_groups(const Problem& problem, const Kernel& kernel) {
  return kernel.mainloop_id == MainloopId::kMxScaled && !knows_sizes(problem) &&
         problem.grouping != Grouping::kMasked && problem.m > 2 * kHotGroupRows &&
         likely_weights(problem) >= kMinHotSplitBytes;
}

CostModel::CostModel(const Problem& problem, const Gpu& gpu, int sm_count, const Costs& costs)
    : problem_(problem),
      costs_(costs),
      per_sm_(1.0 / sm_count),
      cycles_per_byte_(1 / gpu.memory_bytes_per_cycle),
      rows_(std::max(problem.likely_rows(), 1)) {
  const double groups = problem.groups;
  const bool known = knows_sizes(problem);
  active_groups_ = known ? groups : std::min(rows_, groups * -std::expm1(-rows_ / groups));
  mean_rows_ = rows_ / active_groups_;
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
double CostModel::waves(double tiles, bool is_cut, bool can_halve) const {
  const double mean = tiles * per_sm_, count = ceiling(mean - 1e-9);
  const double halving = can_halve && mean > 1 ? costs_.halved_wave : 0;
  const double halved = count - (count - mean >= 0.5 ? halving : 0);
  const double exact = halved - (can_halve && mean > 2 ? costs_.idle_power * (halved - mean) : 0);
  if (spread_ == 0) return exact;
  const double blur = std::min(1.0, costs_.wave_blur * (is_cut ? 2 * mean : mean));
  return exact + blur * (std::max(1.0, mean + (1 - halving) / 2) - exact);
}

double CostModel::slices(const Kernel& kernel) const {
  const int stage_k = kernel.stage().k;
  const bool varies = problem_.is_wgrad() && problem_.groups > 1;
  if (!varies) return round_up(problem_.k, stage_k) * (1.0 / kSliceBytes);
  // Groups that differ leave half a stage empty on average. Short ones differ by less than a stage, so they
  // go from needing one to needing two nearly together.
  const double mean = double(problem_.k) / stage_k;
  return (mean < 1.5 ? std::min(1 + square(square(mean)) / 2, 2.0) : mean + 0.5) * stage_k / kSliceBytes;
}

int CostModel::blocks_per_sm(const Kernel& kernel) const {
  const TileConfig& tile = kernel.tile();
  // Groups come whole, and one tile too many would take a second wave.
  const double tiles =
      ceiling(active_groups_) * tiles_per_group(tile.tokens) * ceil_div(problem_.n, tile.features);
  const int most = kernel.most_blocks_per_sm();
  return ceiling(tiles * per_sm_) == most ? most : tile.blocks_per_sm;
}

double CostModel::cycles(const Kernel& kernel, int tile_tokens) const {
  const TileConfig& tile = kernel.tile();
  const bool is_large = sm90::is_large(tile), is_clustered = tile.cluster > 1;
  const double m = rows_, n = problem_.n, k = problem_.k;
  const double limit = tile_tokens, step = kernel.cluster_token_step();

  const double per_group = tiles_per_group(limit);
  // A wgrad's cuts differ by a large step, and each SM takes many, so their mean counts and not the
  // largest.
  const double tokens = problem_.is_wgrad() ? ceiling(mean_rows_ / step) * step / per_group
                        : spread_ == 0      ? ceiling(mean_rows_ / (per_group * step)) * step
                                            : std::clamp((mean_rows_ + step / 2) / per_group, step, limit);
  const double tiles =
      active_groups_ * per_group * ceil_div(problem_.n, tile.cluster_features()) * tile.cluster;

  const MainloopCosts mainloop = mainloop_costs(costs_, kernel);
  const double multiply = std::sqrt(square(mainloop.slice) + square(mainloop.token * tokens));
  const bool is_misaligned =
      !problem_.is_wgrad() && !is_clustered && round_up(problem_.k, kVectorBytes) % kSectorBytes;
  const double weight_bytes = 1.0 / weights_per_byte(problem_.scaling);  // of one
  // A block that has half of a cluster's tokens does the work of one that has half of its features.
  const double features = double(tile.features) / tile.token_parts();
  const double load =
      (features * weight_bytes + tokens) * costs_.load_per_row * (is_misaligned ? kMisalignedLoads : 1);
  const double cluster_share = suits_a_cluster(problem_, mean_rows_) ? costs_.long_cluster : mainloop.cluster;
  const double slice = std::max(multiply, load) * (is_clustered ? cluster_share : 1);
  const double ends = mainloop.tile + costs_.store_per_token * tokens;
  double turns = waves(tiles, per_group > 1, std::min(limit, mean_rows_) >= kMinHalvedRows);
  // A block that expands weights gains little speed when the SM's other blocks have run out of tiles.
  if (kernel.mainloop_id == MainloopId::kMxfp4 && !is_large) {
    const double blocks = blocks_per_sm(kernel), count = ceiling(tiles * per_sm_);
    turns += costs_.mxfp4_idle_block * (ceiling(count / blocks) * blocks - count) / blocks;
  }
  // An SM's second block runs beside its first, and hides some of its waits.
  const double hidden = is_large ? 0
                                 : std::min(turns - 1, 1.0) * costs_.second_block *
                                       std::min(slices(kernel) * slice + ends, costs_.hidden_cycles);
  const double sm = turns * (slices(kernel) * slice + ends) - hidden;

  const double read = is_clustered ? costs_.cluster_dram : is_large ? costs_.large_dram : costs_.small_dram;
  const double write = costs_.write_dram + costs_.write_dram_per_token * tokens;
  const double passes = 1 + costs_.second_read * std::min(per_group - 1, 1.0);
  const double out_bytes = kernel.epilogue == Epilogue::kGate ? 0.5 : 2;  // for each sum
  const double dram =
      ((active_groups_ * n * weight_bytes * passes + m) * k * read + out_bytes * m * n * write) *
      cycles_per_byte_;

  const double expand = kernel.mainloop().expands_tokens ? expand_cycles() : 0;
  return soft_max(sm, dram) + expand + costs_.launch + (is_large ? costs_.large_launch : 0) +
         (is_clustered ? costs_.cluster_launch : 0);
}

double CostModel::expand_cycles() const {
  return costs_.expand_launch + 3 * rows_ * problem_.k * cycles_per_byte_;
}

double CostModel::gate_pass_cycles() const {
  return costs_.launch + 2.5 * rows_ * problem_.n * cycles_per_byte_;
}

double CostModel::hot_expert_cycles(const Kernel& kernel) const {
  const TileConfig& tile = kernel.tile();
  if (knows_sizes(problem_) || tile.tokens >= kHotExpertTokens) return 0;
  const double most_rows = has_slabs(problem_.grouping) ? problem_.m / problem_.groups : problem_.m;
  const double rows = std::min(rows_, most_rows);
  const double extra_passes = ceiling(rows / tile.tokens) - ceiling(rows / kHotExpertTokens);
  const double tiles = extra_passes * ceil_div(problem_.n, tile.features) * per_sm_;
  // The second launch expands every row, whether or not a group is hot.
  const double split = splits_off_hot_groups(problem_, kernel) ? expand_cycles() + costs_.launch : 0;
  return split +
         kHotExpertWeight * tiles * slices(kernel) * (tile.features + tile.tokens) * costs_.load_per_row;
}

}  // namespace g8::sm90
