// The planner, the tuning table and the cost model, for grouped_fp8._core.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/checks.h"
#include "core/sm90/cost_model.h"
#include "core/sm90/variants.h"
#include "core/tuning.h"

namespace py = pybind11;

namespace g8 {
namespace {

using sm90::Costs;
using NamedChoice = std::pair<std::string, int>;

py::dict plan(const Problem& problem, const Gpu& gpu) {
  const Plan plan = make_plan(problem, gpu, current_overrides());
  const TileConfig& tile = kTiles[plan.tile];
  using namespace py::literals;
  return py::dict("name"_a = tile.name, "source"_a = plan.tuned ? "tuned" : "heuristic",
                  "features"_a = tile.features, "tokens"_a = plan.schedule.tile_tokens,
                  "cluster"_a = tile.cluster, "stages"_a = plan.shared.stages, "blocks"_a = plan.blocks);
}

void bind_choices(py::module_& module) {
  py::class_<Gpu>(module, "Gpu")
      .def(py::init([](const std::string& name, int sm_count, int shared_bytes, double bytes_per_cycle,
                       int capability) {
        return Gpu{name, sm_count, shared_bytes, bytes_per_cycle, support_for(capability).gemm};
      }))
      .def_readonly("name", &Gpu::name);
  py::class_<Problem>(module, "Problem")
      .def(py::init([](const char* function, std::string_view layout, int64_t m, int64_t n, int64_t k,
                       int64_t groups, std::string_view recipe, bool fast_accum) {
        const Scaling scaling = scaling_for(function, gemm_recipe_named(function, recipe), fast_accum);
        return problem_named(function, layout, m, n, k, groups, scaling);
      }))
      .def_readwrite("has_float_output", &Problem::has_float_output)
      .def_property(
          "gates", [](const Problem& problem) { return problem.epilogue == Epilogue::kGate; },
          [](Problem& problem, bool gates) { problem.epilogue = gates ? Epilogue::kGate : Epilogue::kStore; })
      .def("bucket_rows", bucket_rows)
      .def("accepts", [](const Problem& problem, std::string_view config, int tokens) {
        return is_valid({tile_named(config), tokens}, problem);
      });
  module.attr("GPU_NAMES") = std::vector<std::string>{"H100", "H200", "B200"};
  module.def("named_gpu", named_gpu);
  module.def("plan", plan);
  module.def("candidates", [](const Problem& problem, const Gpu& gpu) {
    std::vector<NamedChoice> choices;
    for (const Choice& choice : candidates(problem, gpu)) {
      choices.emplace_back(kTiles[choice.tile].name, choice.tokens);
    }
    return choices;
  });
  module.def("gates", [](const Problem& problem, const Gpu& gpu) {
    return sm90::gating_plan(problem, GateLayout::kHalves, make_plan(problem, gpu, {}), gpu, {}).has_value();
  });
  module.def("gathers", [](const Problem& problem, int tokens, const Gpu& gpu) {
    return sm90::gathering_plan(problem, tokens, make_plan(problem, gpu, {}), gpu, {}).has_value();
  });
  module.def(
      "tile_names",
      [](const Gpu* gpu, const Problem* problem) {
        std::vector<std::string> names;
        for (int id = 0; id < kTileCount; ++id) {
          const TileConfig& tile = kTiles[id];
          const bool serves =
              !problem || tile.architecture != Architecture::kSm90 || sm90::find_kernel(TileId(id), *problem);
          if ((!gpu || tile.architecture == gpu->architecture) && serves) names.push_back(tile.name);
        }
        return names;
      },
      py::arg("gpu") = nullptr, py::arg("problem") = nullptr);
}

void bind_support(py::module_& module) {
  module.attr("ARCHITECTURES") = built_architectures();
  module.def("backend", [](int capability) {
    const Support support = support_for(capability);
    const char* names[] = {"portable", "sm90", "sm100"};
    return std::pair(names[static_cast<int>(support.gemm)], support.is_missing);
  });
}

void bind_steering(py::module_& module) {
  module.def("overrides", [] {
    const Overrides overrides = current_overrides();
    return std::tuple(overrides.tile ? OptionalName(kTiles[*overrides.tile].name) : std::nullopt,
                      overrides.sm_limit, overrides.tokens);
  });
  module.def("set_overrides", [](OptionalName config, int sm_limit, int tokens) {
    set_overrides({config ? std::optional(tile_named(*config)) : std::nullopt, sm_limit, tokens});
  });
  module.def("set_tuning", [](const std::vector<std::tuple<std::string, Problem, std::string, int>>& rows) {
    std::vector<TunedEntry> entries;
    for (const auto& [gpu, problem, config, tokens] : rows) {
      entries.push_back({gpu, problem, {tile_named(config), tokens}});
    }
    set_tuning(entries);
  });
}

// For fitting the constants to measurements.
void bind_cost_model(py::module_& module) {
  py::class_<Costs> costs(module, "Costs");
  costs.def(py::init<>());
#define G8_COST(name, value) costs.def_readwrite(#name, &Costs::name);
#include "core/sm90/costs.def"
#undef G8_COST
  module.def(
      "candidate_cycles",
      [](const std::vector<Problem>& problems, const Gpu& gpu, const Costs& costs) {
        std::vector<double> cycles;
        for (const Problem& problem : problems) {
          const sm90::CostModel model(problem, gpu, gpu.sm_count, costs);
          for (const Choice& choice : candidates(problem, gpu))
            cycles.push_back(model.cycles(*sm90::find_kernel(choice.tile, problem), choice.tokens));
        }
        return cycles;
      },
      py::arg("problems"), py::arg("gpu"), py::arg("costs") = sm90::kFittedCosts);
}

}  // namespace

void bind_planning(py::module_& module) {
  bind_choices(module);
  bind_support(module);
  bind_steering(module);
  bind_cost_model(module);
}

}  // namespace g8
