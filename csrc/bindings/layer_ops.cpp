// The whole expert layer as one operator: dispatch, up GEMM, activation, down GEMM and combine. It has the
// bits of those steps' own operators, but takes less host time, may gather in the up GEMM, and never touches
// unused rows. Training calls its first two steps alone.
#include "bindings/decode.h"
#include "bindings/token_gemm.h"
#include "core/sm90/variants.h"
#include "kernels/moe/few_tokens/few_tokens.h"
#include "runtime/quantize.h"

namespace g8::bindings {
namespace {

// With more groups than this, counting a few picks is quicker than reading the groups' ends.
constexpr int kMaxReadGroups = 512;

constexpr int kRowOverhead = 256;  // bytes of routing and padding

struct Layer : GemmOptions {
  const Tensor& x;
  const OptionalTensor& x_scale;
  const Tensor &expert_ids, &expert_weights;
  const OptionalTensor& expert_map;
  bool weight_input;
  Projection up, down;
  ActivationOptions activation;
  ScalarType dtype;  // of the GEMMs' results
  int64_t most_scratch_bytes;
  int64_t most_rows = 0;  // that the picks can fill, if that is known to be fewer than their slots
  OptionalTensor condition;

  // A pick may be too large for float16 until it has been weighted.
  bool weighs_in_gemm() const { return dtype == ScalarType::Half && !weight_input; }

  // Of all the steps together, so more than the layer ever holds. An FP8 element takes under 9/8 of a byte
  // with its scale, and exact MXFP8 adds a copy in bfloat16.
  int64_t scratch_bound() const {
    const int64_t hidden = x.size(1), width = up.w.size(1),
                  fp8_eighths = gemm_recipe().scaling == Scaling::kMx ? 25 : 9;
    return expert_ids.numel() *
           ((hidden + width) * (fp8_eighths + 8 * float_bytes(dtype_of(dtype))) / 8 + kRowOverhead);
  }

  // Otherwise the operator's twin takes the call. That cuts a long one into chunks, which come back here.
  bool can_run() const {
    return has_kernels_for(x, weighs_in_gemm()) &&
           (most_scratch_bytes == 0 || scratch_bound() <= most_scratch_bytes);
  }

  // Allocates the result last, if `out` is not given.
  Tensor run(const OptionalTensor& out, ScalarType out_dtype) const;
};

decode::Projection weights_of(const GemmArgs& gemm) {
  return {gemm.w, gemm.w_scale, gemm.bias, gemm.bias_dtype, gemm.problem.k, gemm.problem.scaling};
}

Tensor Layer::run(const OptionalTensor& out, ScalarType out_dtype) const {
  const CudaCall call(x);
  const OptionalTensor none, weights = as_contiguous(expert_weights);
  const Picks picks(expert_ids, expert_map, up.w.size(0));
  const Tokens tokens(x, x_scale, weight_input ? weights : none, recipe, rounding, fold);
  const int count = x.size(0), slots = picks.slots(),
            room = most_rows ? std::min<int64_t>(most_rows, slots) : slots;
  const int dropped = std::max(picks.likely_dropped() - (slots - room), 0);
  const int64_t hidden = x.size(1), element_bytes = float_bytes(dtype_of(dtype));

  GemmArgs up_args = gemm_args(up, tokens.format(), room, dropped, hidden, dtype, x);
  const int64_t up_sizes[] = {room, up_args.problem.n};
  const TensorInfo up_info{up_sizes, 2, up_args.out_dtype, dtype_name(dtype), x.get_device_index()};
  const Quantization job = check_quantize({up_info, false, recipe, activation, rounding, fold});
  // As gates_into_blocks() in the package's _moe/gating.py has it.
  const bool is_rowwise = std::string_view(recipe) == recipe_of(RecipeId::kRowwise).name;
  const bool has_blocks = job.activation.is_gated() && call.gpu().architecture == Architecture::kSm90 &&
                          (is_rowwise || job.format.id == FormatId::kFp8Block);
  const Format& inner_format = has_blocks ? format_of(FormatId::kFp8Block) : job.result_format();
  GemmArgs down_args = gemm_args(down, inner_format, room, dropped, job.columns, dtype, x,
                                 has_blocks && is_rowwise ? &kMixedRecipe : nullptr);
  if (down_args.problem.groups != up_args.problem.groups || down_args.problem.n != hidden)
    refuse("moe", "w_down must have w_up's groups, and a row for each column of x");
  down_args.problem.has_row_weights = weighs_in_gemm();
  up_args.problem.picks = down_args.problem.picks = std::max(picks.per_token(), 1);

  // Any copies of the weights are made first, so that both GEMMs may load them early.
  const Tensor w_up = set_weights(up_args, up.w, up.scale, up.bias, call.gpu());
  const Tensor w_down = set_weights(down_args, down.w, down.scale, down.bias, call.gpu());

  DispatchArgs dispatching = tokens.dispatch_args();
  const Overrides asked = current_overrides();
  if (count <= few_tokens::kMaxTokens && !condition && !asked.tile && !asked.sm_limit) {
    decode::Layer layer{picks.route_args().picks,
                        up_args.problem.groups,
                        weights->data_ptr(),
                        dtype_of(weights->scalar_type()),
                        weight_input,
                        dispatching.tokens,
                        dispatching.x_scale,
                        weights_of(up_args),
                        weights_of(down_args),
                        job.activation,
                        fold,
                        job.floor,
                        job.format.id == FormatId::kFp8Tensor,
                        dtype_of(dtype)};
    if (x_scale) layer.x_scale.data = x_scale->data_ptr();
    if (const OptionalTensor result = run_decoding(layer, x, out, out_dtype, call)) return *result;
  }
  const Overrides overrides = sm90::layer_overrides(up_args.problem, down_args.problem, call.gpu(), asked);

  dispatching.picks = picks.per_token();
  if (condition) dispatching.condition = static_cast<const bool*>(condition->data_ptr());
  RouteArgs& routing = dispatching.routing = picks.route_args();
  const int64_t routing_words = routing.groups + int64_t{2 + weighs_in_gemm()} * slots;
  const int64_t routing_bytes = (routing_words + route_scratch_words(slots, routing.groups)) * sizeof(int);
  // An FP8 row with its scales takes under 9/8 of a byte for each element, and two vectors of padding.
  const int64_t row_bytes =
      (hidden + job.columns) * 9 / 8 + 4 * kVectorBytes + (up_args.problem.n + hidden) * element_bytes;
  Workspace workspace(x, routing_bytes + slots * row_bytes + 5 * Workspace::kAlignment);
  const Scratch integers = workspace.take(routing_bytes);
  routing.ends = reinterpret_cast<int*>(integers.data);
  routing.row_of_slot = routing.ends + routing.groups;
  routing.slot_of_row = routing.row_of_slot + slots;
  routing.block_counts = routing.ends + routing_words;
  if (weighs_in_gemm()) {
    down_args.row_weights = routing.row_weights = reinterpret_cast<float*>(routing.slot_of_row + slots);
    routing.slot_weights = weights->data_ptr();
    routing.weight_dtype = dtype_of(weights->scalar_type());
  }
  GroupsView groups{Grouping::kOffsets, routing.groups, room, routing.ends};
  groups.is_final = true;
  up_args.groups = down_args.groups = groups;
  if (slots <= kMaxSelfRoutedSlots) up_args.groups.is_final = false, up_args.expert_ids = routing.picks;
  if (slots <= kMaxSelfRoutedSlots && routing.groups > kMaxReadGroups) down_args.expert_ids = routing.picks;

  const GroupedGemm down_gemm(down_args.problem, call.gpu(), overrides, {true});
  const GroupedGemm up_gemm =
      plan_for_tokens(dispatching, up_args, call.gpu(), overrides,
                      has_blocks ? job.activation.gate : GateLayout::kNone, &down_gemm);

  // Each step's input is freed before the step after it allocates.
  Scratch up_out{};
  std::optional<Fp8Rows> inner;
  multiply_tokens(up_gemm, x, x_scale, tokens.format(), dispatching, up_args, workspace, call, [&] {
    if (up_gemm.gates()) {
      inner.emplace(workspace, inner_format, room, room, job.columns);
      up_args.activation = job.activation, up_args.out = inner->data(), up_args.out_scale = inner->scale();
    } else {
      up_args.out.data = (up_out = workspace.take(room * up_args.out.row_stride * element_bytes)).data;
    }
  });

  if (!inner) {
    const bool expands = down_gemm.takes_expanded();
    expands ? inner.emplace(workspace, room, job.columns)
            : inner.emplace(workspace, inner_format, room, room, job.columns);
    QuantizeArgs activating =
        quantizer_args({up_args.out.data, up_args.out.row_stride}, up_args.out_dtype, job);
    activating.groups = groups;
    activating.data = inner->data();
    activating.scale = inner->scale();
    has_blocks ? quantize_gated_blocks(activating, call.stream())
    : expands  ? quantize_mx_expanded(activating, call.stream())
               : run_quantizer(activating, job.format.id, fold, call.gpu(), call.stream());
    up_out = {};
  }

  inner->feed(down_args);
  const Scratch down_out = workspace.take(room * down_args.out.row_stride * element_bytes);
  down_args.out.data = down_out.data;
  run_gemm(down_gemm, down_args, x, call);
  inner.reset();

  const GatherArgs combining{{down_args.out.data, down_args.out.row_stride},
                             down_args.out_dtype,
                             down_args.problem.n,
                             routing.row_of_slot,
                             count,
                             picks.per_token(),
                             true,
                             dispatching.condition};
  const Tensor result = out ? *out : empty_dense(x, {count, hidden}, out_dtype);
  gather_sum_into(result, combining, weight_input || weighs_in_gemm() ? none : weights, call);
  return result;
}

// The arguments of _moe and _moe_out, as each declares them and as it passes them on.
#define G8_LAYER_PARAMETERS                                                                               \
  const Tensor &x, const OptionalTensor &x_scale, const Tensor &expert_ids, const Tensor &expert_weights, \
      const OptionalTensor &expert_map, bool weight_input, const Tensor &w_up, const Tensor &up_scale,    \
      const OptionalTensor &bias_up, const Tensor &w_down, const Tensor &down_scale,                      \
      const OptionalTensor &bias_down, const Name &recipe, const MaybeName &rounding, bool fold,          \
      bool fast_accum, const Name &activation, const MaybeName &gate, double alpha,                       \
      std::optional<double> limit, double up_bias
#define G8_LAYER_ARGUMENTS                                                                           \
  x, x_scale, expert_ids, expert_weights, expert_map, weight_input, w_up, up_scale, bias_up, w_down, \
      down_scale, bias_down, recipe, rounding, fold, fast_accum, activation, gate, alpha, limit, up_bias

Layer layer_of(G8_LAYER_PARAMETERS, ScalarType dtype, int64_t most_scratch_bytes) {
  return {{recipe, rounding, fold, fast_accum},
          x,
          x_scale,
          expert_ids,
          expert_weights,
          expert_map,
          weight_input,
          {w_up, up_scale, bias_up},
          {w_down, down_scale, bias_down},
          {activation, gate, alpha, limit, up_bias},
          dtype,
          most_scratch_bytes};
}

void moe_out(Tensor out, G8_LAYER_PARAMETERS, std::optional<ScalarType> gemm_dtype,
             int64_t most_scratch_bytes, int64_t most_rows, const OptionalTensor& condition) {
  Layer layer = layer_of(G8_LAYER_ARGUMENTS, gemm_dtype.value_or(out.scalar_type()), most_scratch_bytes);
  layer.most_rows = most_rows;
  layer.condition = condition;
  if (layer.can_run()) {
    layer.run(out, out.scalar_type());
  } else {
    call_portable<>("_moe_out", out, G8_LAYER_ARGUMENTS, gemm_dtype, most_scratch_bytes, most_rows,
                    condition);
  }
}

Tensor moe(G8_LAYER_PARAMETERS, ScalarType dtype, std::optional<ScalarType> gemm_dtype,
           int64_t most_scratch_bytes) {
  const Layer layer = layer_of(G8_LAYER_ARGUMENTS, gemm_dtype.value_or(dtype), most_scratch_bytes);
  if (layer.can_run()) return layer.run(std::nullopt, dtype);
  return std::get<0>(
      call_portable<Tensor>("_moe", G8_LAYER_ARGUMENTS, dtype, gemm_dtype, most_scratch_bytes));
}

Tensor multiply_tokens_op(const Tensor& x, const OptionalTensor& x_scale, const Tensor& offs,
                          const Tensor& row_of_slot, const Tensor& slot_of_row, const Tensor& w,
                          const Tensor& w_scale, const OptionalTensor& bias, const Name& recipe,
                          const MaybeName& rounding, bool fold, bool fast_accum, int64_t likely_unused_rows,
                          ScalarType dtype) {
  const GemmOptions options{recipe, rounding, fold, fast_accum};
  // As gemm_recipe() in the package's _formats/recipe.py has it.
  const bool is_transposed = is_row_scaled(options.gemm_recipe().scaling) && w_scale.dim() == w.dim();
  if (!options.has_kernels_for(x) || (is_transposed && !support(x).multiplies(Scaling::kTransposed))) {
    return std::get<0>(call_portable<Tensor>("_multiply_tokens", x, x_scale, offs, row_of_slot, slot_of_row,
                                             w, w_scale, bias, recipe, rounding, fold, fast_accum,
                                             likely_unused_rows, dtype));
  }
  const CudaCall call(x);
  const Tokens tokens(x, x_scale, std::nullopt, recipe, rounding, fold);
  const int slots = row_of_slot.numel();
  GemmArgs args = options.gemm_args({w, w_scale, bias}, tokens.format(), slots, likely_unused_rows, x.size(1),
                                    dtype, x, is_transposed ? &kTransposedRecipe : nullptr);
  const Tensor out = empty_dense(x, {slots, args.problem.n}, dtype);
  if (slots == 0) return out;
  args.groups = view_groups(Grouping::kOffsets, args.problem.groups, slots, offs);
  const Tensor weights = set_weights(args, w, w_scale, bias, call.gpu());
  DispatchArgs dispatching = tokens.dispatch_args(row_of_slot);
  dispatching.routing.slot_of_row = static_cast<int*>(slot_of_row.data_ptr());
  Workspace workspace(x, INT64_MAX);
  const GroupedGemm gemm = plan_for_tokens(dispatching, args, call.gpu(), current_overrides());
  multiply_tokens(gemm, x, x_scale, tokens.format(), dispatching, args, workspace, call,
                  [&] { args.out.data = out.data_ptr(); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_multiply_tokens", TORCH_BOX(&multiply_tokens_op));
  library.impl("_moe", TORCH_BOX(&moe));
  library.impl("_moe_out", TORCH_BOX(&moe_out));
}

}  // namespace g8::bindings
