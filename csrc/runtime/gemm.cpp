#include "runtime/gemm.h"

#include <stdexcept>

#include "core/sm90/variants.h"
#include "kernels/gemm/sm100/cutlass_arrays.h"

namespace g8 {
namespace {

[[noreturn, maybe_unused]] void refuse_missing(const char* kernel) {
  throw std::logic_error(std::string("grouped_fp8: this build has no kernel for ") + kernel);
}

// A weight gradient's x has one set of rows for all the groups.
GroupsView x_groups(const GemmArgs& args) {
  if (!args.problem.is_wgrad()) return args.groups;
  return {Grouping::kUniform, 1, args.problem.m / args.problem.groups};
}

int64_t expanded_columns(const GemmArgs& args) { return round_up(args.stored_k(), sm90::kExpandedK); }

bool expands_tokens(const Plan& plan) { return plan.kernel && plan.kernel->mainloop().expands_tokens; }

void run_sm90(GemmArgs args, const Plan& plan, void* scratch, cudaStream_t stream) {
#ifdef G8_HAS_SM90
  using namespace sm90;
  // In the order of kKernels.
  static constexpr void (*kLaunchers[])(const GemmArgs&, const Plan&, cudaStream_t) = {
#define G8_SM90_KERNEL(unit, tile, kind, mainloop, token_loader, epilogue) \
  launch_gemm<tile, GemmKind::kind, MainloopId::mainloop, TokenLoader::token_loader, Epilogue::epilogue>,
#include "core/kernels.def"
  };
  if (expands_tokens(plan) && !args.x_is_expanded) {
    const OutputView expanded{scratch, expanded_columns(args)};
    expand_mx({args.x, args.x_scale, args.stored_k(), x_groups(args), expanded}, stream);
    args.x = {expanded.data, expanded.row_stride};
  }
  kLaunchers[index_of(*plan.kernel)](args, plan, stream);
#else
  refuse_missing(kTiles[plan.tile].name);
#endif
}

#ifdef G8_HAS_SM100
CutlassKernel sm100_kernel_of(TileId tile) {
  switch (tile) {
#define G8_SM100_TILE(name, ...) \
  case name: return sm100_kernel<name>();
#include "core/kernels.def"
    default: refuse_missing(kTiles[tile].name);
  }
}
#endif

void run_sm100(const GemmArgs& args, const Plan& plan, void* scratch, cudaStream_t stream) {
#ifdef G8_HAS_SM100
  run_cutlass_gemm(sm100_kernel_of(plan.tile), args, plan.blocks, scratch, stream);
#else
  refuse_missing(kTiles[plan.tile].name);
#endif
}

}  // namespace

void run_wgrad_gemm_bf16(const FloatRows& a, const FloatRows& b, const GroupExtent* extents, int groups,
                         void* out, Dtype out_dtype, cudaStream_t stream) {
#ifdef G8_HAS_SM90
  wgrad_gemm_bf16(a, b, extents, groups, out, out_dtype, stream);
#else
  refuse_missing("wgrad_bf16");
#endif
}

GroupedGemm::GroupedGemm(Problem problem, const Gpu& gpu, const Overrides& overrides, const LayerFacts& layer)
    : plan_(make_plan(problem, gpu, overrides)) {
  if (layer.gate != GateLayout::kNone)
    plan_ = sm90::gating_plan(problem, layer.gate, plan_, gpu, overrides).value_or(plan_);
  if (gates()) problem.epilogue = Epilogue::kGate;
  if (layer.has_final_weights) plan_ = sm90::preloading_plan(problem, plan_, gpu, overrides);
  if (layer.down) plan_ = sm90::sharing_plan(problem, plan_, layer.down->plan_, gpu).value_or(plan_);
  if (layer.tokens > 0)
    plan_ = sm90::gathering_plan(problem, layer.tokens, plan_, gpu, overrides).value_or(plan_);
  second_plan_ = sm90::split_by_group_size(problem, plan_, gpu, overrides);
}

bool GroupedGemm::takes_expanded() const { return expands_tokens(plan_) && !second_plan_; }

int64_t GroupedGemm::scratch_bytes(const GemmArgs& args) const {
#ifdef G8_HAS_SM100
  if (kTiles[plan_.tile].architecture == Architecture::kSm100)
    return carve_cutlass_arrays(sm100_kernel_of(plan_.tile), args, plan_.blocks, nullptr).total_bytes;
#endif
  const bool expands = expands_tokens(plan_) || (second_plan_ && expands_tokens(*second_plan_));
  return expands && !args.x_is_expanded ? 2 * expanded_columns(args) * x_groups(args).rows : 0;
}

void GroupedGemm::run(const GemmArgs& args, void* scratch, cudaStream_t stream) const {
  if (args.problem.m == 0) return;
  if (kTiles[plan_.tile].architecture == Architecture::kSm100) return run_sm100(args, plan_, scratch, stream);
  run_sm90(args, plan_, scratch, stream);
  if (!second_plan_) return;
  GemmArgs rest = args;
  rest.zero_unused_rows = false;
  run_sm90(rest, *second_plan_, scratch, stream);
}

}  // namespace g8
