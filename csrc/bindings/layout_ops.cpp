// The CUDA kernels of the private operators behind pad_groups, to_blocked and their inverses.
#include "bindings/tensors.h"
#include "kernels/layout/layout.h"

namespace g8::bindings {
namespace {

std::tuple<Tensor, Tensor> repad(const Tensor& input, const Tensor& offs, int64_t alignment, int64_t rows,
                                 bool pad) {
  const int groups = check_repad(describe(input), describe(offs), alignment, rows, pad);
  if (!has_kernels(input)) return call_portable<Tensor, Tensor>("_repad", input, offs, alignment, rows, pad);
  const CudaCall cuda(input);
  const Tensor source = with_plain_rows(input);
  const Tensor target = empty_dense(source, {rows, source.size(1)}, source.scalar_type());
  const Tensor padded_ends = empty_dense(source, {groups}, offs.scalar_type());
  const int64_t element_bytes = source.element_size(), row_bytes = source.size(1) * element_bytes;
  repad_groups({{source.data_ptr(), source.stride(0) * element_bytes},
                {target.data_ptr(), row_bytes},
                row_bytes,
                view_groups(Grouping::kOffsets, groups, pad ? source.size(0) : rows, offs),
                static_cast<int>(pad ? rows : source.size(0)),
                static_cast<int>(alignment),
                pad,
                padded_ends.data_ptr()},
               cuda.gpu().sm_count, cuda.stream());
  return {target, padded_ends};
}

// Turns bytes into the other layout, of the given shape. Without offsets, the rows are `slabs` equal groups.
Tensor reblock(const Tensor& input, const OptionalTensor& offs, int64_t slabs, bool along_rows,
               bool to_blocked, int64_t result_rows, int64_t result_columns) {
  const int groups = check_reblock(describe(input), describe(offs), slabs, result_rows, result_columns);
  if (!has_kernels(input)) {
    return std::get<0>(call_portable<Tensor>("_reblock", input, offs, slabs, along_rows, to_blocked,
                                             result_rows, result_columns));
  }
  const CudaCall cuda(input);
  const Tensor result = empty_dense(input, {result_rows, result_columns}, input.scalar_type());
  const Tensor plain = to_blocked ? input : result, blocked = to_blocked ? result : as_contiguous(input);
  const int rows = plain.size(0), columns = plain.size(1);
  const Grouping grouping = offs ? Grouping::kOffsets : Grouping::kUniform;
  convert_blocked({{plain.data_ptr(), 0, plain.stride(0), plain.stride(1)},
                   rows,
                   columns,
                   static_cast<uint8_t*>(blocked.data_ptr()),
                   blocked.numel(),
                   view_groups(grouping, groups, along_rows ? rows : columns, offs),
                   along_rows,
                   to_blocked},
                  cuda.gpu().sm_count, cuda.stream());
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(grouped_fp8, CUDA, library) {
  library.impl("_repad", TORCH_BOX(&repad));
  library.impl("_reblock", TORCH_BOX(&reblock));
}

}  // namespace g8::bindings
