// How long a Hopper kernel should take on a problem.
#pragma once

#include "core/planner.h"

namespace g8::sm90 {

// The least rows of a mean group for which the last wave's tiles are halved. A smaller tile's loads are
// mostly weights, which halving would read twice.
inline constexpr int kMinHalvedRows = 128;

struct Costs {
#define G8_COST(name, value) double name = value;
#include "core/sm90/costs.def"
#undef G8_COST
};

inline constexpr Costs kFittedCosts;

// Those of the groups that have rows.
inline double likely_weights(const Problem& problem) {
  return double(smaller(problem.groups, problem.likely_rows())) * problem.n * problem.k;
}

inline constexpr int kHotGroupRows = 128;

// Whether a call on this kernel leaves any groups of more than kHotGroupRows to a second launch.
bool splits_off_hot_groups(const Problem& problem, const Kernel& kernel);

class CostModel {
 public:
  CostModel(const Problem& problem, const Gpu& gpu, int sm_count, const Costs& costs);

  // In SM cycles, under the routing that is to be expected, with tiles of at most `tokens` rows.
  double cycles(const Kernel& kernel, int tokens) const;

  // More than the tile's usual number only if each block then has one tile, and some would otherwise have
  // two.
  int blocks_per_sm(const Kernel& kernel) const;

  // A charge for the risk that one expert takes every row, and reads its weights again for each small tile.
  double hot_expert_cycles(const Kernel& kernel) const;

  // Of a kernel that takes the 16-bit result through a gate into FP8.
  double gate_pass_cycles() const;

 private:
  double expand_cycles() const;
  double tiles_per_group(double limit) const;
  double waves(double tiles, bool is_cut, bool can_halve) const;
  double slices(const Kernel& kernel) const;

  const Problem& problem_;
  const Costs& costs_;
  double per_sm_;
  double cycles_per_byte_;
  // Group sizes live on the device, so these are what is to be expected of them.
  double rows_;
  double active_groups_;
  double mean_rows_;  // of an active group
  double spread_;     // the standard deviation of those rows
};

}  // namespace g8::sm90
