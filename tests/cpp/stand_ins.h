// Kernels that take the place of Blackwell's on a Hopper GPU.
#pragma once

#include "kernels/gemm/sm100/cutlass_arrays.h"

namespace g8::test {

// Rowwise, with float32 sums.
CutlassKernel cutlass_on_hopper();

CutlassKernel plain_stand_in(bool is_mx, bool has_float_output);

}  // namespace g8::test
