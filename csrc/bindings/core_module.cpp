// grouped_fp8._core: the checks and the planner for Python. It needs neither torch's headers nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "core/checks.h"
#include "core/errors.h"

namespace py = pybind11;

namespace g8 {
namespace {

Dtype dtype_named(const std::string& name) {
  const auto found = std::find(std::begin(kDtypeNames), std::end(kDtypeNames), name);
  return found == std::end(kDtypeNames) ? Dtype::kOther : static_cast<Dtype>(found - kDtypeNames);
}

// Sizes, dtype name and GPU index.
using Described = std::tuple<std::vector<int64_t>, std::string, int>;
using OptionalDescribed = std::optional<Described>;

TensorInfo info(const Described& tensor) {
  const auto& [sizes, dtype, device] = tensor;
  return {sizes.data(), static_cast<int>(sizes.size()), dtype_named(dtype), dtype.c_str(), device};
}

OptionalInfo info(const OptionalDescribed& tensor) { return tensor ? info(*tensor) : OptionalInfo{}; }

// FORMATS maps a name to (element dtype, bits, scale dtype, granularity, block rows, block columns), and
// RECIPES a name to the names of its activations' and its weights' formats.
void bind_formats(py::module_& module) {
  constexpr const char* kGranularities[] = {"tensor", "matrix", "row", "block"};
  py::dict formats, recipes;
  for (const Format& format : kFormats) {
    formats[format.name] = py::make_tuple(name_of(format.element), format.bits, name_of(format.scale),
                                          kGranularities[static_cast<int>(format.granularity)],
                                          format.block_rows, format.block_columns);
  }
  for (const Recipe& recipe : kRecipes)
    recipes[recipe.name] = py::make_tuple(recipe.activations.name, recipe.weights.name);
  module.attr("FORMATS") = formats;
  module.attr("RECIPES") = recipes;
  module.attr("MIXED_RECIPE") = kMixedRecipe.name;
  module.attr("TRANSPOSED_RECIPE") = kTransposedRecipe.name;
}

void bind_checks(py::module_& module) {
  module.def("check_gemm", [](const Described& a, const Described& b, const Described& a_scale,
                              const Described& b_scale, const OptionalDescribed& offs,
                              const OptionalDescribed& sizes, const OptionalDescribed& bias,
                              const OptionalDescribed& out, const OptionalDescribed& row_weights,
                              std::string_view recipe, bool fast_accum, const std::string& out_dtype) {
    check_gemm({info(a), info(b), info(a_scale), info(b_scale), info(offs), info(sizes), info(bias),
                info(out), recipe, fast_accum, dtype_named(out_dtype), out_dtype.c_str(), info(row_weights)});
  });
  module.def("check_quantize",
             [](const Described& x, bool is_weight, std::string_view recipe, OptionalName activation,
                OptionalName rounding, bool fold, std::optional<double> amax_limit,
                const OptionalDescribed& amax_limit_tensor, const OptionalDescribed& offs,
                const OptionalDescribed& sizes, OptionalName gate, double alpha, std::optional<double> limit,
                double up_bias) {
               check_quantize({info(x),
                               is_weight,
                               recipe,
                               {activation, gate, alpha, limit, up_bias},
                               rounding,
                               fold,
                               amax_limit,
                               info(amax_limit_tensor),
                               info(offs),
                               info(sizes)});
             });
  module.def("check_fold",
             [](const Described& data, const Described& scale) { check_fold(info(data), info(scale)); });
  module.def("check_e2m1", [](const Described& data) { check_e2m1(info(data)); });
  module.def("check_repad",
             [](const Described& source, const Described& offs, int64_t alignment, int64_t rows, bool pad) {
               check_repad(info(source), info(offs), alignment, rows, pad);
             });
  module.def("check_reblock",
             [](const Described& source, const OptionalDescribed& offs, int64_t slabs, int64_t rows,
                int64_t columns) { check_reblock(info(source), info(offs), slabs, rows, columns); });
}

}  // namespace

void bind_planning(py::module_& module);

}  // namespace g8

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const g8::ArgumentError& wrong) {
      PyErr_SetString(PyExc_ValueError, wrong.what());
    }
  });
  module.attr("MAX_GROUPS") = g8::kMaxGroups;
  module.attr("MAX_AMAX_COLUMNS") = g8::kMaxAmaxColumns;
  module.def("note_portable_error", g8::note_portable_error);
  g8::bind_formats(module);
  g8::bind_checks(module);
  g8::bind_planning(module);
}
