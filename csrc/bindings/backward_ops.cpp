// The CUDA kernels of the private operators behind the backward pass. The package has checked their
// arguments, and its _ops/backward.py says what they return.
#include "bindings/backward.h"
#include "kernels/layout/layout.h"
#include "runtime/gemm.h"

namespace g8::bindings {
namespace {

constexpr const char* kBackward = "the backward pass";

Tensor group_extents(const Tensor& x, const OptionalTensor& offs, const OptionalTensor& sizes,
                     int64_t alignment) {
  if (!has_kernels(x)) return std::get<0>(call_portable<Tensor>("_group_extents", x, offs, sizes, alignment));
  const CudaCall cuda(x);
  const bool has_slabs = x.dim() == 3;
  const int groups = offs ? offs->size(0) : sizes ? sizes->size(0) : has_slabs ? x.size(0) : 1;
  check_problem(kBackward, x.numel() / x.sizes().back() + groups * alignment, 1, x.sizes().back(), groups);
  const Grouping by_sizes = has_slabs ? Grouping::kMasked : Grouping::kSizes;
  const Grouping grouping = offs ? Grouping::kOffsets : sizes ? by_sizes : Grouping::kUniform;
  const Tensor extents = empty_dense(x, {groups, sizeof(GroupExtent) / sizeof(int)}, ScalarType::Int);
  find_extents(view_groups(grouping, groups, rows_of(x), offs, sizes), alignment,
               static_cast<GroupExtent*>(extents.data_ptr()), cuda.stream());
  return extents;
}

// `scale` is [G, rows, blocks], [G, rows] or [G], as its weight format has it.
Prequantized view_prequantized(const Tensor& scale, const Format& format) {
  const auto strides = scale.strides();
  const auto stride = [&](size_t dim) { return dim < strides.size() ? strides[dim] : 0; };
  const auto extent = [](int block) { return block ? block : INT32_MAX; };
  return {{scale.data_ptr(), stride(0), stride(1), stride(2)},
          format.scale,
          extent(format.block_rows),
          extent(format.block_columns)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> quantize_transposed_op(
    const Tensor& input, const Tensor& extents, const Name& recipe, const MaybeName& rounding, bool fold,
    int64_t alignment, int64_t padded_rows, bool is_weight, bool with_rows, const OptionalTensor& x_scale,
    const MaybeName& x_recipe, const OptionalTensor& column_amax, const OptionalTensor& x_row_of_row,
    const OptionalTensor& second_half) {
  if (!has_kernels(input)) {
    return call_portable<Tensor, Tensor, Tensor, Tensor>(
        "_quantize_transposed", input, extents, recipe, rounding, fold, alignment, padded_rows, is_weight,
        with_rows, x_scale, x_recipe, column_amax, x_row_of_row, second_half);
  }
  const CudaCall cuda(input);
  Tensor x = x_scale ? with_aligned_rows(input, false) : with_plain_rows(input);
  const OptionalTensor second = as_contiguous(second_half);
  if (second) x = as_contiguous(x);
  const int rows = x_row_of_row ? x_row_of_row->numel() : rows_of(x) * (second ? 2 : 1);
  const int columns = x.sizes().back(), groups = extents.size(0);
  TransposeArgs args{};
  args.x = {x.data_ptr(), *joint_stride(x, 1)};
  args.dtype = dtype_of(x.scalar_type());
  if (x_scale)
    args.prequantized = view_prequantized(*x_scale, recipe_named(kBackward, x_recipe.value_or("")).weights);
  args.columns = columns;
  args.extents = extents_of(extents);
  args.groups = groups;
  args.squares = most_squares(rows, groups);
  args.x_row_of_row = data_or_null<const int>(x_row_of_row);
  args.second_half = data_or_null<const void>(second);
  args.alignment = alignment;
  const Format& format = recipe_named(kBackward, recipe).format(is_weight);
  args.form = transposed_form(format.id, fold);
  args.floor = rounding == "floor";

  // A scale that covers several lines is stored once for each.
  const bool in_blocks = format.has_blocks() && !fold;
  const Format& stored =
      in_blocks ? recipe_named(kBackward, recipe).activations : format_of(FormatId::kFp8Row);
  const Sizes shape = with_rows && !x_row_of_row ? leading_sizes(x, 0) : Sizes{with_rows ? rows : 0, columns};
  const Tensor data = empty_fp8(x, shape), scale = empty_scales(data, stored);
  const Tensor transposed = empty_fp8(x, {columns, padded_rows});
  const Tensor transposed_scale =
      in_blocks ? empty_scales(transposed, stored) : empty_dense(x, {groups, columns}, ScalarType::Float);
  if (with_rows) {
    args.data = {data.data_ptr(), round_up(columns, kVectorBytes)};
    args.scale = view_row_scales(scale, in_blocks);
  }
  args.transposed = {transposed.data_ptr(), padded_rows};
  args.transposed_scale = in_blocks ? view_row_scales(transposed_scale, true)
                                    : OutputFactors{transposed_scale.data_ptr(), columns, 1};

  OptionalTensor maxima;
  if (column_amax) {
    args.column_amax = static_cast<uint32_t*>(column_amax->data_ptr());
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

std::tuple<Tensor, Tensor, Tensor> quantize_trainable(const Tensor& weight, const Name& recipe,
                                                      const MaybeName& rounding, bool fold) {
  if (!has_kernels(weight)) {
    return call_portable<Tensor, Tensor, Tensor>("_quantize_trainable", weight, recipe, rounding, fold);
  }
  const CudaCall cuda(weight);
  const Quantization job = check_quantize({describe(weight), true, recipe, {}, rounding, fold});
  const Tensor w = with_plain_rows(weight);
  const Tensor data = empty_fp8(w, leading_sizes(w, 0)),
               scale = empty_scales(data, format_of(FormatId::kFp8Row));
  const Tensor maxima = empty_dense(w, {job.groups, job.columns}, ScalarType::Float);
  quantize_weight_rows(quantizer_args(w, job, data, scale), job.groups, fold,
                       static_cast<uint32_t*>(maxima.data_ptr()), cuda.gpu().sm_count, cuda.stream());
  return {data, scale, maxima};
}

Tensor prescales_op(const Tensor& weight, const Tensor& scale) {
  if (!has_kernels(weight)) return std::get<0>(call_portable<Tensor>("_prescales", weight, scale));
  const CudaCall cuda(weight);
  const Tensor w = with_aligned_rows(weight, true),
               factors = empty_dense(w, leading_sizes(w, 1), ScalarType::Float);
  find_prescales({{w.data_ptr(), w.stride(1), w.stride(0)},
                  {scale.data_ptr(), scale.stride(0), scale.stride(1)},
                  static_cast<int>(w.size(0)),
                  static_cast<int>(w.size(1)),
                  static_cast<int>(w.size(2))},
                 static_cast<float*>(factors.data_ptr()), cuda.stream());
  return factors;
}

std::tuple<Tensor, Tensor> quantize_prescaled_op(const Tensor& input, const Tensor& prescales,
                                                 const Tensor& extents, const OptionalTensor& x_row_of_row) {
  if (!has_kernels(input))
    return call_portable<Tensor, Tensor>("_quantize_prescaled", input, prescales, extents, x_row_of_row);
  const CudaCall cuda(input);
  const Tensor x = with_plain_rows(input), factors = as_contiguous(prescales);
  const Tensor data =
      empty_fp8(x, x_row_of_row ? Sizes{x_row_of_row->numel(), x.size(1)} : leading_sizes(x, 0));
  const Tensor scale = empty_scales(data, format_of(FormatId::kFp8Row));
  const Quantization job = check_quantize({describe(x), false, "rowwise"});
  quantize_prescaled(quantizer_args(x, job, data, scale), view_prescales(factors, extents),
                     {rows_of(data), data_or_null<const int>(x_row_of_row), rows_of(x)}, cuda.stream());
  return {data, scale};
}

std::tuple<Tensor, Tensor> transpose_fp8_op(const Tensor& input, const Tensor& extents, int64_t alignment,
                                            int64_t padded_rows, const Tensor& exponents, bool carries,
                                            const OptionalTensor& x_row_of_row) {
  if (!has_kernels(input)) {
    return call_portable<Tensor, Tensor>("_transpose_fp8", input, extents, alignment, padded_rows, exponents,
                                         carries, x_row_of_row);
  }
  const CudaCall cuda(input);
  const Tensor x = with_aligned_rows(input, false);
  const int columns = x.sizes().back(), groups = extents.size(0);
  const int64_t progress_words = ceil_div(columns, kTransposedColumns) * sizeof(MaximaProgress) / sizeof(int);
  const Tensor transposed = empty_fp8(x, {columns, padded_rows}),
               scale = empty_dense(x, {groups, columns}, ScalarType::Float),
               maxima =
                   empty_dense(x, {groups * (carries ? 1 + columns + progress_words : 1)}, ScalarType::Int);
  TransposeFp8Args args{{x.data_ptr(), *joint_stride(x, 1)}};
  args.x_row_of_row = data_or_null<const int>(x_row_of_row);
  args.exponents = static_cast<const int*>(exponents.data_ptr());
  args.group_exponents = static_cast<int*>(maxima.data_ptr());
  if (carries) {
    args.column_amax = static_cast<uint32_t*>(maxima.data_ptr()) + groups;
    args.progress = reinterpret_cast<MaximaProgress*>(args.column_amax + int64_t{groups} * columns);
  }
  args.columns = columns;
  args.extents = extents_of(extents);
  args.groups = groups;
  args.squares = most_squares(x_row_of_row ? x_row_of_row->numel() : rows_of(x), groups);
  args.alignment = alignment;
  args.transposed = {transposed.data_ptr(), padded_rows};
  args.scale = static_cast<float*>(scale.data_ptr());
  transpose_fp8(args, cuda.stream());
  return {transposed, scale};
}

Tensor pad_columns_op(const Tensor& input, const Tensor& extents, int64_t alignment, int64_t columns) {
  if (!has_kernels(input))
    return std::get<0>(call_portable<Tensor>("_pad_columns", input, extents, alignment, columns));
  const CudaCall cuda(input);
  const Tensor source = with_plain_rows(input);
  const Tensor padded = empty_dense(source, {source.size(0), columns}, source.scalar_type());
  pad_columns({source.data_ptr(), source.stride(0)}, {padded.data_ptr(), columns}, source.size(0),
              extents_of(extents), extents.size(0), alignment, cuda.stream());
  return padded;
}

Tensor group_sums(const Tensor& input, const Tensor& extents) {
  if (!has_kernels(input)) return std::get<0>(call_portable<Tensor>("_group_sums", input, extents));
  const CudaCall cuda(input);
  const Tensor x = with_plain_rows(input);
  const Tensor sums = empty_dense(x, {extents.size(0), x.sizes().back()}, ScalarType::Float);
  const int squares = most_squares(rows_of(x), extents.size(0));
  const Tensor run_sums = empty_dense(x, {squares, x.sizes().back()}, ScalarType::Float);
  sum_groups(view_rows(x), extents_of(extents), extents.size(0), squares,
             static_cast<float*>(run_sums.data_ptr()), static_cast<float*>(sums.data_ptr()), cuda.stream());
  return sums;
}

Tensor wgrad_gemm_bf16(const Tensor& left, const Tensor& right, const Tensor& extents, ScalarType out_dtype) {
  if (support(left).gemm != Architecture::kSm90)
    return std::get<0>(call_portable<Tensor>("_wgrad_gemm_bf16", left, right, extents, out_dtype));
  const CudaCall cuda(left);
  const Tensor a = with_whole_vectors(left, cuda), b = with_whole_vectors(right, cuda);
  FloatRows a_rows = view_rows(a), b_rows = view_rows(b);
  a_rows.columns = left.sizes().back(), b_rows.columns = right.sizes().back();
  const Tensor out = empty_dense(a, {extents.size(0), a_rows.columns, b_rows.columns}, out_dtype);
  run_wgrad_gemm_bf16(a_rows, b_rows, extents_of(extents), extents.size(0), out.data_ptr(),
                      dtype_of(out_dtype), cuda.stream());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_group_extents", TORCH_BOX(&group_extents));
  library.impl("_quantize_transposed", TORCH_BOX(&quantize_transposed_op));
  library.impl("_quantize_trainable", TORCH_BOX(&quantize_trainable));
  library.impl("_prescales", TORCH_BOX(&prescales_op));
  library.impl("_quantize_prescaled", TORCH_BOX(&quantize_prescaled_op));
  library.impl("_transpose_fp8", TORCH_BOX(&transpose_fp8_op));
  library.impl("_pad_columns", TORCH_BOX(&pad_columns_op));
  library.impl("_group_sums", TORCH_BOX(&group_sums));
  library.impl("_wgrad_gemm_bf16", TORCH_BOX(&wgrad_gemm_bf16));
}

}  // namespace g8::bindings
