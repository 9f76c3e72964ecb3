// The expert layer on Hopper's kernels for one token and for a few.
#pragma once

#include "bindings/tensors.h"
#include "kernels/moe/decode/layer.h"

namespace g8::bindings {

// Gives the result, which is `out` if there is one; or nothing if the five kernels must run.
OptionalTensor run_decoding(const decode::Layer& layer, const Tensor& x, const OptionalTensor& out,
                            ScalarType out_dtype, const CudaCall& call);

}  // namespace g8::bindings
