// Picking the quantizer kernel for a format.
#pragma once

#include "core/planner.h"
#include "kernels/quantize/quantize.h"

namespace g8 {

// With `fold`, an MX result is folded to one scale a row.
void run_quantizer(const QuantizeArgs& args, FormatId format, bool fold, const Gpu& gpu, cudaStream_t stream);

}  // namespace g8
