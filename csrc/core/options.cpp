#include "core/options.h"

#include <cmath>
#include <iterator>
#include <string>

#include "core/errors.h"

namespace g8 {
namespace {

// The entry that has `name`.
template <class Entry, size_t kCount>
const Entry& find_named(const char* function, const char* argument, const Entry (&entries)[kCount],
                        std::string_view name) {
  for (const Entry& entry : entries) {
    if (name == entry.name) return entry;
  }
  std::string known;
  for (size_t i = 0; i < kCount; ++i)
    known += std::string(i == 0 ? "'" : i + 1 < kCount ? ", '" : " or '") + entries[i].name + "'";
  refuse(function, argument, " must be ", known, ", got '", name, "'");
}

template <class Value>
struct Named {
  const char* name;
  Value value;
};

using Function = ActivationFunction;

constexpr Named<Activation> kActivations[] = {
    {"relu", {Function::kRelu}},
    {"relu2", {Function::kRelu2}},
    {"gelu", {Function::kGelu}},
    {"silu", {Function::kSilu}},
    {"swiglu", {Function::kSilu, GateLayout::kHalves}},
    {"geglu", {Function::kGelu, GateLayout::kHalves}},
    {"gpt_oss", {Function::kSilu, GateLayout::kInterleaved, 1.702f, 7.0f, 1.0f}},
};

constexpr Named<Function> kGateFunctions[] = {{"silu", Function::kSilu},
                                              {"gelu", Function::kGelu},
                                              {"gelu_tanh", Function::kGeluTanh},
                                              {"relu", Function::kRelu}};

constexpr Named<GateLayout> kGateLayouts[] = {{"halves", GateLayout::kHalves},
                                              {"interleaved", GateLayout::kInterleaved}};

}  // namespace

const Recipe& recipe_named(const char* function, std::string_view name) {
  return find_named(function, "recipe", kRecipes, name);
}

const Recipe& gemm_recipe_named(const char* function, std::string_view name) {
  for (const Recipe* recipe : {&kMixedRecipe, &kTransposedRecipe}) {
    if (name == recipe->name) return *recipe;
  }
  return recipe_named(function, name);
}

Scaling scaling_for(const char* function, const Recipe& recipe, bool fast_accum) {
  if (!fast_accum || recipe.scaling == Scaling::kMixed || recipe.scaling == Scaling::kTransposed)
    return recipe.scaling;
  if (recipe.scaling == Scaling::kRowPrecise) return Scaling::kRowFast;
  refuse(function, "fast_accum needs tensorwise or rowwise scales, got '", recipe.name,
         recipe.scaling == Scaling::kMx ? "'; fold the operands first" : "'");
}

Activation activation_named(const char* function, const ActivationOptions& options) {
  if (!options.gate) {
    if (options.alpha != 1 || options.limit || options.up_bias != 0)
      refuse(function, "alpha, limit and up_bias need gate to be 'halves' or 'interleaved', got None");
    return options.name ? find_named(function, "activation", kActivations, *options.name).value
                        : Activation{};
  }
  Activation activation{
      find_named(function, "a gate's activation", kGateFunctions, options.name.value_or("")).value,
      find_named(function, "gate", kGateLayouts, *options.gate).value};
  if (!std::isfinite(options.alpha) || !std::isfinite(options.up_bias))
    refuse(function, "alpha and up_bias must be finite, got ", options.alpha, " and ", options.up_bias);
  if (options.alpha != 1 && activation.function != Function::kSilu)
    refuse(function, "alpha applies to 'silu' only, got '", *options.name, "'");
  if (options.limit && !(*options.limit > 0))
    refuse(function, "limit must be positive, got ", *options.limit);
  activation.alpha = options.alpha;
  activation.limit = options.limit.value_or(activation.limit);
  activation.up_bias = options.up_bias;
  return activation;
}

void check_problem(const char* function, int64_t m, int64_t n, int64_t k, int64_t groups) {
  check_range(function, "the number of groups G", groups, 1, kMaxGroups);
  check_range(function, "M", m, 0, kMaxExtent);
  check_range(function, "N", n, 1, kMaxExtent);
  check_range(function, "K", k, 1, kMaxExtent);
}

void check_mxfp4_columns(const char* function, int64_t k) {
  if (k % kMxBlock) refuse(function, "mxfp4 needs K to be a multiple of ", kMxBlock, ", got ", k);
}

Problem problem_named(const char* function, std::string_view layout, int64_t m, int64_t n, int64_t k,
                      int64_t groups, Scaling scaling) {
  check_problem(function, m, n, k, groups);
  if (scaling == Scaling::kMxfp4) {
    check_mxfp4_columns(function, k);
    if (layout == "wgrad") refuse(function, "layout 'wgrad' needs trainable weights, got recipe 'mxfp4'");
  }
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
  return wgrad_problem(m, n, k, groups, scaling == Scaling::kRowFast ? Scaling::kRowPrecise : scaling);
}

}  // namespace g8
