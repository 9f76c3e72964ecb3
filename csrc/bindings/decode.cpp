#include "bindings/decode.h"

#include "bindings/routing.h"
#include "runtime/few_tokens.h"
#include "runtime/one_token.h"

namespace g8::bindings {
namespace {

// Writes straight into `out`, unless that is strided or might overlap the token, which a late block still
// reads.
Tensor run_one_token(const OneTokenLayer& kernel, const decode::Layer& layer, const Tensor& x,
                     const OptionalTensor& out, ScalarType out_dtype, const CudaCall& call) {
  const int64_t hidden = x.size(1);
  const auto address = [](const void* data) { return reinterpret_cast<intptr_t>(data); };
  const intptr_t gap = out ? address(out->data_ptr()) - address(layer.tokens.x.data) : 0;
  const bool is_direct =
      out && has_plain_rows(*out) &&
      (gap >= hidden * int64_t(x.element_size()) || -gap >= hidden * int64_t(out->element_size()));
  const Tensor result = is_direct ? *out : empty_dense(x, {1, hidden}, out_dtype);
  kernel.run(layer, result.data_ptr(), dtype_of(out_dtype), call.stream());
  if (!out || is_direct) return result;
  Tensor target = *out;
  return torch::stable::copy_(target, result);
}

Tensor run_few_tokens(const FewTokensLayer& kernels, const decode::Layer& layer, const Tensor& x,
                      const Tensor& weights, const OptionalTensor& out, ScalarType out_dtype,
                      const CudaCall& call) {
  const int count = x.size(0), slots = layer.picks.slots, hidden = layer.up.k, inner = layer.down.k;
  const Tensor scratch = empty_dense(x, {slots, hidden + inner + 1}, ScalarType::Float);
  float* results = static_cast<float*>(scratch.data_ptr());
  float* gated = results + slots * hidden;
  int* row_of_slot = reinterpret_cast<int*>(gated + slots * inner);
  kernels.run(layer, {row_of_slot, gated, results}, call.stream());

  const bool is_weighted = layer.weight_input || layer.gemm_dtype == Dtype::kFloat16;
  const Tensor result = out ? *out : empty_dense(x, {count, hidden}, out_dtype);
  gather_sum_into(result,
                  {{results, hidden}, layer.gemm_dtype, hidden, row_of_slot, count, slots / count, true},
                  is_weighted ? OptionalTensor() : weights, call);
  return result;
}

}  // namespace

OptionalTensor run_decoding(const decode::Layer& layer, const Tensor& x, const Tensor& weights,
                            const OptionalTensor& out, ScalarType out_dtype, const CudaCall& call) {
  if (x.size(0) == 1) {
    if (const auto kernel = OneTokenLayer::plan(layer, call.gpu(), x.get_device_index(), call.stream()))
      return run_one_token(*kernel, layer, x, out, out_dtype, call);
  }
  if (const auto kernels = FewTokensLayer::plan(layer, call.gpu()))
    return run_few_tokens(*kernels, layer, x, weights, out, out_dtype, call);
  return std::nullopt;
}

}  // namespace g8::bindings
