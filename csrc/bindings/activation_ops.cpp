// The CUDA kernels of the private operators that differentiate an expert layer's activation. The package has
// checked their arguments, and its _ops/backward.py says what they return.
#include "bindings/backward.h"

namespace g8::bindings {
namespace {

using ActivationGradients =
    std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
using BlockGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

ActivationGradients activation_backward_op(const Tensor& input, const Tensor& input_grad,
                                           const OptionalTensor& offs, const OptionalTensor& sizes,
                                           const OptionalTensor& slot_weights,
                                           const OptionalTensor& slot_of_row,
                                           const OptionalTensor& token_of_row, const OptionalTensor& x_scale,
                                           const OptionalTensor& dy_scale, bool with_fp8, bool with_plain,
                                           bool with_activated, const Name& activation, const MaybeName& gate,
                                           double alpha, std::optional<double> limit, double up_bias,
                                           const OptionalTensor& prescales, const OptionalTensor& extents) {
  if (!has_kernels(input)) {
    return call_portable<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>(
        "_activation_backward", input, input_grad, offs, sizes, slot_weights, slot_of_row, token_of_row,
        x_scale, dy_scale, with_fp8, with_plain, with_activated, activation, gate, alpha, limit, up_bias,
        prescales, extents);
  }
  const CudaCall cuda(input);
  QuantizeCall call{describe(input), false, "rowwise", {activation, gate, alpha, limit, up_bias}};
  call.offs = describe(offs), call.sizes = describe(sizes);
  const Quantization job = check_quantize(call);
  const Tensor hidden = with_plain_rows(input), grad = with_plain_rows(input_grad);
  const OptionalTensor weights = as_contiguous(slot_weights);
  const auto shape = [&](bool wanted, std::initializer_list<int64_t> columns) {
    Sizes result = wanted ? leading_sizes(hidden, 1) : Sizes{0};
    result.insert(result.end(), columns);
    return result;
  };
  const int64_t width = hidden.sizes().back();
  const Tensor data = empty_fp8(hidden, shape(with_fp8, {width})),
               scale = empty_dense(hidden, shape(with_fp8, {}), ScalarType::Float),
               exponents = empty_dense(hidden, shape(x_scale.has_value(), {}), ScalarType::Int),
               plain = empty_dense(hidden, shape(with_plain, {width}), ScalarType::BFloat16),
               activated =
                   dy_scale ? empty_fp8(hidden, shape(true, {job.columns}))
                            : empty_dense(hidden, shape(with_activated, {job.columns}), ScalarType::BFloat16),
               activated_exponents = empty_dense(hidden, shape(dy_scale.has_value(), {}), ScalarType::Int),
               weight_grads =
                   empty_dense(hidden, weights ? leading_sizes(*weights, 0) : Sizes{0}, ScalarType::Float);

  ActivationGradArgs args{quantizer_args(hidden, job), {grad.data_ptr(), *joint_stride(grad, 1)}};
  args.hidden.groups = view_groups(job.grouping, job.groups, job.rows, offs, sizes);
  if (weights) {
    args.weights = weights->data_ptr(), args.weight_dtype = dtype_of(weights->scalar_type());
    args.weight_grads = static_cast<float*>(weight_grads.data_ptr());
    clear_words(args.weight_grads, weight_grads.numel(), cuda.stream());
  }
  args.slot_of_row = data_or_null<const int>(slot_of_row);
  args.token_of_row = data_or_null<const int>(token_of_row);
  const auto carrying = [](const Tensor& rows, const OptionalTensor& other_scale,
                           const Tensor& row_exponents) {
    return CarryingRows{{rows.data_ptr(), round_up(rows.sizes().back(), kVectorBytes)},
                        data_or_null<const float>(other_scale),
                        static_cast<int*>(row_exponents.data_ptr())};
  };
  if (with_fp8) args.hidden_grad = carrying(data, x_scale, exponents);
  args.hidden_grad_scale = static_cast<float*>(scale.data_ptr());
  if (with_plain) args.plain_hidden_grad = {plain.data_ptr(), width};
  if (dy_scale) {
    args.activated = carrying(activated, dy_scale, activated_exponents);
  } else if (with_activated) {
    args.plain_activated = {activated.data_ptr(), job.columns};
  }
  const OptionalTensor factors = as_contiguous(prescales);
  const Tensor prescaled = empty_fp8(hidden, shape(factors.has_value(), {width})),
               prescaled_scale = empty_dense(hidden, shape(factors.has_value(), {}), ScalarType::Float);
  if (factors) {
    args.prescales = view_prescales(*factors, extents.value());
    args.prescaled_grad = {prescaled.data_ptr(), round_up(width, kVectorBytes)};
    args.prescaled_scale = static_cast<float*>(prescaled_scale.data_ptr());
  }
  activation_backward(args, cuda.stream());
  return {data,         scale,     exponents,      plain, activated, activated_exponents,
          weight_grads, prescaled, prescaled_scale};
}

BlockGradients gate_backward_blockwise_op(const Tensor& input, const Tensor& input_grad,
                                          const Tensor& extents, const OptionalTensor& slot_weights,
                                          const OptionalTensor& slot_of_row, int64_t padded_rows,
                                          bool with_rows, const Name& activation, const MaybeName& gate,
                                          double alpha, std::optional<double> limit, double up_bias) {
  if (!has_kernels(input)) {
    return call_portable<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>(
        "_gate_backward_blockwise", input, input_grad, extents, slot_weights, slot_of_row, padded_rows,
        with_rows, activation, gate, alpha, limit, up_bias);
  }
  const CudaCall cuda(input);
  const Quantization job =
      check_quantize({describe(input), false, "blockwise", {activation, gate, alpha, limit, up_bias}});
  const Tensor hidden = with_whole_vectors(input, cuda), grad = with_whole_vectors(input_grad, cuda);
  const OptionalTensor weights = as_contiguous(slot_weights);
  const int64_t width = hidden.sizes().back();
  GateBlocksArgs args{view_rows(hidden).rows, view_rows(grad).rows, job.columns, job.activation,
                      extents_of(extents)};
  args.groups = extents.size(0);
  args.squares = most_squares(rows_of(hidden), args.groups);
  const auto allocate = [&](const Sizes& sizes, QuantizedView& view) {
    const Tensor data = empty_fp8(hidden, sizes), scale = empty_scales(data, job.format);
    view = {{data.numel() ? data.data_ptr() : nullptr, sizes.back()}, view_row_scales(scale, true)};
    return std::tuple{data, scale};
  };
  const auto quantized =
      std::tuple_cat(allocate(with_rows ? leading_sizes(hidden, 0) : Sizes{0, width}, args.hidden_grad),
                     allocate({width, padded_rows}, args.transposed_hidden_grad),
                     allocate({job.columns, padded_rows}, args.transposed_activated));
  args.slots = weights ? weights->numel() : 0;
  const Tensor weight_grads =
      empty_dense(hidden, {job.columns / kBlockwiseBlock, args.slots}, ScalarType::Float);
  if (weights) {
    args.weights = weights->data_ptr(), args.weight_dtype = dtype_of(weights->scalar_type());
    args.weight_grads = static_cast<float*>(weight_grads.data_ptr());
    clear_words(args.weight_grads, weight_grads.numel(), cuda.stream());
  }
  args.slot_of_row = data_or_null<const int>(slot_of_row);
  gate_backward_blockwise(args, cuda.stream());
  return std::tuple_cat(quantized, std::tuple{weight_grads});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_activation_backward", TORCH_BOX(&activation_backward_op));
  library.impl("_gate_backward_blockwise", TORCH_BOX(&gate_backward_blockwise_op));
}

}  // namespace g8::bindings
