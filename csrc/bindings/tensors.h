// Torch tensors, through the stable ABI, as the checks and the kernels want them.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "core/checks.h"
#include "kernels/quantize.h"
#include "runtime/device.h"

namespace g8::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalString = std::optional<std::string>;
using Sizes = std::vector<int64_t>;

Dtype dtype_of(ScalarType type);
const char* dtype_name(ScalarType type);
TensorInfo describe(const Tensor& tensor);
OptionalInfo describe(const OptionalTensor& tensor);

// All but the last `dropped` sizes, then `appended`.
Sizes leading_sizes(const Tensor& tensor, int dropped, std::initializer_list<int64_t> appended = {});

// An uninitialized tensor on `like`'s device, with its leading dimensions laid out as one run of rows.
Tensor empty_rows(const Tensor& like, const Sizes& sizes, ScalarType type, int64_t row_stride,
                  int64_t column_stride = 1);
Tensor empty_dense(const Tensor& like, const Sizes& sizes, ScalarType type);
// Rows padded to kVectorBytes.
Tensor empty_fp8(const Tensor& like, const Sizes& sizes);
// The scales of an activation's data.
Tensor empty_row_scales(const Tensor& data, Recipe recipe);
OutputFactors view_row_scales(const Tensor& scale, bool in_blocks);

// The stride that steps through all but the last `dropped` dimensions as one, if there is one.
std::optional<int64_t> joint_stride(const Tensor& tensor, int dropped);
bool has_plain_rows(const Tensor& tensor);

// These return the tensor itself if the kernels can read it, and otherwise a copy that they can.
Tensor with_joint_rows(const Tensor& tensor, int dropped);
Tensor with_plain_rows(const Tensor& tensor);
Tensor with_aligned_rows(const Tensor& fp8, bool is_weight);

GroupsView view_groups(Grouping grouping, int count, int rows, const OptionalTensor& offs,
                       const OptionalTensor& sizes = std::nullopt);

// `x` has plain rows. There is no cap on the maxima.
QuantizeArgs quantizer_args(const Tensor& x, const Quantization& job, const Tensor& data,
                            const Tensor& scale);

// The device and stream that one operator call runs on.
class CudaCall {
 public:
  explicit CudaCall(const Tensor& first);

  const Gpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return stream_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  const Gpu& gpu_;
  cudaStream_t stream_;
};

inline const Support& support(const Tensor& first) { return device_at(first.get_device_index()).support; }
inline bool has_kernels(const Tensor& first) { return support(first).has_kernels; }

template <class... Results, size_t... kIndex>
std::tuple<Results...> unbox([[maybe_unused]] const StableIValue* stack, std::index_sequence<kIndex...>) {
  return {torch::stable::detail::to<Results>(stack[kIndex])...};
}

// Hands a checked call to the operator's portable twin, for a GPU that has no kernels here.
template <class... Results, class... Args>
std::tuple<Results...> call_portable(const std::string& name, const Args&... args) {
  std::array<StableIValue, std::max(sizeof...(Args), sizeof...(Results))> stack{
      torch::stable::detail::from(args)...};
  const std::string twin = "grouped_fp8::_portable_" + name;
  if (torch_call_dispatcher(twin.c_str(), "", stack.data(), TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(name + ": the portable backend failed; torch has logged the cause");
  }
  return unbox<Results...>(stack.data(), std::index_sequence_for<Results...>{});
}

}  // namespace g8::bindings
