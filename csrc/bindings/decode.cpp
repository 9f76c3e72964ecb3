#include "bindings/decode.h"

#include "runtime/few_tokens.h"
#include "runtime/one_token.h"

namespace g8::bindings {
namespace {

// `run` writes straight into `out` if `is_direct`, and otherwise into a tensor that is then copied there.
template <class Run>
Tensor write_result(const Tensor& x, const OptionalTensor& out, ScalarType out_dtype, bool is_direct,
                    Run run) {
  const Tensor result = is_direct ? *out : empty_dense(x, {x.size(0), x.size(1)}, out_dtype);
  run(decode::Result{result.data_ptr(), result.stride(0), dtype_of(out_dtype)});
  if (!out || is_direct) return result;
  Tensor target = *out;
  return torch::stable::copy_(target, result);
}

// `out` must not overlap the token, which a late block still reads.
Tensor run_one_token(const OneTokenLayer& kernel, const decode::Layer& layer, const Tensor& x,
                     const OptionalTensor& out, ScalarType out_dtype, const CudaCall& call) {
  const int64_t hidden = x.size(1);
  const auto address = [](const void* data) { return reinterpret_cast<intptr_t>(data); };
  const intptr_t gap = out ? address(out->data_ptr()) - address(layer.tokens.x.data) : 0;
  const bool is_direct =
      out && has_plain_rows(*out) &&
      (gap >= hidden * int64_t(x.element_size()) || -gap >= hidden * int64_t(out->element_size()));
  return write_result(x, out, out_dtype, is_direct, [&](const decode::Result& result) {
    kernel.run(layer, result.data, result.dtype, call.stream());
  });
}

Tensor run_few_tokens(const FewTokensLayer& kernels, const decode::Layer& layer, const Tensor& x,
                      const OptionalTensor& out, ScalarType out_dtype, const CudaCall& call) {
  const int slots = layer.picks.slots, hidden = layer.up.k, inner = layer.down.k;
  const Tensor scratch = empty_dense(x, {slots * (hidden + inner) + kernels.counters()}, ScalarType::Float);
  float* results = static_cast<float*>(scratch.data_ptr());
  float* gated = results + slots * hidden;
  return write_result(x, out, out_dtype, out && has_plain_rows(*out), [&](const decode::Result& result) {
    kernels.run(layer, {results, gated, reinterpret_cast<unsigned*>(gated + slots * inner)}, result,
                call.stream());
  });
}

}  // namespace

OptionalTensor run_decoding(const decode::Layer& layer, const Tensor& x, const OptionalTensor& out,
                            ScalarType out_dtype, const CudaCall& call) {
  if (x.size(0) == 1) {
    if (const auto kernel = OneTokenLayer::plan(layer, call.gpu(), x.get_device_index(), call.stream()))
      return run_one_token(*kernel, layer, x, out, out_dtype, call);
  }
  if (const auto kernels = FewTokensLayer::plan(layer, call.gpu()))
    return run_few_tokens(*kernels, layer, x, out, out_dtype, call);
  return std::nullopt;
}

}  // namespace g8::bindings
