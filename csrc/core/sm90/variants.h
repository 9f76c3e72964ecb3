// Departures from a Hopper plan, each for a kind of call that the plan alone would serve badly.
#pragma once

#include "core/activation.h"
#include "core/planner.h"

namespace g8::sm90 {

// For a problem whose result goes through a gate into blocks: a plan that does that in its epilogue, if there
// is a kernel for that and it beats a pass of its own. `plain` is the plan that leaves it to that pass.
std::optional<Plan> gating_plan(Problem problem, GateLayout gate, const Plan& plain, const Gpu& gpu,
                                const Overrides& overrides);

// For a problem whose rows are copies of `tokens` rows: a plan that gathers them in the GEMM, if there is a
// kernel for that and it beats writing the copies. `plain` is the plan that reads the copies.
std::optional<Plan> gathering_plan(Problem problem, int tokens, const Plan& plain, const Gpu& gpu,
                                   const Overrides& overrides);

// For weights that no running kernel writes: the plan with a kernel that preloads them, if its tile has one.
// In a short MXFP4 layer, a tile that has one may take the place of one that does not.
Plan preloading_plan(Problem problem, Plan plan, const Gpu& gpu, const Overrides& overrides);

// For a layer's up GEMM: a plan on the kernel of its down GEMM, if that has the same tile and can run it. At
// a few tokens, fetching a second kernel's code takes longer than the first saves by being its own.
std::optional<Plan> sharing_plan(Problem up, const Plan& plan, const Plan& down, const Gpu& gpu);

// Exact MXFP8 has no tile that suits both small groups and large ones, and only the device knows which it
// has. Where a second launch is small beside the call, this gives a plan for the sizes that `plan` is slow
// on, and takes those from `plan`.
std::optional<Plan> split_by_group_size(const Problem& problem, Plan& plan, const Gpu& gpu,
                                        const Overrides& overrides);

// The overrides for a layer's two GEMMs. At a few tokens, fetching a second kernel's code takes longer than
// its better tile saves, so both then take one tile, which loads its weights early.
Overrides layer_overrides(const Problem& up, const Problem& down, const Gpu& gpu, Overrides overrides);

}  // namespace g8::sm90
