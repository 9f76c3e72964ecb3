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

void check_range(const char* function, const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    refuse(function, name, " must be from ", least, " to ", most, ", got ", value);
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

  void typed(const char* name, const TensorInfo& tensor, Dtype dtype, const char* dtype_name) const {
    device(name, tensor);
    if (tensor.dtype != dtype) refuse(function_, name, " must be ", dtype_name, ", got ", tensor.dtype_name);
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

void check_scales(const Checker& check, const GemmCall& call, Recipe recipe) {
  const bool mx = recipe == Recipe::kMxfp8;
  const Dtype dtype = mx ? Dtype::kE8m0 : Dtype::kFloat32;
  const char* dtype_name = mx ? "float8_e8m0fnu" : "float32";
  check.typed("a_scale", call.a_scale, dtype, dtype_name);
  check.typed("b_scale", call.b_scale, dtype, dtype_name);

  const Shape a_rows = leading(call.a, 1), groups = leading(call.b, 2);
  const int64_t n = call.b.size(-2), blocks = ceil_div(call.b.size(-1), mx ? kMxBlock : kBlockwiseBlock);
  if (mx || recipe == Recipe::kBlockwise) {
    check.shaped("a_scale", call.a_scale, a_rows.then(blocks));
    const int64_t blocked_bytes = round_up(n, kBlockedRows) * round_up(blocks, kBlockedColumns);
    if (mx && groups.then(blocked_bytes).matches(call.b_scale)) return;
    check.shaped("b_scale", call.b_scale, groups.then(mx ? n : ceil_div(n, kBlockwiseBlock)).then(blocks));
    return;
  }
  const bool rowwise = recipe == Recipe::kRowwise;
  check.shaped("a_scale", call.a_scale, rowwise && call.a_scale.dims > 0 ? a_rows : Shape{});
  check.shaped("b_scale", call.b_scale, rowwise && !groups.matches(call.b_scale) ? groups.then(n) : groups);
}

Activation activation_named(const char* function, const OptionalName& name) {
  if (!name) return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  if (name == "relu2") return Activation::kRelu2;
  if (name == "gelu") return Activation::kGelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "swiglu") return Activation::kSwiglu;
  if (name == "geglu") return Activation::kGeglu;
  if (name == "gpt_oss") return Activation::kGptOss;
  refuse(function,
         "activation must be 'relu', 'relu2', 'gelu', 'silu', 'swiglu', 'geglu' or 'gpt_oss', got '", *name,
         "'");
}

void check_quantize_options(const char* function, const Checker& check, const QuantizeCall& call,
                            Recipe recipe) {
  const bool mx = recipe == Recipe::kMxfp8;
  if (!mx && (call.rounding || call.fold)) {
    refuse(function, call.fold ? "fold" : "rounding", " applies to mxfp8 only, got recipe '", call.recipe,
           "'");
  }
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
    check.typed("amax_limit_tensor", *call.amax_limit_tensor, Dtype::kFloat32, "float32");
    check.shaped("amax_limit_tensor", *call.amax_limit_tensor, Shape{});
  }
  if ((call.offs || call.sizes) && recipe != Recipe::kTensorwise) {
    refuse(function, "offs and sizes apply to tensorwise only, whose scale spans rows; got recipe '",
           call.recipe, "'");
  }
}

}  // namespace

Recipe recipe_named(const char* function, std::string_view name) {
  if (name == "rowwise") return Recipe::kRowwise;
  if (name == "tensorwise") return Recipe::kTensorwise;
  if (name == "blockwise") return Recipe::kBlockwise;
  if (name == "mxfp8") return Recipe::kMxfp8;
  refuse(function, "recipe must be 'tensorwise', 'rowwise', 'blockwise' or 'mxfp8', got '", name, "'");
}

Scaling scaling_for(const char* function, Recipe recipe, bool fast_accum) {
  if (recipe == Recipe::kTensorwise || recipe == Recipe::kRowwise) {
    return fast_accum ? Scaling::kRowFast : Scaling::kRowPrecise;
  }
  if (fast_accum) {
    refuse(function, "fast_accum needs tensorwise or rowwise scales, got '",
           recipe == Recipe::kMxfp8 ? "mxfp8'; fold the operands first" : "blockwise'");
  }
  return recipe == Recipe::kMxfp8 ? Scaling::kMx : Scaling::kBlock128;
}

void check_problem(const char* function, int64_t m, int64_t n, int64_t k, int64_t groups) {
  check_range(function, "the number of groups G", groups, 1, kMaxGroups);
  check_range(function, "M", m, 0, kMaxExtent);
  check_range(function, "N", n, 1, kMaxExtent);
  check_range(function, "K", k, 1, kMaxExtent);
}

Problem problem_named(const char* function, std::string_view layout, int64_t m, int64_t n, int64_t k,
                      int64_t groups, Scaling scaling) {
  check_problem(function, m, n, k, groups);
  const auto grouped = [&](Grouping grouping) {
    return Problem{int(m), int(n), int(k), int(groups), grouping, scaling};
  };
  if (layout == "stacked") return grouped(Grouping::kOffsets);
  if (layout == "masked") return grouped(Grouping::kMasked);
  if (layout == "dense" && groups != 1) refuse(function, "the dense layout has one group, got G = ", groups);
  if (layout == "batched" || layout == "dense") return grouped(Grouping::kUniform);
  if (layout != "wgrad") {
    refuse(function, "layout must be 'stacked', 'masked', 'batched', 'dense' or 'wgrad', got '", layout, "'");
  }
  check_range(function, "G times N", groups * n, 1, kMaxExtent);
  return gradient_problem(m, n, k, groups, scaling == Scaling::kRowFast ? Scaling::kRowPrecise : scaling);
}

Problem check_gemm(const GemmCall& call) {
  const char* function = "grouped_gemm";
  const TensorInfo &a = call.a, &b = call.b;
  const Checker check(function, "a", a);
  const Recipe recipe = recipe_named(function, call.recipe);
  check.typed("a", a, Dtype::kE4m3, "float8_e4m3fn");
  check.typed("b", b, Dtype::kE4m3, "float8_e4m3fn");
  if (a.dims != 2 && a.dims != 3) refuse(function, "a must be [M, K] or [G, C, K], got shape ", text(a));
  if (b.dims != 3 && (b.dims != 2 || a.dims != 2 || call.offs || call.sizes)) {
    refuse(function, "b must be [G, N, K], or [N, K] with a 2-D a and no groups, got shape ", text(b));
  }
  if (a.size(-1) != b.size(-1)) {
    refuse(function, "a and b must end in the same K, got shapes ", text(a), " and ", text(b));
  }
  const int64_t m = check.rows(a), n = b.size(-2), k = b.size(-1), groups = b.dims == 3 ? b.size(0) : 1;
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

  check_scales(check, call, recipe);
  if (call.bias) {
    check.device("bias", *call.bias);
    check.floating("bias", call.bias->dtype, call.bias->dtype_name);
    check.shaped("bias", *call.bias, leading(b, 1));
  }
  check.floating(call.out ? "out" : "out_dtype", call.out_dtype, call.out_dtype_name);
  if (call.out) {
    check.device("out", *call.out);
    check.shaped("out", *call.out, leading(a, 1).then(n));
  }
  return {int(m),   int(n),
          int(k),   int(groups),
          grouping, scaling_for(function, recipe, call.fast_accum),
          false,    call.out_dtype != Dtype::kBfloat16};
}

Quantization check_quantize(const QuantizeCall& call) {
  const char* function = call.is_weight ? "quantize_weight" : "quantize";
  const char* name = call.is_weight ? "w" : "x";
  const TensorInfo& x = call.x;
  const Checker check(function, name, x);
  const Recipe recipe = recipe_named(function, call.recipe);
  const Activation activation = activation_named(function, call.activation);
  check.floating(name, x.dtype, x.dtype_name);
  if (call.is_weight ? x.dims != 2 && x.dims != 3 : x.dims < 1) {
    refuse(function, name, " must be ", call.is_weight ? "[G, N, K] or [N, K]" : "[..., K]", ", got shape ",
           text(x));
  }
  if (x.size(-1) < 1) refuse(function, name, " needs a positive last size K, got shape ", text(x));
  if (is_gated(activation) && x.size(-1) % 2) {
    refuse(function, "activation '", *call.activation,
           "' halves x's last size, which must be even, got shape ", text(x));
  }
  check_quantize_options(function, check, call, recipe);

  const Grouping grouping = check.grouping(call.offs, call.sizes);
  int64_t groups = call.offs ? call.offs->size(0) : call.sizes ? call.sizes->size(0) : 1;
  if (call.is_weight) {
    groups = x.dims == 3 ? x.size(0) : 1;
    check_problem(function, 0, x.size(-2), x.size(-1), groups);
  }
  const int rows = check.rows(x), columns = x.size(-1) / (is_gated(activation) ? 2 : 1);
  return {recipe, activation, call.rounding == "floor", rows, columns, grouping, int(groups)};
}

void check_fold(const TensorInfo& data, const TensorInfo& scale) {
  const Checker check("fold", "data", data);
  check.typed("data", data, Dtype::kE4m3, "float8_e4m3fn");
  check.typed("scale", scale, Dtype::kE8m0, "float8_e8m0fnu");
  if (data.dims < 1 || data.size(-1) < 1) refuse("fold", "data must be [..., K], got shape ", text(data));
  check.rows(data);
  if (scale.dims != data.dims || !std::equal(data.sizes, data.sizes + data.dims - 1, scale.sizes) ||
      scale.size(-1) != ceil_div(data.size(-1), kMxBlock)) {
    refuse("fold", "scale needs one entry for each 32 of data's last size, got shapes ", text(scale), " and ",
           text(data));
  }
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
  check.typed("the scale", source, Dtype::kUint8, "viewed as uint8");
  check_range(function, "the result's rows", rows, 0, kMaxExtent);
  check_range(function, "the result's columns", columns, 0, kMaxExtent);
  check_range(function, "the number of groups G", slabs, 1, kMaxGroups);
  return offs ? check.group_list("offs", *offs) : slabs;
}

}  // namespace g8
