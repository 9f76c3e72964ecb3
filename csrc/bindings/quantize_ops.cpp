// The CUDA kernels of the quantizer operators. Their results' strides must match the package's _storage.py.
#include "bindings/operators.h"
#include "runtime/quantize.h"

namespace g8::bindings {
namespace {

Tensor empty_scale(const Tensor& data, const Quantization& job, bool is_weight, bool fold) {
  if (job.recipe == Recipe::kTensorwise && is_weight) {
    return empty_dense(data, leading_sizes(data, 2), ScalarType::Float);
  }
  if (job.recipe == Recipe::kBlockwise && is_weight) {
    const int down = ceil_div(job.rows / job.groups, kBlockwiseBlock);
    return empty_dense(data, leading_sizes(data, 2, {down, ceil_div(job.columns, kBlockwiseBlock)}),
                       ScalarType::Float);
  }
  return empty_row_scales(data, fold ? Recipe::kRowwise : job.recipe);
}

Quantized run(const Tensor& input, const QuantizeCall& call, const Quantization& job,
              const OptionalTensor& amax_limit_tensor, const GroupsView& groups) {
  const CudaCall cuda(input);
  const Tensor x = with_plain_rows(input);
  const Tensor data = empty_fp8(x, leading_sizes(x, 1, {job.columns}));
  const Tensor scale = empty_scale(data, job, call.is_weight, call.fold);
  QuantizeArgs args = quantizer_args(x, job, data, scale);
  args.amax_limit = call.amax_limit.value_or(args.amax_limit);
  args.amax_limit_tensor =
      amax_limit_tensor ? static_cast<const float*>(amax_limit_tensor->data_ptr()) : nullptr;
  run_quantizer(args, job.recipe, call.is_weight, call.fold, groups, cuda.gpu(), cuda.stream());
  return {data, scale};
}

Quantized quantize_weight(const Tensor& w, const std::string& recipe, const OptionalString& rounding,
                          bool fold) {
  const QuantizeCall call{describe(w), true, recipe, std::nullopt, rounding, fold};
  const Quantization job = check_quantize(call);
  if (!has_kernels(w)) return call_portable<Tensor, Tensor>("quantize_weight", w, recipe, rounding, fold);
  return run(w, call, job, std::nullopt, {Grouping::kUniform, job.groups, job.rows});
}

Quantized fold(const Tensor& mx_data, const Tensor& mx_scale) {
  check_fold(describe(mx_data), describe(mx_scale));
  if (!has_kernels(mx_data)) return call_portable<Tensor, Tensor>("fold", mx_data, mx_scale);
  const CudaCall cuda(mx_data);
  const Tensor data = with_aligned_rows(mx_data, false), scale = with_joint_rows(mx_scale, 1);
  const Tensor folded = empty_fp8(data, leading_sizes(data, 0));
  const Tensor row_scales = empty_dense(data, leading_sizes(data, 1), ScalarType::Float);
  const int columns = data.sizes().back();
  fold_mx({{data.data_ptr(), *joint_stride(data, 1)},
           {scale.data_ptr(), 0, *joint_stride(scale, 1), scale.strides().back()},
           static_cast<int>(row_scales.numel()),
           columns,
           {folded.data_ptr(), round_up(columns, kVectorBytes)},
           static_cast<float*>(row_scales.data_ptr())},
          cuda.stream());
  return {folded, row_scales};
}

}  // namespace

Quantized quantize(const Tensor& x, const std::string& recipe, const OptionalString& activation,
                   const OptionalString& rounding, bool fold, std::optional<double> amax_limit,
                   const OptionalTensor& amax_limit_tensor, const OptionalTensor& offs,
                   const OptionalTensor& sizes) {
  const QuantizeCall call{describe(x),    false,          recipe,     activation,
                          rounding,       fold,           amax_limit, describe(amax_limit_tensor),
                          describe(offs), describe(sizes)};
  const Quantization job = check_quantize(call);
  if (!has_kernels(x)) {
    return call_portable<Tensor, Tensor>("quantize", x, recipe, activation, rounding, fold, amax_limit,
                                         amax_limit_tensor, offs, sizes);
  }
  return run(x, call, job, amax_limit_tensor, view_groups(job.grouping, job.groups, job.rows, offs, sizes));
}

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("quantize_weight", TORCH_BOX(&quantize_weight));
  library.impl("fold", TORCH_BOX(&fold));
}

}  // namespace g8::bindings
