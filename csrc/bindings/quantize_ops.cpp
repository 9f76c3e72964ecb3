// The CUDA kernels of the quantizer operators.
#include "bindings/operands.h"
#include "runtime/quantize.h"

namespace g8::bindings {
namespace {

using Quantized = std::tuple<Tensor, Tensor>;

Quantized run(const Tensor& input, const QuantizeCall& call, const Quantization& job,
              const OptionalTensor& amax_limit_tensor, const GroupsView& groups, bool rounds_gate = false) {
  const CudaCall cuda(input);
  const Tensor x = with_plain_rows(input);
  const Tensor data = empty_data(x, leading_sizes(x, 1, {job.columns}), job.format);
  const Tensor scale = empty_scales(data, job.result_format());
  QuantizeArgs args = quantizer_args(x, job, data, scale);
  args.amax_limit = call.amax_limit.value_or(args.amax_limit);
  args.amax_limit_tensor =
      amax_limit_tensor ? static_cast<const float*>(amax_limit_tensor->data_ptr()) : nullptr;
  args.groups = groups;
  rounds_gate ? quantize_gated_blocks(args, cuda.stream())
              : run_quantizer(args, job.format.id, job.fold, cuda.gpu(), cuda.stream());
  return {data, scale};
}

Quantized quantize_weight(const Tensor& w, const Name& recipe, const MaybeName& rounding, bool fold) {
  const QuantizeCall call{describe(w), true, recipe, {}, rounding, fold};
  const Quantization job = check_quantize(call);
  if (!has_kernels(w)) return call_portable<Tensor, Tensor>("quantize_weight", w, recipe, rounding, fold);
  // Where a scale covers several rows, it must not reach across groups.
  const int slabs = job.format.block_rows == 1 ? 1 : job.groups;
  return run(w, call, job, std::nullopt, {Grouping::kUniform, slabs, job.rows});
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

Tensor widen(const Tensor& data) {
  check_e2m1(describe(data));
  if (!has_kernels(data)) return std::get<0>(call_portable<Tensor>("_widen_e2m1", data));
  const CudaCall cuda(data);
  const Tensor packed = with_aligned_rows(data, false);
  const int64_t row_bytes = packed.sizes().back(), columns = 2 * row_bytes;
  const Tensor widened = empty_fp8(packed, leading_sizes(packed, 1, {columns}));
  widen_e2m1({packed.data_ptr(), *joint_stride(packed, 1)}, {widened.data_ptr(), columns},
             packed.numel() / row_bytes, columns, cuda.stream());
  return widened;
}

Quantized quantize(const Tensor& x, const Name& recipe, const MaybeName& activation,
                   const MaybeName& rounding, bool fold, std::optional<double> amax_limit,
                   const OptionalTensor& amax_limit_tensor, const OptionalTensor& offs,
                   const OptionalTensor& sizes, const MaybeName& gate, double alpha,
                   std::optional<double> limit, double up_bias) {
  const QuantizeCall call{
      describe(x),    false,          recipe,     {activation, gate, alpha, limit, up_bias},
      rounding,       fold,           amax_limit, describe(amax_limit_tensor),
      describe(offs), describe(sizes)};
  const Quantization job = check_quantize(call);
  if (!has_kernels(x)) {
    return call_portable<Tensor, Tensor>("quantize", x, recipe, activation, rounding, fold, amax_limit,
                                         amax_limit_tensor, offs, sizes, gate, alpha, limit, up_bias);
  }
  return run(x, call, job, amax_limit_tensor, view_groups(job.grouping, job.groups, job.rows, offs, sizes));
}

}  // namespace

Quantized quantize_gated(const Tensor& hidden, const OptionalTensor& offs, const OptionalTensor& sizes,
                         const Name& activation, const MaybeName& gate, double alpha,
                         std::optional<double> limit, double up_bias) {
  QuantizeCall call{describe(hidden),
                    false,
                    recipe_of(RecipeId::kBlockwise).name,
                    {activation, gate, alpha, limit, up_bias}};
  call.offs = describe(offs), call.sizes = describe(sizes);
  const Quantization job = check_quantize(call);
  if (!has_kernels(hidden))
    return call_portable<Tensor, Tensor>("_quantize_gated", hidden, offs, sizes, activation, gate, alpha,
                                         limit, up_bias);
  return run(hidden, call, job, std::nullopt, view_groups(job.grouping, job.groups, job.rows, offs, sizes),
             true);
}

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_quantize_gated", TORCH_BOX(&quantize_gated));
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("quantize_weight", TORCH_BOX(&quantize_weight));
  library.impl("fold", TORCH_BOX(&fold));
  library.impl("_widen_e2m1", TORCH_BOX(&widen));
}

}  // namespace g8::bindings
