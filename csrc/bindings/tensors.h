// Torch tensors, through the stable ABI, as the checks and the kernels want them.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "bindings/boxing.h"
#include "core/checks.h"
#include "kernels/quantize/quantize.h"
#include "runtime/device.h"

namespace g8::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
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
// The same in any format. `sizes` count elements.
Tensor empty_data(const Tensor& like, Sizes sizes, const Format& format);

// How the quantizers lay out the scales of a matrix, in a format whose blocks are one row high.
struct ScaleLayout {
  int64_t row_stride;
  int64_t k_stride;
  int64_t bytes;
};
ScaleLayout scale_layout(const Format& format, int64_t rows, int64_t columns);

// The scales of `data` in a format. Their strides must match the package's _formats/storage.py.
Tensor empty_scales(const Tensor& data, const Format& format);
OutputFactors view_row_scales(const Tensor& scale, bool in_blocks);

// The stride that steps through all but the last `dropped` dimensions as one, if there is one.
std::optional<int64_t> joint_stride(const Tensor& tensor, int dropped);
bool has_plain_rows(const Tensor& tensor);
// Plain rows that do not overlap, as an output needs.
bool has_separate_rows(const Tensor& tensor);

// These return the tensor itself if the kernels can read it, and otherwise a copy that they can.
Tensor as_contiguous(const Tensor& tensor);
OptionalTensor as_contiguous(const OptionalTensor& tensor);
Tensor with_joint_rows(const Tensor& tensor, int dropped);
Tensor with_plain_rows(const Tensor& tensor);
// Rows that start on a multiple of kVectorBytes. A weight's groups need not follow one another.
Tensor with_aligned_rows(const Tensor& tensor, bool is_weight);

GroupsView view_groups(Grouping grouping, int count, int rows, const OptionalTensor& offs,
                       const OptionalTensor& sizes = std::nullopt);

// These take every row of an `x` that has plain rows, with no cap on the maxima. The first two have no data
// or scale yet.
QuantizeArgs quantizer_args(InputView x, Dtype dtype, const Quantization& job);
QuantizeArgs quantizer_args(const Tensor& x, const Quantization& job);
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

}  // namespace g8::bindings
