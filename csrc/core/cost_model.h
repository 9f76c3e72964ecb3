// How long a plan should take.
#pragma once

#include "core/planner.h"

namespace g8 {

struct Costs {
#define G8_COST(name, value) double name = value;
#include "core/costs.def"
#undef G8_COST
};

inline constexpr Costs kFittedCosts;

class CostModel {
 public:
  CostModel(const Problem& problem, const Gpu& gpu, int sm_count, const Costs& costs);

  // In SM cycles on Hopper. For Blackwell, where nothing has been measured, only the order means anything.
  double cycles(const Choice& choice) const;

 private:
  double tiles_per_group(double limit) const;
  double waves(double tiles, bool is_cut, bool is_tall) const;
  double slices(const TileConfig& tile) const;

  const Problem& problem_;
  const Costs& costs_;
  double per_sm_;
  double cycles_per_byte_;
  // Group sizes live on the device, so these are what is to be expected of them.
  double active_groups_;
  double mean_rows_;  // of an active group
  double spread_;     // the standard deviation of those rows
};

}  // namespace g8
