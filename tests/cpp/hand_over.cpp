// Hands calls to a portable twin as the CUDA library does, but from the CPU. test_host.py builds this.
#include <torch/csrc/stable/tensor.h>

#include "bindings/boxing.h"

namespace g8::bindings {
using torch::stable::Tensor;

std::tuple<Tensor, Tensor> quantize_weight(const Tensor& w, const Name& recipe, const MaybeName& rounding) {
  return call_portable<Tensor, Tensor>("quantize_weight", w, recipe, rounding, false);
}

STABLE_TORCH_LIBRARY(hand_over, library) {
  library.def("quantize_weight(Tensor w, str recipe, str? rounding) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(hand_over, CPU, library) {
  library.impl("quantize_weight", TORCH_BOX(&quantize_weight));
}

}  // namespace g8::bindings
