// Reading and quantizing a GEMM's few rows, 16 elements to a thread, with the bits of the quantizer kernels.
#pragma once

#include "kernels/moe/decode/layer.h"
#include "kernels/quantize/scales.cuh"

namespace g8::decode {

using namespace quantize;

// Whether TokenVector can read them.
inline bool has_whole_vectors(const QuantizeArgs& rows) {
  const int64_t stride_bytes = rows.x.row_stride * (rows.dtype == Dtype::kE4m3 ? 1 : float_bytes(rows.dtype));
  return rows.columns % kVector == 0 && is_aligned(rows.x.data, rows.groups.rows > 1 ? stride_bytes : 0);
}

// As it lies in memory. Past the end of its row, it is zero.
class TokenVector {
 public:
  __device__ __forceinline__ TokenVector(const QuantizeArgs& rows, int row, unsigned column) {
    const int count = rows.dtype == Dtype::kE4m3 ? 1 : rows.dtype == Dtype::kFloat32 ? 4 : 2;
    const uint4* source = static_cast<const uint4*>(rows.x.data) +
                          (row * rows.x.row_stride + column) * count / uint64_t{kVector};
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes_[i] = i < count && column < rows.columns ? source[i] : uint4{};
  }

  __device__ uint4 e4m3() const { return bytes_[0]; }

  __device__ __forceinline__ Vector widen(Dtype dtype) const {
    return dtype == Dtype::kBfloat16  ? widen<__nv_bfloat16>()
           : dtype == Dtype::kFloat16 ? widen<__half>()
                                      : widen<float>();
  }

 private:
  template <class Element>
  __device__ __forceinline__ Vector widen() const {
    Elements<Element, kVector> elements;
#pragma unroll
    for (int i = 0; i < sizeof(Element); ++i) elements.set_vector(i, bytes_[i]);
    return Vector::of(elements);
  }

  uint4 bytes_[4];
};

struct Fp8Vector {
  uint4 data;
  float scale;
};

// Of a token that is quantized already.
template <bool kHasBlocks>
__device__ __forceinline__ Fp8Vector as_given(const Layer& layer, const TokenVector& own, int token,
                                              unsigned column) {
  const InputFactors& scales = layer.x_scale;
  const int64_t index =
      token * scales.row_stride + (kHasBlocks ? column / kBlockwiseBlock * scales.k_stride : 0);
  return {own.e4m3(), column < layer.tokens.columns ? static_cast<const float*>(scales.data)[index] : 0};
}

__device__ __forceinline__ Vector times_weight(Vector vector, const Layer& layer, int slot) {
  if (layer.weight_input)
    vector.apply(
        [weight = load_float(layer.weights, layer.weight_dtype, slot)](float x) { return x * weight; });
  return vector;
}

// `amax` is that of all that shares the vector's scale. Whole warps call this.
template <bool kHasBlocks>
__device__ __forceinline__ Fp8Vector encode(const Layer& layer, const Vector& vector, uint32_t own_amax,
                                            uint32_t amax) {
  if (!kHasBlocks && layer.fold) {
    const RowScale<true> folded(amax, layer.tokens);
    return {folded.encode(vector, own_amax), folded.value};
  }
  const float scale = float_scale(amax);
  return {vector.to_e4m3(__frcp_rn(scale)), scale};
}

}  // namespace g8::decode
