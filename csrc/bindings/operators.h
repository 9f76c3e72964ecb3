// The operators that others are composed of.
#pragma once

#include "bindings/tensors.h"

namespace g8::bindings {

using Quantized = std::tuple<Tensor, Tensor>;

Tensor grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& a_scale, const Tensor& b_scale,
                    const OptionalTensor& offs, const std::string& recipe, const OptionalTensor& sizes,
                    const OptionalTensor& bias, bool fast_accum, std::optional<ScalarType> out_dtype);

Quantized quantize(const Tensor& x, const std::string& recipe, const OptionalString& activation,
                   const OptionalString& rounding, bool fold, std::optional<double> amax_limit,
                   const OptionalTensor& amax_limit_tensor, const OptionalTensor& offs,
                   const OptionalTensor& sizes);

}  // namespace g8::bindings
