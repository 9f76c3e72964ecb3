// grouped_fp8._core: the checks and the planner for Python. It needs neither torch's headers nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "core/checks.h"
#include "core/errors.h"
#include "core/planner.h"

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

py::dict plan(int64_t m, int64_t n, int64_t k, int64_t groups, std::string_view recipe, bool fast_accum,
              const Gpu& gpu) {
  check_problem("plan", m, n, k, groups);
  const Scaling scaling = scaling_for("plan", recipe_named("plan", recipe), fast_accum);
  const Plan plan =
      make_plan({int(m), int(n), int(k), int(groups), Grouping::kOffsets, scaling}, gpu, current_overrides());
  const TileConfig& tile = kTiles[plan.tile];
  using namespace py::literals;
  return py::dict("name"_a = tile.name, "features"_a = tile.features, "tokens"_a = plan.schedule.token_limit,
                  "cluster"_a = tile.cluster, "stages"_a = plan.shared.stages, "blocks"_a = plan.blocks);
}

void bind_planner(py::module_& module) {
  py::class_<Gpu>(module, "Gpu").def(py::init<int, int, double>());
  module.def("named_gpu", named_gpu);
  module.def("check_plan",
             [](int64_t m, int64_t n, int64_t k, int64_t groups) { check_problem("plan", m, n, k, groups); });
  module.def("plan", plan);
  module.def("tile_names", [] {
    std::vector<std::string> names;
    for (const TileConfig& tile : kTiles) names.push_back(tile.name);
    return names;
  });
  module.def("overrides", [] {
    const Overrides overrides = current_overrides();
    return std::pair(overrides.tile ? OptionalName(kTiles[*overrides.tile].name) : std::nullopt,
                     overrides.sm_limit);
  });
  module.def("set_overrides", [](OptionalName config, int sm_limit) {
    set_overrides({config ? std::optional(tile_named(*config)) : std::nullopt, sm_limit});
  });
}

}  // namespace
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
  g8::bind_planner(module);
}
