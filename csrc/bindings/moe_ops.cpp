// The CUDA kernels of the private operators that move tokens to and from their experts. The package has
// checked their arguments, and its _ops/moe.py says what they return.
#include "bindings/routing.h"

namespace g8::bindings {
namespace {

int* integers(const Tensor& tensor) { return static_cast<int*>(tensor.data_ptr()); }

IntegerList view_integers(const Tensor& tensor) {
  return {tensor.data_ptr(), tensor.scalar_type() == ScalarType::Long};
}

// The format that a quantized x is in, which its scale's dimensions tell within a recipe.
FormatId format_of_tokens(const Tensor& scale, const Name& recipe) {
  if (scale.dim() == 0) return FormatId::kFp8Tensor;
  return scale.dim() == 1 ? FormatId::kFp8Row : recipe_named("moe", recipe).activations.id;
}

// The results of routing, as tensors of their own.
struct Routing {
  Routing(const Picks& picks, const Tensor& expert_ids)
      : args(picks.route_args()),
        ends(empty_dense(expert_ids, {args.groups}, ScalarType::Int)),
        row_of_slot(empty_dense(expert_ids, leading_sizes(expert_ids, 0), ScalarType::Int)),
        slot_of_row(empty_dense(expert_ids, {picks.slots()}, ScalarType::Int)),
        scratch(empty_dense(expert_ids, {route_scratch_words(picks.slots(), args.groups)}, ScalarType::Int)) {
    args.ends = integers(ends);
    args.row_of_slot = integers(row_of_slot);
    args.slot_of_row = integers(slot_of_row);
    args.block_counts = integers(scratch);
  }

  RouteArgs args;
  Tensor ends, row_of_slot, slot_of_row, scratch;
};

std::tuple<Tensor, Tensor, Tensor> route_op(const Tensor& expert_ids, int64_t groups,
                                            const OptionalTensor& expert_map) {
  if (!has_kernels(expert_ids))
    return call_portable<Tensor, Tensor, Tensor>("_route", expert_ids, groups, expert_map);
  const CudaCall cuda(expert_ids);
  const Picks picks(expert_ids, expert_map, groups);
  const Routing routing(picks, expert_ids);
  route(routing.args, cuda.stream());
  return {routing.ends, routing.row_of_slot, routing.slot_of_row};
}

// The rows' data and scales.
std::tuple<Tensor, Tensor> dispatch_rows(const Tensor& x, const OptionalTensor& x_scale, const Format& format,
                                         DispatchArgs args, const CudaCall& cuda) {
  const Tensor data = empty_fp8(x, {args.routing.picks.slots, x.size(1)});
  Tensor scale = empty_scales(data, format);
  if (x_scale && x_scale->dim() == 0) torch::stable::copy_(scale, *x_scale);
  args.tokens.data = {data.data_ptr(), round_up(x.size(1), kVectorBytes)};
  args.tokens.scale = view_row_scales(scale, format.has_blocks());
  dispatch(args, cuda.stream());
  return {data, scale};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> dispatch_op(const Tensor& x, const OptionalTensor& x_scale,
                                                               const Tensor& expert_ids,
                                                               const OptionalTensor& expert_map,
                                                               const OptionalTensor& input_weights,
                                                               int64_t groups, const Name& recipe,
                                                               const MaybeName& rounding, bool fold) {
  if (!has_kernels(x)) {
    return call_portable<Tensor, Tensor, Tensor, Tensor, Tensor>(
        "_dispatch", x, x_scale, expert_ids, expert_map, input_weights, groups, recipe, rounding, fold);
  }
  const CudaCall cuda(x);
  const Picks picks(expert_ids, expert_map, groups);
  const Tokens tokens(x, x_scale, input_weights, recipe, rounding, fold);
  const Routing routing(picks, expert_ids);
  DispatchArgs args = tokens.dispatch_args();
  args.routing = routing.args;
  args.picks = picks.per_token();
  const auto [data, scale] = dispatch_rows(x, x_scale, tokens.format(), args, cuda);
  return {data, scale, routing.ends, routing.row_of_slot, routing.slot_of_row};
}

std::tuple<Tensor, Tensor> to_rows(const Tensor& x, const OptionalTensor& x_scale, const Tensor& row_of_slot,
                                   const Name& recipe, const MaybeName& rounding, bool fold) {
  if (!has_kernels(x))
    return call_portable<Tensor, Tensor>("_to_rows", x, x_scale, row_of_slot, recipe, rounding, fold);
  const CudaCall cuda(x);
  const Tokens tokens(x, x_scale, std::nullopt, recipe, rounding, fold);
  return dispatch_rows(x, x_scale, tokens.format(), tokens.dispatch_args(row_of_slot), cuda);
}

GatherArgs view_gather(const Tensor& rows, const Tensor& index) {
  return {{rows.data_ptr(), rows.stride(0)}, dtype_of(rows.scalar_type()),
          static_cast<int>(rows.size(1)),    integers(index),
          static_cast<int>(index.size(0)),   static_cast<int>(index.size(1))};
}

void gather_sum_out(Tensor out, const Tensor& source, const Tensor& index, const OptionalTensor& weights) {
  if (!has_kernels(source)) {
    call_portable<>("_gather_sum_out", out, source, index, weights);
    return;
  }
  const CudaCall cuda(source);
  const Tensor rows = with_plain_rows(source), picks = as_contiguous(index);
  gather_sum_into(out, view_gather(rows, picks), weights, cuda);
}

Tensor gather_sum_op(const Tensor& source, const Tensor& index, const OptionalTensor& weights,
                     std::optional<ScalarType> dtype) {
  if (!has_kernels(source))
    return std::get<0>(call_portable<Tensor>("_gather_sum", source, index, weights, dtype));
  const Tensor out =
      empty_dense(source, {index.size(0), source.size(1)}, dtype.value_or(source.scalar_type()));
  gather_sum_out(out, source, index, weights);
  return out;
}

Tensor gather_dot_op(const Tensor& source, const Tensor& index, const Tensor& other_rows) {
  if (!has_kernels(source))
    return std::get<0>(call_portable<Tensor>("_gather_dot", source, index, other_rows));
  const CudaCall cuda(source);
  const Tensor rows = with_plain_rows(source), picks = as_contiguous(index),
               others = with_plain_rows(other_rows);
  const Tensor dots = empty_dense(rows, leading_sizes(picks, 0), ScalarType::Float);
  gather_dot(view_gather(rows, picks), {others.data_ptr(), others.stride(0)},
             static_cast<float*>(dots.data_ptr()), cuda.stream());
  return dots;
}

}  // namespace

Picks::Picks(const Tensor& expert_ids, const OptionalTensor& expert_map, int64_t groups)
    : ids_(as_contiguous(expert_ids)), map_(as_contiguous(expert_map)), groups_(groups) {
  check_problem("moe", expert_ids.numel(), 1, 1, groups);
}

RouteArgs Picks::route_args() const {
  ExpertIds picks{view_integers(ids_), {}, 0, slots()};
  if (map_) picks.map = view_integers(*map_), picks.map_size = map_->numel();
  // An empty map has no address, and drops every pick.
  if (map_ && picks.map_size == 0) picks.map = picks.ids;
  return {picks, groups_};
}

int Picks::likely_dropped() const {
  const int64_t experts = map_ ? map_->numel() : 0;
  return experts > groups_ ? slots() * (experts - groups_) / experts : 0;
}

Tokens::Tokens(const Tensor& x, const OptionalTensor& x_scale, const OptionalTensor& slot_weights,
               const Name& recipe, const MaybeName& rounding, bool fold)
    : x_(x_scale ? with_aligned_rows(x, false) : with_plain_rows(x)), weights_(as_contiguous(slot_weights)) {
  if (x_scale) {
    args_.format = format_of_tokens(*x_scale, recipe);
    args_.tokens = quantizer_args(x_, {format(), false, {}, false, int(x.size(0)), int(x.size(1))});
    const auto strides = x_scale->strides();
    if (!strides.empty()) args_.x_scale = {x_scale->data_ptr(), 0, strides.front(), strides.back()};
  } else {
    const Quantization job = check_quantize({describe(x), false, recipe, {}, rounding, fold});
    args_.format = job.format.id;
    args_.fold = fold;
    args_.tokens = quantizer_args(x_, job);
  }
  if (weights_) args_.weights = weights_->data_ptr(), args_.weight_dtype = dtype_of(weights_->scalar_type());
}

DispatchArgs Tokens::dispatch_args(const Tensor& row_of_slot) const {
  DispatchArgs args = args_;
  args.is_routed = true;
  args.picks = row_of_slot.size(1);
  args.routing.picks.slots = row_of_slot.numel();
  args.routing.row_of_slot = integers(row_of_slot);
  return args;
}

void gather_sum_into(Tensor out, const GatherArgs& args, const OptionalTensor& index_weights,
                     const CudaCall& call) {
  const OptionalTensor weights = as_contiguous(index_weights);
  const bool is_direct = has_separate_rows(out);
  Tensor sums = is_direct ? out : empty_dense(out, leading_sizes(out, 0), out.scalar_type());
  if (!is_direct && args.condition) torch::stable::copy_(sums, out);
  gather_sum(args, weights ? weights->data_ptr() : nullptr,
             weights ? dtype_of(weights->scalar_type()) : Dtype::kOther, {sums.data_ptr(), sums.stride(0)},
             dtype_of(out.scalar_type()), call.stream());
  if (!is_direct) torch::stable::copy_(out, sums);
}

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_route", TORCH_BOX(&route_op));
  library.impl("_dispatch", TORCH_BOX(&dispatch_op));
  library.impl("_to_rows", TORCH_BOX(&to_rows));
  library.impl("_gather_sum", TORCH_BOX(&gather_sum_op));
  library.impl("_gather_sum_out", TORCH_BOX(&gather_sum_out));
  library.impl("_gather_dot", TORCH_BOX(&gather_dot_op));
}

}  // namespace g8::bindings
