#include "bindings/tensors.h"

#include <limits>

namespace g8::bindings {
namespace {

Tensor copied_into(Tensor target, const Tensor& source) {
  torch::stable::copy_(target, source);
  return target;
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
    throw std::runtime_error(
        "grouped_fp8: CUDA out of memory, or another allocation failure that torch has logged");
  }
  return Tensor(handle);
}

Tensor empty_dense(const Tensor& like, const Sizes& sizes, ScalarType type) {
  return empty_rows(like, sizes, type, sizes.empty() ? 1 : std::max<int64_t>(sizes.back(), 1));
}

Tensor empty_fp8(const Tensor& like, const Sizes& sizes) {
  return empty_rows(like, sizes, ScalarType::Float8_e4m3fn, round_up(sizes.back(), kVectorBytes));
}

Tensor empty_row_scales(const Tensor& data, Recipe recipe) {
  if (recipe == Recipe::kTensorwise) return empty_dense(data, {}, ScalarType::Float);
  if (recipe == Recipe::kRowwise) return empty_dense(data, leading_sizes(data, 1), ScalarType::Float);
  const bool is_mx = recipe == Recipe::kMxfp8;
  const int64_t columns = data.sizes().back(), blocks = ceil_div(columns, is_mx ? kMxBlock : kBlockwiseBlock);
  const Sizes sizes = leading_sizes(data, 1, {blocks});
  return is_mx ? empty_rows(data, sizes, ScalarType::Float8_e8m0fnu, round_up(blocks, 4))
               : empty_rows(data, sizes, ScalarType::Float, 1, std::max<int64_t>(data.numel() / columns, 1));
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

Tensor with_joint_rows(const Tensor& tensor, int dropped) {
  return joint_stride(tensor, dropped) ? tensor : torch::stable::contiguous(tensor);
}

Tensor with_plain_rows(const Tensor& tensor) {
  return has_plain_rows(tensor) ? tensor : torch::stable::contiguous(tensor);
}

Tensor with_aligned_rows(const Tensor& fp8, bool is_weight) {
  const auto sizes = fp8.sizes(), strides = fp8.strides();
  bool usable = is_aligned(fp8.data_ptr(), 0) && (strides.back() == 1 || sizes.back() == 1) &&
                (is_weight || joint_stride(fp8, 1));
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    usable = usable && (sizes[dim] <= 1 || (strides[dim] > 0 && strides[dim] % kVectorBytes == 0));
  }
  return usable ? fp8 : copied_into(empty_fp8(fp8, leading_sizes(fp8, 0)), fp8);
}

GroupsView view_groups(Grouping grouping, int count, int rows, const OptionalTensor& offs,
                       const OptionalTensor& sizes) {
  const OptionalTensor& list = offs ? offs : sizes;
  if (!list) return {grouping, count, rows};
  return {grouping, count, rows, list->data_ptr(), list->stride(0), list->scalar_type() == ScalarType::Long};
}

QuantizeArgs quantizer_args(const Tensor& x, const Quantization& job, const Tensor& data,
                            const Tensor& scale) {
  QuantizeArgs args{};
  args.x = {x.data_ptr(), *joint_stride(x, 1)};
  args.dtype = dtype_of(x.scalar_type());
  args.rows = job.rows;
  args.columns = job.columns;
  args.activation = job.activation;
  args.data = {data.data_ptr(), round_up(job.columns, kVectorBytes)};
  args.scale = view_row_scales(scale, scale.dim() == x.dim());
  args.amax_limit = std::numeric_limits<float>::infinity();
  args.floor = job.floor;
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
