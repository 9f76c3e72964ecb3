#include "runtime/gemm.h"

namespace g8 {
namespace {

template <TileId kTile>
GemmLauncher launcher_for(Scaling scaling) {
  static constexpr GemmLauncher kLaunchers[] = {
#define G8_SCALING(name) launch_sm90_gemm<kTile, Scaling::name>,
#include "core/scalings.def"
#undef G8_SCALING
  };
  return kLaunchers[static_cast<int>(scaling)];
}

constexpr GemmLauncher (*kRegistry[])(Scaling) = {
#define G8_TILE(name, ...) launcher_for<name>,
#include "core/tiles.def"
#undef G8_TILE
};

// The x operand alone, as a problem of one group if it is a weight gradient's.
Problem x_operand(const Problem& problem, int padded_depth) {
  if (!problem.sums_groups) return problem;
  return {problem.m / problem.groups, problem.n, padded_depth, 1, Grouping::kUniform, problem.scaling};
}

}  // namespace

GroupedGemm::GroupedGemm(const Problem& problem, const Gpu& gpu, const Overrides& overrides)
    : problem_(problem), sm_count_(gpu.sm_count), plan_(make_plan(problem, gpu, overrides)) {}

int64_t GroupedGemm::scratch_bytes(const GemmArgs& args) const {
  const Problem x = x_operand(problem_, args.padded_depth);
  return expands_to_bf16(kTiles[plan_.tile], x.scaling) ? int64_t{2} * x.m * round_up(x.k, kExpandedDepth)
                                                        : 0;
}

void GroupedGemm::run(GemmArgs args, void* scratch, cudaStream_t stream) const {
  if (problem_.m == 0) return;
  if (scratch_bytes(args) > 0) {
    GemmArgs x = args;
    x.problem = x_operand(problem_, args.padded_depth);
    const int64_t columns = round_up(x.problem.k, kExpandedDepth);
    expand_mx(x, {scratch, columns}, sm_count_, stream);
    args.x = {scratch, columns};
  }
  kRegistry[plan_.tile](problem_.scaling)(args, plan_, stream);
}

}  // namespace g8
