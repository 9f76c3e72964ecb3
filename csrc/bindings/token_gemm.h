// A layer's first two steps: dispatching the tokens, and multiplying their rows.
#pragma once

#include "bindings/operands.h"
#include "bindings/routing.h"
#include "bindings/workspace.h"

namespace g8::bindings {

struct Projection {
  const Tensor &w, &scale;
  const OptionalTensor& bias;
};

// How a layer's GEMMs read their operands.
struct GemmOptions {
  const Name& recipe;
  const MaybeName& rounding;
  bool fold, fast_accum;

  // Either operand of a rowwise GEMM may be tensorwise, and folded MX operands are rowwise.
  const Recipe& gemm_recipe() const {
    const Recipe& named = recipe_named("moe", recipe);
    return fold || is_row_scaled(named.scaling) ? recipe_of(RecipeId::kRowwise) : named;
  }

  bool has_kernels_for(const Tensor& x, bool has_row_weights = false) const {
    return has_kernels(x) && support(x).multiplies(gemm_recipe().scaling, has_row_weights);
  }

  // One GEMM, less its x, its groups and where its output is.
  GemmArgs gemm_args(const Projection& projection, const Format& format, int rows, int likely_unused_rows,
                     int64_t k, ScalarType dtype, const Tensor& x,
                     const Recipe* other_recipe = nullptr) const {
    GemmArgs args{};
    args.problem = check_layer_gemm({rows, k, format, describe(projection.w), describe(projection.scale),
                                     describe(projection.bias), other_recipe ? *other_recipe : gemm_recipe(),
                                     fast_accum, dtype_of(dtype), dtype_name(dtype), x.get_device_index()});
    args.problem.likely_unused_rows = likely_unused_rows;
    args.out.row_stride = args.problem.n;
    args.out_dtype = dtype_of(dtype);
    return args;
  }
};

// For the GEMM that the tokens go to, which may gather them.
inline GroupedGemm plan_for_tokens(const DispatchArgs& dispatching, const GemmArgs& args, const Gpu& gpu,
                                   const Overrides& overrides, GateLayout gate = GateLayout::kNone,
                                   const GroupedGemm* down = nullptr) {
  const QuantizeArgs& x = dispatching.tokens;
  // Exact MXFP8 gathers only the bfloat16 rows that dispatch makes of an unquantized x.
  const bool expands = args.problem.scaling == Scaling::kMx;
  const int64_t row_bytes =
      expands ? 2 * round_up(x.columns, sm90::kExpandedK) : std::max<int64_t>(x.x.row_stride, x.columns);
  const bool may_gather = !dispatching.weights && !(expands && x.dtype == Dtype::kE4m3) &&
                          x.groups.rows * row_bytes < kMaxGatheredBytes;
  return {args.problem, gpu, overrides, {true, may_gather ? x.groups.rows : 0, gate, down}};
}

// Dispatches the tokens and multiplies their rows. `args` has its groups and weights, and `set_output` gives
// it its output once the rows have their memory.
template <class SetOutput>
void multiply_tokens(const GroupedGemm& gemm, const Tensor& x, const OptionalTensor& x_scale,
                     const Format& format, DispatchArgs dispatching, GemmArgs& args, Workspace& workspace,
                     const CudaCall& call, SetOutput set_output) {
  const int count = x.size(0), slots = args.problem.m;
  const bool gathers_scales = gemm.gathers_scales();
  const int gathered_rows = x_scale ? 0 : count;  // a quantized x is read as it lies
  const int data_rows = gemm.gathers() ? gathered_rows : slots;
  dispatching.expands = !x_scale && gemm.takes_expanded();
  const Fp8Rows rows = dispatching.expands
                           ? Fp8Rows(workspace, data_rows, x.size(1))
                           : Fp8Rows(workspace, format, data_rows, gathers_scales ? gathered_rows : slots,
                                     x.size(1), gathers_scales);
  rows.feed(args);
  if (x_scale && gemm.gathers()) args.x = dispatching.tokens.x;
  if (x_scale && gathers_scales) args.x_scale = std::exchange(dispatching.x_scale, {});
  if (x_scale && x_scale->dim() == 0) args.x_scale = {x_scale->data_ptr()};

  dispatching.keeps_token_order = gemm.gathers();
  dispatching.scales_keep_token_order = gathers_scales;
  dispatching.tokens.data = rows.data();
  dispatching.tokens.scale = rows.scale();
  dispatching.next_weights = args.w;
  dispatching.next_group_bytes = args.w.row_stride * (args.problem.n - 1);
  dispatch(dispatching, call.stream());

  args.picks = dispatching.picks;
  args.slot_of_row = dispatching.routing.slot_of_row;
  set_output();
  run_gemm(gemm, args, x, call);
}

}  // namespace g8::bindings
