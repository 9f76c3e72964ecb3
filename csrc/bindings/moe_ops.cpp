// The CUDA kernels of the private operators behind moe(). The package has checked their arguments, and its
// _moe_ops.py says what they return.
#include "bindings/operators.h"
#include "kernels/moe.h"
#include "runtime/quantize.h"

namespace g8::bindings {
namespace {

int* integers(const Tensor& tensor) { return static_cast<int*>(tensor.data_ptr()); }

Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

OptionalTensor dense(const OptionalTensor& tensor) { return tensor ? dense(*tensor) : OptionalTensor{}; }

PickedRows view_picked(const Tensor& rows, const Tensor& index) {
  return {{rows.data_ptr(), rows.stride(0)}, dtype_of(rows.scalar_type()),
          static_cast<int>(rows.size(1)),    integers(index),
          static_cast<int>(index.size(0)),   static_cast<int>(index.size(1))};
}

std::tuple<Tensor, Tensor, Tensor> route_op(const Tensor& expert_ids, int64_t groups) {
  if (!has_kernels(expert_ids)) return call_portable<Tensor, Tensor, Tensor>("_route", expert_ids, groups);
  check_problem("moe", expert_ids.numel(), 1, 1, groups);
  const CudaCall cuda(expert_ids);
  const Tensor ids = dense(expert_ids);
  const int slots = ids.numel();
  const Tensor ends = empty_dense(ids, {groups}, ScalarType::Int);
  const Tensor row_of_slot = empty_dense(ids, leading_sizes(ids, 0), ScalarType::Int);
  const Tensor slot_of_row = empty_dense(ids, {slots}, ScalarType::Int);
  OptionalTensor scratch;
  if (const int64_t words = route_scratch_words(slots, groups))
    scratch = empty_dense(ids, {words}, ScalarType::Int);
  route(
      {ids.data_ptr(), ids.scalar_type() == ScalarType::Long, slots, static_cast<int>(groups), integers(ends),
       integers(row_of_slot), integers(slot_of_row), scratch ? integers(*scratch) : nullptr},
      cuda.stream());
  return {ends, row_of_slot, slot_of_row};
}

// Each row's token, times its slot's weight if there are weights, quantized.
Quantized quantize_routed(const Tensor& tokens, const Tensor& slot_of_row, int64_t picks,
                          const OptionalTensor& slot_weights, const std::string& recipe,
                          const OptionalString& rounding, bool fold) {
  const CudaCall cuda(tokens);
  Quantization job = check_quantize({describe(tokens), false, recipe, std::nullopt, rounding, fold});
  job.rows = slot_of_row.numel();
  const Tensor x = with_plain_rows(tokens);
  const OptionalTensor weights = dense(slot_weights);
  const Tensor data = empty_fp8(x, {job.rows, job.columns});
  const Tensor scale = empty_row_scales(data, fold ? Recipe::kRowwise : job.recipe);
  QuantizeArgs args = quantizer_args(x, job, data, scale);
  args.routing = {integers(slot_of_row), static_cast<int>(picks)};
  if (weights)
    args.routing.weights = weights->data_ptr(), args.routing.weight_dtype = dtype_of(weights->scalar_type());
  run_quantizer(args, job.recipe, false, fold, {Grouping::kUniform, 1, job.rows}, cuda.gpu(), cuda.stream());
  return {data, scale};
}

Tensor sum_picked(const Tensor& source, const Tensor& index, const OptionalTensor& index_weights) {
  if (!has_kernels(source))
    return std::get<0>(call_portable<Tensor>("_sum_picked", source, index, index_weights));
  const CudaCall cuda(source);
  const Tensor rows = with_plain_rows(source), picks = dense(index);
  const OptionalTensor weights = dense(index_weights);
  const Tensor out = empty_dense(rows, {picks.size(0), rows.size(1)}, rows.scalar_type());
  sum_picked_rows(view_picked(rows, picks), weights ? weights->data_ptr() : nullptr,
                  weights ? dtype_of(weights->scalar_type()) : Dtype::kOther, {out.data_ptr(), rows.size(1)},
                  cuda.stream());
  return out;
}

Tensor dot_picked(const Tensor& source, const Tensor& index, const Tensor& other_rows) {
  if (!has_kernels(source))
    return std::get<0>(call_portable<Tensor>("_dot_picked", source, index, other_rows));
  const CudaCall cuda(source);
  const Tensor rows = with_plain_rows(source), picks = dense(index), others = with_plain_rows(other_rows);
  const Tensor dots = empty_dense(rows, leading_sizes(picks, 0), ScalarType::Float);
  dot_picked_rows(view_picked(rows, picks), {others.data_ptr(), others.stride(0)},
                  static_cast<float*>(dots.data_ptr()), cuda.stream());
  return dots;
}

Tensor moe_layer(const Tensor& x, const Tensor& expert_ids, const Tensor& expert_weights, bool weight_input,
                 const Tensor& up, const Tensor& up_scale, const OptionalTensor& up_bias, const Tensor& down,
                 const Tensor& down_scale, const OptionalTensor& down_bias, const std::string& activation,
                 const std::string& recipe, const OptionalString& rounding, bool fold, bool fast_accum) {
  if (!has_kernels(x)) {
    return std::get<0>(call_portable<Tensor>("_moe", x, expert_ids, expert_weights, weight_input, up,
                                             up_scale, up_bias, down, down_scale, down_bias, activation,
                                             recipe, rounding, fold, fast_accum));
  }
  const OptionalTensor none, weights = expert_weights;
  const auto [offs, row_of_slot, slot_of_row] = route_op(expert_ids, up.size(0));
  const auto multiply = [&, &offs = offs](const Quantized& rows, const Tensor& w, const Tensor& scale,
                                          const OptionalTensor& bias) {
    return grouped_gemm(std::get<0>(rows), w, std::get<1>(rows), scale, offs,
                        recipe == "tensorwise" || fold ? "rowwise" : recipe, none, bias, fast_accum,
                        x.scalar_type());
  };
  Tensor rows = multiply(quantize_routed(x, slot_of_row, expert_ids.size(1), weight_input ? weights : none,
                                         recipe, rounding, fold),
                         up, up_scale, up_bias);
  rows = multiply(quantize(rows, recipe, activation, rounding, fold, std::nullopt, none, none, none), down,
                  down_scale, down_bias);
  return sum_picked(rows, row_of_slot, weight_input ? none : weights);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_moe", TORCH_BOX(&moe_layer));
  library.impl("_route", TORCH_BOX(&route_op));
  library.impl("_sum_picked", TORCH_BOX(&sum_picked));
  library.impl("_dot_picked", TORCH_BOX(&dot_picked));
}

}  // namespace g8::bindings
