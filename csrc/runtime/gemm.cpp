#include "runtime/gemm.h"

#include <stdexcept>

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

// The x operand alone, as a problem of one group if it is a weight gradient's.
Problem x_operand(const Problem& problem, int padded_depth) {
  if (!problem.sums_groups) return problem;
  return {problem.m / problem.groups, problem.n, padded_depth, 1, Grouping::kUniform, problem.scaling};
}

[[maybe_unused]] void run_sm90_gemm(GemmLauncher launcher, GemmArgs args, const Plan& plan, int sm_count,
                                    void* scratch, cudaStream_t stream) {
  if (expands_to_bf16(kTiles[plan.tile], args.problem.scaling)) {
    GemmArgs x = args;
    x.problem = x_operand(args.problem, args.padded_depth);
    const int64_t columns = round_up(x.problem.k, kExpandedDepth);
    expand_mx(x, {scratch, columns}, sm_count, stream);
    args.x = {scratch, columns};
  }
  launcher(args, plan, stream);
}

}  // namespace

void run_stock_gemm(StockLauncher launcher, const GemmArgs& args, int sm_count, void* scratch,
                    cudaStream_t stream) {
  const StockArrays arrays = carve_stock_arrays(args, sm_count, scratch);
  set_up_stock_arrays(args, arrays, sm_count, stream);
  launcher(arrays, sm_count, stream);
  if (arrays.staged.data) finish_staged(args, arrays, sm_count, stream);
}

void run_bf16_products(const FloatRows& a, const FloatRows& b, const GroupSpan* spans, int groups, void* out,
                       Dtype out_dtype, cudaStream_t stream) {
#ifdef G8_HAS_SM90
  multiply_groups_bf16(a, b, spans, groups, out, out_dtype, stream);
#else
  throw std::logic_error("grouped_fp8: this build has no kernel for wgrad_bf16");
#endif
}

GroupedGemm::GroupedGemm(const Problem& problem, const Gpu& gpu, const Overrides& overrides)
    : problem_(problem), sm_count_(gpu.sm_count), plan_(make_plan(problem, gpu, overrides)) {}

int64_t GroupedGemm::scratch_bytes(const GemmArgs& args) const {
  const TileConfig& tile = kTiles[plan_.tile];
  if (tile.architecture == Architecture::kSm100)
    return carve_stock_arrays(args, plan_.blocks, nullptr).total_bytes;
  const Problem x = x_operand(problem_, args.padded_depth);
  return expands_to_bf16(tile, x.scaling) ? int64_t{2} * x.m * round_up(x.k, kExpandedDepth) : 0;
}

void GroupedGemm::run(const GemmArgs& args, void* scratch, cudaStream_t stream) const {
  if (problem_.m == 0) return;
  switch (plan_.tile) {
#ifdef G8_HAS_SM90
#define G8_SM90_TILE(name, ...) \
  case name:                    \
    return run_sm90_gemm(launcher_for<name>(problem_.scaling), args, plan_, sm_count_, scratch, stream);
#endif
#ifdef G8_HAS_SM100
#define G8_SM100_TILE(name, ...) \
  case name: return run_stock_gemm(launch_sm100_gemm<name>, args, plan_.blocks, scratch, stream);
#endif
#include "core/tiles.def"
    default: throw std::logic_error(std::string("grouped_fp8: this build has no ") + kTiles[plan_.tile].name);
  }
}

}  // namespace g8
