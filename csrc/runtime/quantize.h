// Picking the quantizer kernel for a recipe.
#pragma once

#include "core/planner.h"
#include "kernels/quantize.h"

namespace g8 {

// A weight's groups are its uniform slabs. An activation's only tell which rows a tensorwise scale counts.
void run_quantizer(const QuantizeArgs& args, Recipe recipe, bool is_weight, bool fold,
                   const GroupsView& groups, const Gpu& gpu, cudaStream_t stream);

}  // namespace g8
