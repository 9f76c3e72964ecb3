// Loading and multiplying weights, a step at a time, with the bits of the GEMM kernels.
//
// A step is 64 weight rows by 256 of K. A row group is 8 rows, and each warp has two. A unit is a row group
// from each half of a weight: in up, 8 gate rows and their up rows.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/e2m1.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/tensor_map.h"
#include "kernels/gemm/sm90/wgmma.cuh"
#include "kernels/moe/decode/layer.h"

namespace g8::decode {

inline constexpr int kStepWarps = sm90::kWarpgroup / kWarp;
inline constexpr int kGroupRows = 8, kUnitRows = 2 * kGroupRows;
inline constexpr int kSlice = sm90::kSliceBytes;  // of K, which the tensor cores sum by themselves
inline constexpr int kStepK = 2 * kSlice;
inline constexpr int kGroupSliceBytes = kGroupRows * kSlice, kGroupBytes = kGroupRows * kStepK;  // in FP8
inline constexpr int kStepBytes = sm90::kMmaRows * kStepK;
inline constexpr int kColumns = 8;  // of a wgmma, each of which is one row of the tokens' operand
inline constexpr int kSums = kColumns / 2;

// For dividends whose product with it is under 2^31.
struct Divisor {
  unsigned value, magic;

  G8_HOST_DEVICE static Divisor of(unsigned value) { return {value, 0x7fffffffu / value + 1}; }
  __device__ unsigned quotient(unsigned n) const { return __umulhi(2 * n, magic); }
  __device__ unsigned remainder(unsigned n) const { return n - quotient(n) * value; }
};

template <class T>
__device__ __forceinline__ T* shared_at(int offset) {
  extern __shared__ __align__(1024) uint8_t shared[];
  return reinterpret_cast<T*>(shared + offset);
}

// How a weight's rows are parted. A weight that is kWhole has one half.
enum class Halves { kWhole, kConsecutive, kInterleaved };

G8_HOST_DEVICE Halves halves_of(const Activation& gate) {
  return gate.gate == GateLayout::kInterleaved ? Halves::kInterleaved : Halves::kConsecutive;
}

// Row `index` of a half that has `rows`.
__device__ __forceinline__ unsigned weight_row(Halves halves, unsigned rows, unsigned half, unsigned index) {
  return halves == Halves::kInterleaved ? 2 * index + half : index + half * rows;
}

// Both see a weight as [G, half, rows, K], and fill in zeros beyond K.
struct WeightMaps {
  CUtensorMap
      steps;  // a box is 256 of K from a row group of each half. In FP8, its K is cut into whole slices
  CUtensorMap tail;  // a box is one slice of one row group. Set only if an FP8 row ends inside a slice

  static WeightMaps of(const Projection& projection, int groups, int half_rows, Halves parted) {
    constexpr auto kFetch = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    const int64_t stride = projection.w.row_stride, k = projection.k;
    const int count = parted == Halves::kWhole ? 1 : 2;
    const bool alternates = parted == Halves::kInterleaved,
               is_packed = weights_per_byte(projection.scaling) > 1;
    const sm90::MapDimension rows{half_rows, stride * (alternates ? 2 : 1), kGroupRows};
    const sm90::MapDimension halves{count, stride * (alternates ? 1 : half_rows), count};
    const sm90::MapDimension experts{groups, projection.w.group_stride, 1};
    const sm90::MapDimension bytes{is_packed ? k / 2 : kSlice, 1, kSlice};
    const sm90::MapDimension slices{is_packed ? 1 : std::max<int64_t>(k / kSlice, 1), kSlice,
                                    is_packed ? 1 : 2};
    WeightMaps maps{sm90::make_tensor_map(projection.w.data, Dtype::kUint8,
                                          {bytes, rows, slices, halves, experts}, kFetch)};
    if (!is_packed && k % kSlice)
      maps.tail = sm90::make_tensor_map(projection.w.data, Dtype::kUint8,
                                        {{k, 1, kSlice}, rows, {count, halves.stride, 1}, experts}, kFetch);
    return maps;
  }

  __device__ __forceinline__ void prefetch(const Projection& projection) const {
    cute::prefetch_tma_descriptor(&steps);
    if (weights_per_byte(projection.scaling) == 1 && projection.k % kSlice)
      cute::prefetch_tma_descriptor(&tail);
  }

  // One thread calls these.
  template <bool kIsPacked = false>
  __device__ __forceinline__ void load_box(uint64_t* barrier, uint8_t* target, unsigned k, int row,
                                           int group) const {
    cute::SM90_TMA_LOAD_5D::copy(&steps, barrier, kHint, target, kIsPacked ? k / 2 : 0, row,
                                 kIsPacked ? 0 : k / kSlice, 0, group);
  }

  __device__ __forceinline__ void prefetch_box(unsigned k, int row, int group) const {
    cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&steps, 0, row, k / kSlice, 0, group);
  }

  __device__ __forceinline__ void load_tail(uint64_t* barrier, uint8_t* target, int k, int row, int half,
                                            int group) const {
#pragma unroll
    for (int slice = 0; slice < 2; ++slice)
      cute::SM90_TMA_LOAD_4D::copy(&tail, barrier, kHint, target + slice * kGroupSliceBytes,
                                   k + slice * kSlice, row, half, group);
  }

 private:
  static constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
};

// Whether the step from `k` takes load_tail().
__device__ __forceinline__ bool is_tail(unsigned k, unsigned end) { return end % kSlice && k + kStepK > end; }

// The tokens' operand is not swizzled. It has `rows` rows for each 16 of K.
__device__ __forceinline__ unsigned operand_offset(unsigned k, unsigned rows, unsigned row) {
  return (k / kVectorBytes * rows + row) * kVectorBytes + k % kVectorBytes;
}

// A step's part of that operand. Where that has under 8 rows, the other columns read what follows, and are
// ignored.
struct Tokens {
  unsigned offset;  // into shared memory
  unsigned rows;

  __device__ uint64_t descriptor(int mma) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.start_address_ =
        cute::cast_smem_ptr_to_uint(shared_at<uint8_t>(offset)) / kVectorBytes;
    descriptor.bitfield.leading_byte_offset_ = rows;
    return descriptor.reg32_[0] + 2 * mma * rows;
  }
};

// A warpgroup multiplies a step of FP8 weights. Each slice has its own sums.
__device__ __forceinline__ void multiply(const sm90::SmemDescriptor& weights, const Tokens& tokens,
                                         float (&sums)[2 * kSums]) {
  sm90::run_wgmmas<2 * kSums>(sums, [&] {
#pragma unroll
    for (int i = 0; i < 2 * sm90::kMmasPerSlice; ++i) {
      const int slice = i % 2, mma = i / 2;
      cute::GmmaDescriptor rows(weights.at(slice * kGroupSliceBytes + mma * sm90::kMmaBytes));
      rows.bitfield.stride_byte_offset_ = kGroupBytes / kVectorBytes;
      sm90::wgmma_e4m3<kColumns>(sums + slice * kSums, rows.desc_,
                                 tokens.descriptor(slice * sm90::kMmasPerSlice + mma), mma > 0);
    }
  });
}

// Each of these reads only the scales that its scaling applies at that point.
template <Scaling kScaling>
__device__ __forceinline__ float add_slice(float sum, float slice, const float& token_scale,
                                           const float& weight_scale) {
  if constexpr (kScaling == Scaling::kBlock128) return fmaf(slice, token_scale * weight_scale, sum);
  return kScaling == Scaling::kMixed ? fmaf(slice, token_scale, sum) : sum + slice;
}

template <Scaling kScaling>
__device__ __forceinline__ float finish(float sum, const float& token_scale, const float& weight_scale,
                                        float bias) {
  if constexpr (kScaling == Scaling::kBlock128) return sum + bias;
  if constexpr (kScaling == Scaling::kMixed) return fmaf(sum, weight_scale, bias);
  return fmaf(sum * (kScaling == Scaling::kMxfp4 ? 1 / kExpandedE2m1Factor : weight_scale), token_scale,
              bias);
}

// How many words of the weights' scales a row group has.
G8_HOST_DEVICE constexpr int group_scale_words(Scaling scaling, int k) {
  if (scaling == Scaling::kMxfp4) return k / kMxBlock * kGroupRows / 4;
  return scaling == Scaling::kBlock128 ? ceil_div(k, kSlice) : kGroupRows;
}

// Hands out a block's shared memory.
class SharedPlan {
 public:
  int take(int bytes) { return std::exchange(end_, end_ + round_up(bytes, kVectorBytes)); }
  int bytes() const { return end_; }

 private:
  int end_ = 0;
};

}  // namespace g8::decode
