#include "bindings/tensors.h"

#include <limits>

namespace g8::bindings {
namespace {

Tensor copied_into(Tensor target, const Tensor& source) {
  torch::stable::copy_(target, source);
  return target;
}

ScalarType scale_type(const Format& format) {
  return format.scale == Dtype::kE8m0 ? ScalarType::Float8_e8m0fnu : ScalarType::Float;
}

}  // namespace

Dtype dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Float8_e4m3fn: return Dtype::kE4m3;
    case ScalarType::Float8_e8m0fnu: return Dtype::kE8m0;
    case ScalarType::BFloat16: return Dtype::kBfloat16;
    case ScalarType::Half: return Dtype::kFloat16;
    case ScalarType::Float: return Dtype::kFloat32;
    case ScalarType::Byte: return Dtype::kUint8;
    case ScalarType::Int: return Dtype::kInt32;
    case ScalarType::Long: return Dtype::kInt64;
    default: return Dtype::kOther;
  }
}

// The names that Python users know, where ATen's differ by more than a capital.
const char* dtype_name(ScalarType type) {
  switch (type) {
    case ScalarType::Float8_e4m3fn: return "float8_e4m3fn";
    case ScalarType::Float8_e4m3fnuz: return "float8_e4m3fnuz";
    case ScalarType::Float8_e5m2: return "float8_e5m2";
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Half: return "float16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    case ScalarType::Byte: return "uint8";
    case ScalarType::Short: return "int16";
    case ScalarType::Int: return "int32";
    case ScalarType::Long: return "int64";
    default: return torch::headeronly::toString(type);
  }
}

TensorInfo describe(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const ScalarType type = tensor.scalar_type();
  return {sizes.data(), static_cast<int>(sizes.size()), dtype_of(type), dtype_name(type),
          tensor.is_cuda() ? tensor.get_device_index() : -1};
}

OptionalInfo describe(const OptionalTensor& tensor) { return tensor ? describe(*tensor) : OptionalInfo{}; }

Sizes leading_sizes(const Tensor& tensor, int dropped, std::initializer_list<int64_t> appended) {
  const auto all = tensor.sizes();
  Sizes sizes;
  sizes.reserve(all.size() + appended.size());
  sizes.insert(sizes.end(), all.begin(), all.end() - dropped);
  sizes.insert(sizes.end(), appended);
  return sizes;
}

Tensor empty_rows(const Tensor& like, const Sizes& sizes, ScalarType type, int64_t row_stride,
                  int64_t column_stride) {
  Sizes strides(sizes.size(), column_stride);
  for (int dim = static_cast<int>(sizes.size()) - 2; dim >= 0; --dim) {
    strides[dim] = row_stride;
    row_stride *= std::max<int64_t>(sizes[dim], 1);
  }
  const auto shim_type = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), shim_type,
                               aoti_torch_device_type_cuda(), like.get_device_index(),
                               &handle) != AOTI_TORCH_SUCCESS) {
    // Accelerate and others know a failed allocation by the words " out of memory."
    throw std::runtime_error("grouped_fp8: CUDA out of memory. Torch has logged why the allocation failed.");
  }
  return Tensor(handle);
}

Tensor empty_dense(const Tensor& like, const Sizes& sizes, ScalarType type) {
  return empty_rows(like, sizes, type, sizes.empty() ? 1 : std::max<int64_t>(sizes.back(), 1));
}

Tensor empty_data(const Tensor& like, Sizes sizes, const Format& format) {
  if (format.per_byte() == 1) return empty_fp8(like, sizes);
  sizes.back() /= format.per_byte();
  return empty_dense(like, sizes, ScalarType::Byte);
}

Tensor empty_fp8(const Tensor& like, const Sizes& sizes) {
  return empty_rows(like, sizes, ScalarType::Float8_e4m3fn, round_up(sizes.back(), kVectorBytes));
}

ScaleLayout scale_layout(const Format& format, int64_t rows, int64_t columns) {
  if (format.granularity == ScaleGranularity::kTensor) return {0, 0, sizeof(float)};
  if (format.granularity == ScaleGranularity::kRow) return {1, 0, rows * 4};
  // A stage's scales are one word of each row. Bytes lie along their row, and floats along their column.
  const int64_t blocks = ceil_div(columns, format.block_columns);
  if (format.scale == Dtype::kE8m0) return {round_up(blocks, 4), 1, rows * round_up(blocks, 4)};
  return {1, std::max<int64_t>(rows, 1), rows * blocks * 4};
}

Tensor empty_scales(const Tensor& data, const Format& format) {
  const ScalarType type = scale_type(format);
  switch (format.granularity) {
    case ScaleGranularity::kTensor: return empty_dense(data, {}, type);
    case ScaleGranularity::kMatrix: return empty_dense(data, leading_sizes(data, 2), type);
    case ScaleGranularity::kRow: return empty_dense(data, leading_sizes(data, 1), type);
    case ScaleGranularity::kBlock: break;
  }
  const int64_t columns = data.sizes().back() * format.per_byte(),
                across = ceil_div(columns, format.block_columns);
  if (format.id == FormatId::kMxfp4) return empty_dense(data, leading_sizes(data, 1, {across}), type);
  if (format.block_rows > 1) {
    const int64_t down = ceil_div(data.size(data.dim() - 2), format.block_rows);
    return empty_dense(data, leading_sizes(data, 2, {down, across}), type);
  }
  const ScaleLayout layout = scale_layout(format, data.numel() / columns, columns);
  return empty_rows(data, leading_sizes(data, 1, {across}), type, layout.row_stride, layout.k_stride);
}

OutputFactors view_row_scales(const Tensor& scale, bool in_blocks) {
  return {scale.data_ptr(), 0, *joint_stride(scale, in_blocks), in_blocks ? scale.strides().back() : 0};
}

std::optional<int64_t> joint_stride(const Tensor& tensor, int dropped) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t stride = 0, rows = 1;
  for (int dim = static_cast<int>(sizes.size()) - dropped - 1; dim >= 0; --dim) {
    if (sizes[dim] == 0) return 0;
    if (sizes[dim] == 1) continue;
    if (rows == 1) stride = strides[dim];
    if (strides[dim] != stride * rows) return std::nullopt;
    rows *= sizes[dim];
  }
  return stride;
}

bool has_plain_rows(const Tensor& tensor) {
  return (tensor.strides().back() == 1 || tensor.sizes().back() == 1) && joint_stride(tensor, 1);
}

bool has_separate_rows(const Tensor& tensor) {
  const int64_t columns = tensor.sizes().back();
  return has_plain_rows(tensor) && (tensor.numel() <= columns || *joint_stride(tensor, 1) >= columns);
}

// Torch's own would hide a failed allocation behind a message about the dispatcher.
Tensor as_contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  return copied_into(empty_dense(tensor, leading_sizes(tensor, 0), tensor.scalar_type()), tensor);
}

OptionalTensor as_contiguous(const OptionalTensor& tensor) {
  return tensor ? as_contiguous(*tensor) : OptionalTensor{};
}

Tensor with_joint_rows(const Tensor& tensor, int dropped) {
  return joint_stride(tensor, dropped) ? tensor : as_contiguous(tensor);
}

Tensor with_plain_rows(const Tensor& tensor) {
  return has_plain_rows(tensor) ? tensor : as_contiguous(tensor);
}

Tensor with_aligned_rows(const Tensor& tensor, bool is_weight) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t vector = kVectorBytes / tensor.element_size();
  bool usable = is_aligned(tensor.data_ptr(), 0) && (strides.back() == 1 || sizes.back() == 1) &&
                (is_weight || joint_stride(tensor, 1));
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    usable = usable && (sizes[dim] <= 1 || (strides[dim] > 0 && strides[dim] % vector == 0));
  }
  if (usable) return tensor;
  return copied_into(
      empty_rows(tensor, leading_sizes(tensor, 0), tensor.scalar_type(), round_up(sizes.back(), vector)),
      tensor);
}

GroupsView view_groups(Grouping grouping, int count, int rows, const OptionalTensor& offs,
                       const OptionalTensor& sizes) {
  const OptionalTensor& list = offs ? offs : sizes;
  if (!list) return {grouping, count, rows};
  return {grouping, count, rows, list->data_ptr(), list->stride(0), list->scalar_type() == ScalarType::Long};
}

QuantizeArgs quantizer_args(InputView x, Dtype dtype, const Quantization& job) {
  QuantizeArgs args{};
  args.x = x;
  args.dtype = dtype;
  args.groups = {Grouping::kUniform, 1, job.rows};
  args.columns = job.columns;
  args.activation = job.activation;
  args.amax_limit = std::numeric_limits<float>::infinity();
  args.floor = job.floor;
  return args;
}

QuantizeArgs quantizer_args(const Tensor& x, const Quantization& job) {
  return quantizer_args({x.data_ptr(), *joint_stride(x, 1)}, dtype_of(x.scalar_type()), job);
}

QuantizeArgs quantizer_args(const Tensor& x, const Quantization& job, const Tensor& data,
                            const Tensor& scale) {
  QuantizeArgs args = quantizer_args(x, job);
  args.data = {data.data_ptr(), round_up(job.columns / job.format.per_byte(), kVectorBytes)};
  // Only scales that go by row are found through strides.
  const Format& format = job.result_format();
  args.scale =
      format.block_rows == 1 ? view_row_scales(scale, format.has_blocks()) : OutputFactors{scale.data_ptr()};
  return args;
}

CudaCall::CudaCall(const Tensor& first)
    : guard_(first.get_device_index()), gpu_(device_at(first.get_device_index()).gpu) {
  bind_context(first.get_device_index());
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream));
  stream_ = static_cast<cudaStream_t>(stream);
}

}  // namespace g8::bindings
