#include "core/checks.h"

#include <algorithm>
#include <string>

#include "core/blocked_layout.h"
#include "core/errors.h"

namespace g8 {
namespace {

struct Shape {
  int64_t sizes[3];
  int dims = 0;

  Shape then(int64_t size) const {
    Shape longer = *this;
    longer.sizes[longer.dims++] = size;
    return longer;
  }
  bool matches(const TensorInfo& tensor) const {
    return std::equal(sizes, sizes + dims, tensor.sizes, tensor.sizes + tensor.dims);
  }
};

Shape leading(const TensorInfo& tensor, int dropped) {
  Shape shape{};
  for (int dim = 0; dim < tensor.dims - dropped; ++dim) shape = shape.then(tensor.size(dim));
  return shape;
}

template <class Sized>
std::string text(const Sized& shape) {
  std::string result = "[";
  for (int dim = 0; dim < shape.dims; ++dim) result += (dim ? ", " : "") + std::to_string(shape.sizes[dim]);
  return result + "]";
}

std::string device_text(const TensorInfo& tensor) {
  return tensor.device < 0 ? "cpu" : "cuda:" + std::to_string(tensor.device);
}

bool is_float(Dtype dtype) {
  return dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16 || dtype == Dtype::kFloat32;
}

// The rules that recur, for one call whose tensors must share the device of its first.
class Checker {
 public:
  Checker(const char* function, const char* first_name, const TensorInfo& first)
      : function_(function), first_name_(first_name), first_(first) {}

  void device(const char* name, const TensorInfo& tensor) const {
    if (tensor.device == first_.device) return;
    refuse(function_, name, " must be on ", first_name_, "'s device (", device_text(first_), "), got ",
           device_text(tensor));
  }

  void typed(const char* name, const TensorInfo& tensor, Dtype dtype) const {
    device(name, tensor);
    if (tensor.dtype != dtype)
      refuse(function_, name, " must be ", name_of(dtype), ", got ", tensor.dtype_name);
  }

  void floating(const char* name, Dtype dtype, const char* dtype_name) const {
    if (!is_float(dtype)) refuse(function_, name, " must be bfloat16, float16 or float32, got ", dtype_name);
  }

  void shaped(const char* name, const TensorInfo& tensor, const Shape& shape) const {
    if (!shape.matches(tensor))
      refuse(function_, name, " must have shape ", text(shape), ", got ", text(tensor));
  }

  int group_list(const char* name, const TensorInfo& list) const {
    device(name, list);
    if (list.dtype != Dtype::kInt32 && list.dtype != Dtype::kInt64) {
      refuse(function_, name, " must be int32 or int64, got ", list.dtype_name);
    }
    if (list.dims != 1 || list.size(0) < 1 || list.size(0) > kMaxGroups) {
      refuse(function_, name, " must be 1-D with one entry for each of 1 to ", kMaxGroups,
             " groups, got shape ", text(list));
    }
    return list.size(0);
  }

  // How offs or sizes divide the first tensor's rows.
  Grouping grouping(const OptionalInfo& offs, const OptionalInfo& sizes) const {
    if (offs && sizes) refuse(function_, "pass offs or sizes, not both");
    if (!offs && !sizes) return Grouping::kUniform;
    const int groups = offs ? group_list("offs", *offs) : group_list("sizes", *sizes);
    if (first_.dims == 2) return offs ? Grouping::kOffsets : Grouping::kSizes;
    if (offs || first_.dims != 3) {
      refuse(function_, offs ? "offs" : "sizes", " needs ", first_name_, " as [M, K]",
             offs ? "" : " or [G, C, K]", ", got shape ", text(first_),
             offs ? "; a [G, C, K] tensor takes sizes" : "");
    }
    if (groups != first_.size(0)) {
      refuse(function_, "sizes needs one size per group (", first_.size(0), "), got ", groups);
    }
    return Grouping::kMasked;
  }

  // The product of all sizes but the last.
  int rows(const TensorInfo& tensor) const {
    int64_t rows = 1;
    for (int dim = 0; dim < tensor.dims - 1; ++dim) rows *= tensor.size(dim);
    if (rows > kMaxExtent || tensor.size(-1) > kMaxExtent) {
      refuse(function_, first_name_, " may have at most ", kMaxExtent, " rows and columns, got shape ",
             text(tensor));
    }
    return rows;
  }

  void matrix(const TensorInfo& tensor) const {
    if (tensor.dims != 2) refuse(function_, first_name_, " must be 2-D, got shape ", text(tensor));
    rows(tensor);
  }

 private:
  const char* function_;
  const char* first_name_;
  const TensorInfo& first_;
};

// The scales of `data` in a format, where `data` is [..., rows, K].
Shape scale_shape(const TensorInfo& data, const Format& format) {
  switch (format.granularity) {
    case ScaleGranularity::kTensor: return {};
    case ScaleGranularity::kMatrix: return leading(data, 2);
    case ScaleGranularity::kRow: return leading(data, 1);
    case ScaleGranularity::kBlock:
      return leading(data, 2)
          .then(ceil_div(data.size(-2), format.block_rows))
          .then(ceil_div(data.size(-1) * format.per_byte(), format.block_columns));
  }
  throw std::logic_error("grouped_fp8: unknown scale granularity");
}

void check_scale(const Checker& check, const char* name, const TensorInfo& scale, const TensorInfo& data,
                 const Recipe& recipe, bool is_weight) {
  const Format& format = recipe.format(is_weight);
  check.typed(name, scale, format.scale);
  // Either operand of a rowwise product may be tensorwise.
  const Format& tensorwise = recipe_of(RecipeId::kTensorwise).format(is_weight);
  if (format.granularity == ScaleGranularity::kRow && scale_shape(data, tensorwise).matches(scale)) return;
  if (is_weight && format.id == FormatId::kMxfp8) {
    const int64_t blocked_bytes = round_up(data.size(-2), kBlockedRows) *
                                  round_up(ceil_div(data.size(-1), format.block_columns), kBlockedColumns);
    if (leading(data, 2).then(blocked_bytes).matches(scale)) return;
  }
  check.shaped(name, scale, scale_shape(data, format));
}

void check_quantize_options(const char* function, const Checker& check, const QuantizeCall& call,
                            const Recipe& recipe) {
  const Format& format = recipe.format(call.is_weight);
  const bool mx = format.scale == Dtype::kE8m0;
  if (call.fold && format.id != FormatId::kMxfp8)
    refuse(function, "fold applies to mxfp8 only, got recipe '", call.recipe, "'");
  // Under mxfp4 it concerns the weights, and activations pass it by.
  if (call.rounding && recipe.weights.scale != Dtype::kE8m0)
    refuse(function, "rounding applies to mxfp8 and mxfp4 only, got recipe '", call.recipe, "'");
  if (call.rounding && call.rounding != "rceil" && call.rounding != "floor") {
    refuse(function, "rounding must be 'rceil' or 'floor', got '", *call.rounding, "'");
  }
  if (mx && (call.amax_limit || call.amax_limit_tensor)) {
    refuse(function, "amax_limit applies to recipes with float32 scales, got recipe 'mxfp8'");
  }
  if (call.amax_limit && !(*call.amax_limit > 0)) {
    refuse(function, "amax_limit must be positive, got ", *call.amax_limit);
  }
  if (call.amax_limit_tensor) {
    check.typed("amax_limit_tensor", *call.amax_limit_tensor, Dtype::kFloat32);
    check.shaped("amax_limit_tensor", *call.amax_limit_tensor, Shape{});
  }
}

}  // namespace

Problem check_gemm(const GemmCall& call) {
  const char* function = "grouped_gemm";
  const TensorInfo &a = call.a, &b = call.b;
  const Checker check(function, "a", a);
  const Recipe& recipe = gemm_recipe_named(function, call.recipe);
  check.typed("a", a, recipe.activations.element);
  check.typed("b", b, recipe.weights.element);
  if (a.dims != 2 && a.dims != 3) refuse(function, "a must be [M, K] or [G, C, K], got shape ", text(a));
  if (b.dims != 3 && (b.dims != 2 || a.dims != 2 || call.offs || call.sizes)) {
    refuse(function, "b must be [G, N, K], or [N, K] with a 2-D a and no groups, got shape ", text(b));
  }
  const bool is_packed = recipe.weights.per_byte() > 1;
  if (a.size(-1) != b.size(-1) * recipe.weights.per_byte()) {
    refuse(function, "a and b must end in ", is_packed ? "K and K / 2" : "the same K", ", got shapes ",
           text(a), " and ", text(b));
  }
  if (is_packed) check_mxfp4_columns(function, a.size(-1));
  const int64_t m = check.rows(a), n = b.size(-2), k = a.size(-1), groups = b.dims == 3 ? b.size(0) : 1;
  check_problem(function, m, n, k, groups);

  const Grouping grouping = check.grouping(call.offs, call.sizes);
  if (a.dims == 3 && a.size(0) != groups) {
    refuse(function, "a needs one slab per group (", groups, "), got shape ", text(a));
  }
  if (grouping == Grouping::kUniform && a.dims < b.dims) {
    refuse(function, "a as [M, K] with b as [G, N, K] needs offs or sizes, got neither");
  }
  if (call.offs && call.offs->size(0) != groups) {
    refuse(function, "offs needs one end offset per group (", groups, "), got ", call.offs->size(0),
           call.offs->size(0) == groups + 1 ? "; if it starts with 0, pass offs[1:]" : "");
  }
  if (call.sizes) check.shaped("sizes", *call.sizes, leading(b, 2));

  check_scale(check, "a_scale", call.a_scale, a, recipe, false);
  check_scale(check, "b_scale", call.b_scale, b, recipe, true);
  if (call.bias) {
    check.device("bias", *call.bias);
    check.floating("bias", call.bias->dtype, call.bias->dtype_name);
    check.shaped("bias", *call.bias, leading(b, 1));
  }
  if (call.row_weights) {
    check.typed("row_weights", *call.row_weights, Dtype::kFloat32);
    check.shaped("row_weights", *call.row_weights, leading(a, 1));
  }
  check.floating(call.out ? "out" : "out_dtype", call.out_dtype, call.out_dtype_name);
  if (call.out) {
    check.device("out", *call.out);
    check.shaped("out", *call.out, leading(a, 1).then(n));
  }
  Problem problem{int(m),      int(n),   int(k),
                  int(groups), grouping, scaling_for(function, recipe, call.fast_accum)};
  problem.has_float_output = call.out_dtype != Dtype::kBfloat16;
  problem.has_row_weights = call.row_weights.has_value();
  return problem;
}

Problem check_layer_gemm(const LayerGemmCall& call) {
  const auto info = [&](const Shape& shape, Dtype dtype) {
    return TensorInfo{shape.sizes, shape.dims, dtype, name_of(dtype), call.device};
  };
  const Shape a = Shape{}.then(call.rows).then(call.k), offs = Shape{}.then(call.w.dims ? call.w.size(0) : 0);
  const Shape a_scale = scale_shape(info(a, call.format.element), call.format);
  return check_gemm({info(a, call.format.element), call.w, info(a_scale, call.format.scale), call.w_scale,
                     info(offs, Dtype::kInt32), std::nullopt, call.bias, std::nullopt, call.recipe.name,
                     call.fast_accum, call.out_dtype, call.out_dtype_name});
}

Quantization check_quantize(const QuantizeCall& call) {
  const char* function = call.is_weight ? "quantize_weight" : "quantize";
  const char* name = call.is_weight ? "w" : "x";
  const TensorInfo& x = call.x;
  const Checker check(function, name, x);
  const Recipe& recipe = recipe_named(function, call.recipe);
  const Activation activation = activation_named(function, call.activation);
  const Format& format = recipe.format(call.is_weight);
  check.floating(name, x.dtype, x.dtype_name);
  if (call.is_weight ? x.dims != 2 && x.dims != 3 : x.dims < 1) {
    refuse(function, name, " must be ", call.is_weight ? "[G, N, K] or [N, K]" : "[..., K]", ", got shape ",
           text(x));
  }
  if (x.size(-1) < 1) refuse(function, name, " needs a positive last size K, got shape ", text(x));
  if (activation.is_gated() && x.size(-1) % 2) {
    refuse(function, "activation '", *call.activation.name,
           "' halves x's last size, which must be even, got shape ", text(x));
  }
  check_quantize_options(function, check, call, recipe);
  if (format.id == FormatId::kMxfp4) check_mxfp4_columns(function, x.size(-1));

  const Grouping grouping = check.grouping(call.offs, call.sizes);
  int64_t groups = call.offs ? call.offs->size(0) : call.sizes ? call.sizes->size(0) : 1;
  if (call.is_weight) {
    groups = x.dims == 3 ? x.size(0) : 1;
    check_problem(function, 0, x.size(-2), x.size(-1), groups);
  }
  const int rows = check.rows(x), columns = x.size(-1) / (activation.is_gated() ? 2 : 1);
  return {format, call.fold, activation, call.rounding == "floor", rows, columns, grouping, int(groups)};
}

void check_fold(const TensorInfo& data, const TensorInfo& scale) {
  const Checker check("fold", "data", data);
  check.typed("data", data, Dtype::kE4m3);
  check.typed("scale", scale, Dtype::kE8m0);
  if (data.dims < 1 || data.size(-1) < 1) refuse("fold", "data must be [..., K], got shape ", text(data));
  check.rows(data);
  if (scale.dims != data.dims || !std::equal(data.sizes, data.sizes + data.dims - 1, scale.sizes) ||
      scale.size(-1) != ceil_div(data.size(-1), kMxBlock)) {
    refuse("fold", "scale needs one entry for each 32 of data's last size, got shapes ", text(scale), " and ",
           text(data));
  }
}

void check_e2m1(const TensorInfo& data) {
  const char* function = "_widen_e2m1";
  const Checker check(function, "data", data);
  check.typed("data", data, Dtype::kUint8);
  if (data.dims < 1) refuse(function, "data must be [..., K / 2], got shape ", text(data));
  check_problem(function, check.rows(data), 1, 2 * data.size(-1), 1);
  check_mxfp4_columns(function, 2 * data.size(-1));
}

int check_repad(const TensorInfo& source, const TensorInfo& offs, int64_t alignment, int64_t rows, bool pad) {
  const char* function = pad ? "pad_groups" : "unpad_groups";
  const Checker check(function, pad ? "x" : "padded", source);
  check.matrix(source);
  check_range(function, "the result's rows", rows, 0, kMaxExtent);
  check_range(function, "alignment", alignment, 1, kMaxExtent);
  return check.group_list("offs", offs);
}

int check_reblock(const TensorInfo& source, const OptionalInfo& offs, int64_t slabs, int64_t rows,
                  int64_t columns) {
  const char* function = "to_blocked or from_blocked";
  const Checker check(function, "the scale", source);
  check.matrix(source);
  check.typed("the scale", source, Dtype::kUint8);
  check_range(function, "the result's rows", rows, 0, kMaxExtent);
  check_range(function, "the result's columns", columns, 0, kMaxExtent);
  check_range(function, "the number of groups G", slabs, 1, kMaxGroups);
  return offs ? check.group_list("offs", *offs) : slabs;
}

}  // namespace g8
