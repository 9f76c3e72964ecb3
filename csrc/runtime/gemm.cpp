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

int64_t expanded_columns(const Problem& problem) { return round_up(problem.k, kExpandedDepth); }

}  // namespace

GroupedGemm::GroupedGemm(const Problem& problem, const Gpu& gpu, const Overrides& overrides)
    : problem_(problem), sm_count_(gpu.sm_count), plan_(make_plan(problem, gpu, overrides)) {}

int64_t GroupedGemm::scratch_bytes() const {
  return expands_to_bf16(kTiles[plan_.tile], problem_.scaling) ? problem_.m * expanded_columns(problem_) * 2
                                                               : 0;
}

void GroupedGemm::run(GemmArgs args, void* scratch, cudaStream_t stream) const {
  if (problem_.m == 0) return;
  if (scratch_bytes() > 0) {
    expand_mx(args, {scratch, expanded_columns(problem_)}, sm_count_, stream);
    args.x = {scratch, expanded_columns(problem_)};
  }
  kRegistry[plan_.tile](problem_.scaling)(args, plan_, stream);
}

}  // namespace g8
