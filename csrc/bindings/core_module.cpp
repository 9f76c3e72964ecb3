// grouped_fp8._core: the checks and the planner for Python. It needs neither torch's headers nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "core/checks.h"
#include "core/errors.h"

namespace py = pybind11;

namespace g8 {
namespace {

Dtype dtype_named(const std::string& name) {
  static const std::map<std::string, Dtype> kDtypes = {
      {"float8_e4m3fn", Dtype::kE4m3}, {"float8_e8m0fnu", Dtype::kE8m0}, {"bfloat16", Dtype::kBfloat16},
      {"float16", Dtype::kFloat16},    {"float32", Dtype::kFloat32},     {"uint8", Dtype::kUint8},
      {"int32", Dtype::kInt32},        {"int64", Dtype::kInt64}};
  const auto found = kDtypes.find(name);
  return found == kDtypes.end() ? Dtype::kOther : found->second;
}

// Sizes, dtype name and GPU index.
using Described = std::tuple<std::vector<int64_t>, std::string, int>;
using OptionalDescribed = std::optional<Described>;

TensorInfo info(const Described& tensor) {
  const auto& [sizes, dtype, device] = tensor;
  return {sizes.data(), static_cast<int>(sizes.size()), dtype_named(dtype), dtype.c_str(), device};
}

OptionalInfo info(const OptionalDescribed& tensor) { return tensor ? info(*tensor) : OptionalInfo{}; }

void bind_checks(py::module_& module) {
  module.def("check_gemm", [](const Described& a, const Described& b, const Described& a_scale,
                              const Described& b_scale, const OptionalDescribed& offs,
                              const OptionalDescribed& sizes, const OptionalDescribed& bias,
                              const OptionalDescribed& out, std::string_view recipe, bool fast_accum,
                              const std::string& out_dtype) {
    check_gemm({info(a), info(b), info(a_scale), info(b_scale), info(offs), info(sizes), info(bias),
                info(out), recipe, fast_accum, dtype_named(out_dtype), out_dtype.c_str()});
  });
  module.def("check_quantize",
             [](const Described& x, bool is_weight, std::string_view recipe, OptionalName activation,
                OptionalName rounding, bool fold, std::optional<double> amax_limit,
                const OptionalDescribed& amax_limit_tensor, const OptionalDescribed& offs,
                const OptionalDescribed& sizes) {
               check_quantize({info(x), is_weight, recipe, activation, rounding, fold, amax_limit,
                               info(amax_limit_tensor), info(offs), info(sizes)});
             });
  module.def("check_fold",
             [](const Described& data, const Described& scale) { check_fold(info(data), info(scale)); });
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
  module.attr("MAX_NOTED_COLUMNS") = g8::kMaxNotedColumns;
  g8::bind_checks(module);
  g8::bind_planning(module);
}
