// The CUDA kernels of the private operators behind the backward pass. The package has checked their
// arguments, and its _backward_ops.py says what they return.
#include "bindings/tensors.h"
#include "kernels/backward.h"
#include "kernels/layout.h"
#include "runtime/gemm.h"

namespace g8::bindings {
namespace {

const GroupSpan* spans_of(const Tensor& spans) { return static_cast<const GroupSpan*>(spans.data_ptr()); }

int rows_of(const Tensor& x) { return x.numel() / x.sizes().back(); }

FloatRows view_rows(const Tensor& x) {
  return {{x.data_ptr(), *joint_stride(x, 1)}, dtype_of(x.scalar_type()), static_cast<int>(x.sizes().back())};
}

Tensor group_spans(const Tensor& x, const OptionalTensor& offs, const OptionalTensor& sizes,
                   int64_t alignment) {
  if (!has_kernels(x)) return std::get<0>(call_portable<Tensor>("_group_spans", x, offs, sizes, alignment));
  const CudaCall cuda(x);
  const bool has_slabs = x.dim() == 3;
  const int groups = offs ? offs->size(0) : sizes ? sizes->size(0) : has_slabs ? x.size(0) : 1;
  check_problem("the backward pass", x.numel() / x.sizes().back() + groups * alignment, 1, x.sizes().back(),
                groups);
  const Grouping by_sizes = has_slabs ? Grouping::kMasked : Grouping::kSizes;
  const Grouping grouping = offs ? Grouping::kOffsets : sizes ? by_sizes : Grouping::kUniform;
  const Tensor spans = empty_dense(x, {groups, sizeof(GroupSpan) / sizeof(int)}, ScalarType::Int);
  find_spans(view_groups(grouping, groups, rows_of(x), offs, sizes), alignment,
             static_cast<GroupSpan*>(spans.data_ptr()), cuda.stream());
  return spans;
}

ScaleReach reach_of(Recipe recipe, bool fold, bool is_weight) {
  switch (recipe) {
    case Recipe::kTensorwise: return ScaleReach::kTensor;
    case Recipe::kRowwise: return ScaleReach::kLine;
    case Recipe::kBlockwise: return is_weight ? ScaleReach::kSquare : ScaleReach::kBlock;
    default: return fold ? ScaleReach::kFolded : ScaleReach::kMx;
  }
}

// `held_scale` is [G, rows, blocks], [G, rows] or [G], as the recipe that it was made by has it.
void describe_held(TransposeArgs& args, const Tensor& held_scale) {
  const auto strides = held_scale.strides();
  const auto stride = [&](size_t dim) { return dim < strides.size() ? strides[dim] : 0; };
  args.held_scale = {held_scale.data_ptr(), stride(0), stride(1), stride(2)};
  args.held_scale_dtype = dtype_of(held_scale.scalar_type());
  const bool is_mx = args.held_scale_dtype == Dtype::kE8m0;
  args.held_rows = strides.size() == 3 && !is_mx ? kBlockwiseBlock : 1;
  args.held_columns = is_mx ? kMxBlock : kBlockwiseBlock;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> quantize_transposed_op(
    const Tensor& input, const Tensor& spans, const std::string& recipe, const OptionalString& rounding,
    bool fold, int64_t alignment, int64_t padded_rows, bool is_weight, bool with_rows,
    const OptionalTensor& held_scale, const OptionalTensor& column_maxima) {
  if (!has_kernels(input)) {
    return call_portable<Tensor, Tensor, Tensor, Tensor>("_quantize_transposed", input, spans, recipe,
                                                         rounding, fold, alignment, padded_rows, is_weight,
                                                         with_rows, held_scale, column_maxima);
  }
  const CudaCall cuda(input);
  const Tensor x = held_scale ? with_aligned_rows(input, false) : with_plain_rows(input);
  const int rows = rows_of(x), columns = x.sizes().back(), groups = spans.size(0);
  TransposeArgs args{};
  args.x = {x.data_ptr(), *joint_stride(x, 1)};
  args.dtype = dtype_of(x.scalar_type());
  if (held_scale) describe_held(args, *held_scale);
  args.columns = columns;
  args.spans = spans_of(spans);
  args.groups = groups;
  args.squares = rows / kBlockwiseBlock + groups;
  args.alignment = alignment;
  args.reach = reach_of(recipe_named("the backward pass", recipe), fold, is_weight);
  args.floor = rounding == "floor";

  const bool is_mx = args.reach == ScaleReach::kMx;
  const bool in_blocks = is_mx || args.reach == ScaleReach::kBlock || args.reach == ScaleReach::kSquare;
  const Recipe stored = is_mx ? Recipe::kMxfp8 : in_blocks ? Recipe::kBlockwise : Recipe::kRowwise;
  const Sizes shape = with_rows ? leading_sizes(x, 0) : Sizes{0, columns};
  const Tensor data = empty_fp8(x, shape), scale = empty_row_scales(data, stored);
  const Tensor transposed = empty_fp8(x, {columns, padded_rows});
  const Tensor transposed_scale =
      in_blocks ? empty_row_scales(transposed, stored) : empty_dense(x, {groups, columns}, ScalarType::Float);
  if (with_rows) {
    args.data = {data.data_ptr(), round_up(columns, kVectorBytes)};
    args.scale = view_row_scales(scale, in_blocks);
  }
  args.transposed = {transposed.data_ptr(), padded_rows};
  args.transposed_scale = in_blocks ? view_row_scales(transposed_scale, true)
                                    : OutputFactors{transposed_scale.data_ptr(), columns, 1};

  OptionalTensor maxima;
  if (column_maxima) {
    args.column_amax = static_cast<uint32_t*>(column_maxima->data_ptr());
    args.knows_maxima = true;
  } else if (!in_blocks) {
    const int64_t column_entries = int64_t{groups} * columns;
    maxima = empty_dense(x, {column_entries + (with_rows ? rows : 0)}, ScalarType::Int);
    args.column_amax = static_cast<uint32_t*>(maxima->data_ptr());
    args.row_amax = args.column_amax + column_entries;
    clear_words(args.column_amax, maxima->numel(), cuda.stream());
  }
  quantize_transposed(args, cuda.stream());
  return {data, scale, transposed, transposed_scale};
}

std::tuple<Tensor, Tensor, Tensor> quantize_trainable(const Tensor& weight, const std::string& recipe,
                                                      const OptionalString& rounding, bool fold) {
  if (!has_kernels(weight)) {
    return call_portable<Tensor, Tensor, Tensor>("_quantize_trainable", weight, recipe, rounding, fold);
  }
  const CudaCall cuda(weight);
  const Quantization job = check_quantize({describe(weight), true, recipe, std::nullopt, rounding, fold});
  const Tensor w = with_plain_rows(weight);
  const Tensor data = empty_fp8(w, leading_sizes(w, 0)), scale = empty_row_scales(data, Recipe::kRowwise);
  const Tensor maxima = empty_dense(w, {job.groups, job.columns}, ScalarType::Float);
  quantize_weight_rows(quantizer_args(w, job, data, scale), job.groups, fold,
                       static_cast<uint32_t*>(maxima.data_ptr()), cuda.gpu().sm_count, cuda.stream());
  return {data, scale, maxima};
}

Tensor pad_columns_op(const Tensor& input, const Tensor& spans, int64_t alignment, int64_t columns) {
  if (!has_kernels(input))
    return std::get<0>(call_portable<Tensor>("_pad_columns", input, spans, alignment, columns));
  const CudaCall cuda(input);
  const Tensor source = with_plain_rows(input);
  const Tensor padded = empty_dense(source, {source.size(0), columns}, source.scalar_type());
  pad_columns({source.data_ptr(), source.stride(0)}, {padded.data_ptr(), columns}, source.size(0),
              spans_of(spans), spans.size(0), alignment, cuda.stream());
  return padded;
}

Tensor group_sums(const Tensor& input, const Tensor& spans) {
  if (!has_kernels(input)) return std::get<0>(call_portable<Tensor>("_group_sums", input, spans));
  const CudaCall cuda(input);
  const Tensor x = with_plain_rows(input);
  const Tensor sums = empty_dense(x, {spans.size(0), x.sizes().back()}, ScalarType::Float);
  sum_groups(view_rows(x), spans_of(spans), spans.size(0), static_cast<float*>(sums.data_ptr()),
             cuda.stream());
  return sums;
}

Tensor group_products_bf16(const Tensor& left, const Tensor& right, const Tensor& spans,
                           ScalarType out_dtype) {
  if (support(left).gemm != Architecture::kSm90)
    return std::get<0>(call_portable<Tensor>("_group_products_bf16", left, right, spans, out_dtype));
  const CudaCall cuda(left);
  const Tensor a = with_plain_rows(left), b = with_plain_rows(right);
  const Tensor out = empty_dense(a, {spans.size(0), a.sizes().back(), b.sizes().back()}, out_dtype);
  run_bf16_products(view_rows(a), view_rows(b), spans_of(spans), spans.size(0), out.data_ptr(),
                    dtype_of(out_dtype), cuda.stream());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_group_spans", TORCH_BOX(&group_spans));
  library.impl("_quantize_transposed", TORCH_BOX(&quantize_transposed_op));
  library.impl("_quantize_trainable", TORCH_BOX(&quantize_trainable));
  library.impl("_pad_columns", TORCH_BOX(&pad_columns_op));
  library.impl("_group_sums", TORCH_BOX(&group_sums));
  library.impl("_group_products_bf16", TORCH_BOX(&group_products_bf16));
}

}  // namespace g8::bindings
