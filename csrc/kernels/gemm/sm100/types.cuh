// The element types of CutlassArrays, which are CUTLASS's.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "kernels/gemm/sm100/cutlass_arrays.h"

namespace g8::sm100 {

using GroupShape = cute::Shape<int, int, int>;  // features, tokens, K
using OperandStride = cute::Stride<int64_t, cute::_1, cute::_0>;
using OutputStride = cute::Stride<cute::_1, int64_t, cute::_0>;
using BlockedScales = cutlass::detail::Sm1xxBlockScaledConfig<kMxBlock>;
using ScaleLayout = BlockedScales::LayoutSF;

}  // namespace g8::sm100
