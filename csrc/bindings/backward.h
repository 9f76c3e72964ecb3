// What the backward pass's operators share.
#pragma once

#include "bindings/tensors.h"
#include "kernels/backward/backward.h"
#include "kernels/layout/layout.h"

namespace g8::bindings {

inline const GroupExtent* extents_of(const Tensor& extents) {
  return static_cast<const GroupExtent*>(extents.data_ptr());
}

template <class Element>
Element* data_or_null(const OptionalTensor& tensor) {
  return tensor ? static_cast<Element*>(tensor->data_ptr()) : nullptr;
}

inline int rows_of(const Tensor& x) { return x.numel() / x.sizes().back(); }

// `factors` is contiguous.
inline Prescales view_prescales(const Tensor& factors, const Tensor& extents) {
  return {static_cast<const float*>(factors.data_ptr()), extents_of(extents),
          static_cast<int>(factors.size(0)), static_cast<int>(factors.size(1))};
}

inline FloatRows view_rows(const Tensor& x) {
  return {{x.data_ptr(), *joint_stride(x, 1)}, dtype_of(x.scalar_type()), static_cast<int>(x.sizes().back())};
}

// At least as many runs of 128 rows as the groups have.
inline int most_squares(int rows, int groups) { return rows / kBlockwiseBlock + groups; }

// A bfloat16 tensor whose rows can be read as whole vectors: itself, or a padded copy.
inline Tensor with_whole_vectors(const Tensor& input, const CudaCall& cuda) {
  const Tensor x = with_plain_rows(input);
  const FloatRows rows = view_rows(x);
  if (is_aligned(rows.rows.data, (rows.rows.row_stride | rows.columns) * 2)) return x;
  const int64_t row_stride = round_up(rows.columns, kVectorBytes / 2);
  const Tensor padded = empty_dense(x, leading_sizes(x, 1, {row_stride}), x.scalar_type());
  align_rows(rows.rows, {padded.data_ptr(), row_stride}, rows_of(x), rows.columns, cuda.stream());
  return padded;
}

}  // namespace g8::bindings
