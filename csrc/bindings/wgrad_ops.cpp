// The CUDA kernels of the private operators that make a weight's gradient from FP8 operands. The package has
// checked their arguments.
#include "bindings/backward.h"
#include "bindings/operands.h"

namespace g8::bindings {
namespace {

constexpr const char* kWgrad = "the weight gradient";

// For each group, a's columns times the transpose of b's. Both are transposed copies.
struct Wgrad {
  const Tensor &a, &b, &a_scale, &b_scale, &extents;
  int64_t summed_rows;
  const Name& recipe;

  Scaling scaling() const { return scaling_for(kWgrad, recipe_named(kWgrad, recipe), false); }

  void check() const {
    check_problem(kWgrad, extents.size(0) * a.size(0), b.size(0), a.size(1), extents.size(0));
  }

  // `out` is [G, rows of a, rows of b], in one run of separate rows.
  void run(const Tensor& out, bool adds) const {
    const CudaCall call(a);
    const int64_t n = b.size(0);
    GemmArgs args{};
    args.problem = problem_named(kWgrad, "wgrad", summed_rows, a.size(0), n, extents.size(0), scaling());
    args.problem.has_float_output = out.scalar_type() != ScalarType::BFloat16;
    args.groups = {Grouping::kUniform, args.problem.groups, args.problem.m};
    args.x = {a.data_ptr(), a.stride(0)};
    args.w = {b.data_ptr(), b.stride(0)};
    if (is_row_scaled(args.problem.scaling)) {
      args.x_scale = {a_scale.data_ptr(), 0, 1};  // [G, rows], which the output's row indexes
      args.w_scale = {b_scale.data_ptr(), n, 1};
    } else {
      args.x_scale = {a_scale.data_ptr(), 0, a_scale.stride(0), a_scale.stride(1)};
      args.w_scale = {b_scale.data_ptr(), 0, b_scale.stride(0), b_scale.stride(1)};
    }
    args.out = rows_of_result(out);
    args.out_dtype = dtype_of(out.scalar_type());
    args.extents = extents_of(extents);
    args.padded_k = a.size(1);
    args.adds = adds;
    run_gemm(GroupedGemm(args.problem, call.gpu(), current_overrides()), args, a, call);
  }

  // A single row has no stride of its own.
  static OutputView rows_of_result(const Tensor& out) {
    return {out.data_ptr(), std::max(*joint_stride(out, 1), out.size(2))};
  }
};

Tensor wgrad_gemm(const Tensor& a, const Tensor& b, const Tensor& a_scale, const Tensor& b_scale,
                  const Tensor& extents, int64_t summed_rows, const Name& recipe, ScalarType out_dtype) {
  const Wgrad wgrad{a, b, a_scale, b_scale, extents, summed_rows, recipe};
  if (!support(a).multiplies(wgrad.scaling())) {
    return std::get<0>(call_portable<Tensor>("_wgrad_gemm", a, b, a_scale, b_scale, extents, summed_rows,
                                             recipe, out_dtype));
  }
  wgrad.check();
  const Tensor out = empty_dense(a, {extents.size(0), a.size(0), b.size(0)}, out_dtype);
  wgrad.run(out, false);
  return out;
}

void add_wgrad_gemm(Tensor total, const Tensor& a, const Tensor& b, const Tensor& a_scale,
                    const Tensor& b_scale, const Tensor& extents, int64_t summed_rows, const Name& recipe) {
  const Wgrad wgrad{a, b, a_scale, b_scale, extents, summed_rows, recipe};
  wgrad.check();
  if (support(a).gemm == Architecture::kSm90 && has_separate_rows(total) &&
      sm90::can_add_to(Wgrad::rows_of_result(total), dtype_of(total.scalar_type()), a.size(0), b.size(0)))
    return wgrad.run(total, true);
  call_portable<>("_add_wgrad_gemm", total, a, b, a_scale, b_scale, extents, summed_rows, recipe);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_wgrad_gemm", TORCH_BOX(&wgrad_gemm));
  library.impl("_add_wgrad_gemm", TORCH_BOX(&add_wgrad_gemm));
}

}  // namespace g8::bindings
