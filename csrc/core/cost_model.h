// How long a plan should take.
#pragma once

#include "core/planner.h"

namespace g8 {

// What is known, or to be expected, of the groups. Their sizes live on the device.
struct Routing {
  double active_groups;
  double mean_rows;  // of an active group
  double spread;     // the standard deviation of those rows
};

Routing expected_routing(const Problem& problem);

// In SM cycles.
double estimate_cycles(const Problem& problem, const Routing& routing, const Gpu& gpu, int sm_count,
                       const Plan& plan);

}  // namespace g8
