// The CUDA kernels of the GEMM operators. The package's _ops folder declares their schemas.
#include "bindings/operands.h"

namespace g8::bindings {
namespace {

struct Operands {
  const Tensor &a, &b, &a_scale, &b_scale;
  const OptionalTensor &offs, &sizes, &bias, &row_weights;

  Problem check(const Name& recipe, bool fast_accum, ScalarType out_type, const OptionalInfo& out) const {
    return check_gemm({describe(a), describe(b), describe(a_scale), describe(b_scale), describe(offs),
                       describe(sizes), describe(bias), out, recipe, fast_accum, dtype_of(out_type),
                       dtype_name(out_type), describe(row_weights)});
  }
};

// A weight's scales or bias: [G, rows, blocks], less whichever of those it does not have.
InputFactors view_weight_factors(const Tensor& factors, bool has_groups) {
  const auto strides = factors.strides();
  const auto stride = [&](size_t dim) { return dim < strides.size() ? strides[dim] : 0; };
  return {factors.data_ptr(), has_groups ? stride(0) : 0, stride(has_groups), stride(has_groups + 1)};
}

// `args` says where the result goes.
void multiply(const Operands& operands, const Problem& problem, const GroupedGemm& gemm, GemmArgs args,
              const CudaCall& call) {
  const int scale_columns = operands.a_scale.dim() == operands.a.dim();
  const Tensor a = with_aligned_rows(operands.a, false);
  const Tensor a_scale = with_joint_rows(operands.a_scale, scale_columns);

  args.problem = problem;
  args.groups = view_groups(problem.grouping, problem.groups, problem.m, operands.offs, operands.sizes);
  args.x = {a.data_ptr(), *joint_stride(a, 1)};
  args.x_scale = {a_scale.data_ptr(), 0, *joint_stride(a_scale, scale_columns),
                  scale_columns ? a_scale.strides().back() : 0};
  const Tensor b = set_weights(args, operands.b, operands.b_scale, operands.bias, call.gpu());
  const OptionalTensor row_weights = as_contiguous(operands.row_weights);
  if (row_weights) args.row_weights = static_cast<const float*>(row_weights->data_ptr());
  run_gemm(gemm, args, a, call);
}

void multiply(const Operands& operands, const Problem& problem, const Tensor& out, bool zero_unused_rows) {
  if (problem.m == 0) return;
  const CudaCall call(operands.a);
  GemmArgs args{};
  args.out = {out.data_ptr(), *joint_stride(out, 1)};
  args.out_dtype = dtype_of(out.scalar_type());
  args.zero_unused_rows = zero_unused_rows;
  multiply(operands, problem, GroupedGemm(problem, call.gpu(), current_overrides()), args, call);
}

std::tuple<Tensor, Tensor> gated_gemm(const Tensor& a, const Tensor& a_scale, const Tensor& b,
                                      const Tensor& b_scale, const OptionalTensor& bias, const Name& recipe,
                                      bool fast_accum, ScalarType dtype, const OptionalTensor& offs,
                                      const OptionalTensor& sizes, const Name& activation,
                                      const MaybeName& gate, double alpha, std::optional<double> limit,
                                      double up_bias) {
  const OptionalTensor none;
  const Operands operands{a, b, a_scale, b_scale, offs, sizes, bias, none};
  const Problem problem = operands.check(recipe, fast_accum, dtype, std::nullopt);
  if (support(a).gemm != Architecture::kSm90 || problem.m == 0) {
    return call_portable<Tensor, Tensor>("_gated_gemm", a, a_scale, b, b_scale, bias, recipe, fast_accum,
                                         dtype, offs, sizes, activation, gate, alpha, limit, up_bias);
  }
  const CudaCall call(a);
  const ActivationOptions options{activation, gate, alpha, limit, up_bias};
  GemmArgs args{};
  args.activation = activation_named("_gated_gemm", options);
  args.out_dtype = dtype_of(dtype);
  const GroupedGemm gemm(problem, call.gpu(), current_overrides(), {false, 0, args.activation.gate});
  if (!gemm.gates()) {
    const Tensor hidden = empty_dense(a, leading_sizes(a, 1, {problem.n}), dtype);
    args.out = {hidden.data_ptr(), problem.n};
    multiply(operands, problem, gemm, args, call);
    return quantize_gated(hidden, offs, sizes, activation, gate, alpha, limit, up_bias);
  }
  const Tensor data = empty_fp8(a, leading_sizes(a, 1, {problem.n / 2}));
  const Tensor scale = empty_scales(data, format_of(FormatId::kFp8Block));
  args.out = {data.data_ptr(), round_up(problem.n / 2, kVectorBytes)};
  args.out_scale = view_row_scales(scale, true);
  multiply(operands, problem, gemm, args, call);
  return {data, scale};
}

void sparse_gemm_out(Tensor out, const Tensor& a, const Tensor& b, const Tensor& a_scale,
                     const Tensor& b_scale, const OptionalTensor& offs, const Name& recipe,
                     const OptionalTensor& sizes, const OptionalTensor& bias, bool fast_accum,
                     const OptionalTensor& row_weights, int64_t likely_unused_rows) {
  const Operands operands{a, b, a_scale, b_scale, offs, sizes, bias, row_weights};
  Problem problem = operands.check(recipe, fast_accum, out.scalar_type(), describe(out));
  problem.likely_unused_rows = likely_unused_rows;
  if (!support(a).multiplies(problem.scaling, problem.has_row_weights)) {
    call_portable<>("grouped_gemm_out", out, a, b, a_scale, b_scale, offs, recipe, sizes, bias, fast_accum,
                    row_weights);
  } else if (has_separate_rows(out)) {
    multiply(operands, problem, out, false);
  } else {
    const Tensor dense = as_contiguous(out);
    multiply(operands, problem, dense, false);
    torch::stable::copy_(out, dense);
  }
}

void grouped_gemm_out(Tensor out, const Tensor& a, const Tensor& b, const Tensor& a_scale,
                      const Tensor& b_scale, const OptionalTensor& offs, const Name& recipe,
                      const OptionalTensor& sizes, const OptionalTensor& bias, bool fast_accum,
                      const OptionalTensor& row_weights) {
  sparse_gemm_out(out, a, b, a_scale, b_scale, offs, recipe, sizes, bias, fast_accum, row_weights, 0);
}

Tensor grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& a_scale, const Tensor& b_scale,
                    const OptionalTensor& offs, const Name& recipe, const OptionalTensor& sizes,
                    const OptionalTensor& bias, bool fast_accum, std::optional<ScalarType> out_dtype,
                    const OptionalTensor& row_weights) {
  const Operands operands{a, b, a_scale, b_scale, offs, sizes, bias, row_weights};
  const ScalarType out_type = out_dtype.value_or(ScalarType::BFloat16);
  const Problem problem = operands.check(recipe, fast_accum, out_type, std::nullopt);
  if (!support(a).multiplies(problem.scaling, problem.has_row_weights)) {
    return std::get<0>(call_portable<Tensor>("grouped_gemm", a, b, a_scale, b_scale, offs, recipe, sizes,
                                             bias, fast_accum, out_dtype, row_weights));
  }
  const Tensor out = empty_dense(a, leading_sizes(a, 1, {problem.n}), out_type);
  multiply(operands, problem, out, true);
  return out;
}

}  // namespace

Tensor set_weights(GemmArgs& args, const Tensor& w, const Tensor& scale, const OptionalTensor& bias,
                   const Gpu& gpu) {
  const bool has_groups = w.dim() == 3;
  const bool is_transposed = args.problem.scaling == Scaling::kTransposed;
  const Tensor data = with_aligned_rows(is_transposed ? torch::stable::transpose(w, -2, -1) : w, true);
  args.w = {data.data_ptr(), data.stride(has_groups), has_groups ? data.stride(0) : 0};
  args.w_scale = view_weight_factors(scale, has_groups);
  args.w_scale_is_blocked = args.problem.scaling == Scaling::kMx && scale.dim() < w.dim();
  if (args.w_scale_is_blocked && (gpu.architecture != Architecture::kSm100 || args.w_scale.row_stride != 1 ||
                                  !is_aligned(args.w_scale.data, args.w_scale.group_stride))) {
    refuse(
        "grouped_gemm",
        "a blocked b_scale needs the sm100 backend, and to_blocked's own strides; pass it as [G, N, K / 32]");
  }
  if (bias) {
    args.bias = view_weight_factors(*bias, has_groups);
    args.bias_dtype = dtype_of(bias->scalar_type());
  }
  return data;
}

void run_gemm(const GroupedGemm& gemm, const GemmArgs& args, const Tensor& like, const CudaCall& call) {
  OptionalTensor scratch;
  if (const int64_t bytes = gemm.scratch_bytes(args)) scratch = empty_dense(like, {bytes}, ScalarType::Byte);
  gemm.run(args, scratch ? scratch->data_ptr() : nullptr, call.stream());
}

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("grouped_gemm", TORCH_BOX(&grouped_gemm));
  library.impl("grouped_gemm_out", TORCH_BOX(&grouped_gemm_out));
  library.impl("_sparse_gemm_out", TORCH_BOX(&sparse_gemm_out));
  library.impl("_gated_gemm", TORCH_BOX(&gated_gemm));
}

}  // namespace g8::bindings
