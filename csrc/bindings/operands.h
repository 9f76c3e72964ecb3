// What the GEMM operators share with the expert layer.
#pragma once

#include "bindings/tensors.h"
#include "runtime/gemm.h"

namespace g8::bindings {

// Puts a checked weight, its scales and its bias into `args`. Returns the data that those point to, which is
// a copy if the weight was not aligned.
[[nodiscard]] Tensor set_weights(GemmArgs& args, const Tensor& w, const Tensor& scale,
                                 const OptionalTensor& bias, const Gpu& gpu);

// Allocates any scratch on `like`'s device.
void run_gemm(const GroupedGemm& gemm, const GemmArgs& args, const Tensor& like, const CudaCall& call);

// The operator _quantize_gated.
std::tuple<Tensor, Tensor> quantize_gated(const Tensor& hidden, const OptionalTensor& offs,
                                          const OptionalTensor& sizes, const Name& activation,
                                          const MaybeName& gate, double alpha, std::optional<double> limit,
                                          double up_bias);

}  // namespace g8::bindings
