// Turning the names and options that callers give into recipes, activations and problems. Each function
// throws ArgumentError.
#pragma once

#include <optional>
#include <string_view>

#include "core/activation.h"
#include "core/problem.h"

namespace g8 {

using OptionalName = std::optional<std::string_view>;

const Recipe& recipe_named(const char* function, std::string_view name);
// The same, or kMixedRecipe, or kTransposedRecipe.
const Recipe& gemm_recipe_named(const char* function, std::string_view name);
Scaling scaling_for(const char* function, const Recipe& recipe, bool fast_accum);

// Without `gate`, `name` is a whole activation's. With it, `name` is the function that the gate goes through.
struct ActivationOptions {
  OptionalName name;
  OptionalName gate;  // "halves" or "interleaved"
  double alpha = 1;
  std::optional<double> limit;
  double up_bias = 0;
};
Activation activation_named(const char* function, const ActivationOptions& options);

void check_mxfp4_columns(const char* function, int64_t k);
void check_problem(const char* function, int64_t m, int64_t n, int64_t k, int64_t groups);

// A call as users describe it: by a layout's name, and by the forward pass's sizes even for "wgrad".
Problem problem_named(const char* function, std::string_view layout, int64_t m, int64_t n, int64_t k,
                      int64_t groups, Scaling scaling);

}  // namespace g8
