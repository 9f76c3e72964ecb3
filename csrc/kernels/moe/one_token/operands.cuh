// The tokens' operand of each GEMM: x, and the gated values that the blocks exchange. Every block quantizes
// all of each for itself.
#pragma once

#include "kernels/moe/decode/tokens.cuh"
#include "kernels/moe/one_token/mxfp4.cuh"

namespace g8::one_token {

// Up's operand has a row for each warp of a team, with that warp's run of K.
template <Scaling kScaling>
__device__ __forceinline__ void stage_token(const Params& params, const TokenVector& own) {
  constexpr bool kHasBlocks = has_token_blocks(kScaling);
  const Layer& layer = params.layer;
  Control& control = control_of(params);
  const unsigned column = threadIdx.x * kVector;
  Fp8Vector fp8;
  if (layer.tokens.dtype == Dtype::kE4m3) {
    fp8 = as_given<kHasBlocks>(layer, own, 0, column);
  } else {
    const Vector vector = times_weight(own.widen(layer.tokens.dtype), layer, 0);
    const uint32_t own_amax = vector.amax_bits();
    uint32_t amax = max_over_lanes(own_amax, kHasBlocks ? kSlice / kVector : kWarp);
    if constexpr (!kHasBlocks) {
      if (threadIdx.x % kWarp == 0) control.warp_maxima[threadIdx.x / kWarp] = amax;
      __syncthreads();
      amax = max_over_lanes(control.warp_maxima[threadIdx.x % kWarps], kWarp);
    }
    fp8 = encode<kHasBlocks>(layer, vector, own_amax, amax);
  }
  if (column % kSlice == 0) control.token_scales[column / kSlice] = fp8.scale;
  if (column >= params.up_chunks.value * kChunkK) return;
  const auto place = [&](unsigned k) {
    return kRingBytes +
           operand_offset(k / kChunkK * kStepK + k % kStepK, kStepWarps, k / kStepK % kStepWarps);
  };
  if constexpr (kScaling == Scaling::kMxfp4) {
    *shared_at<uint2>(place(permuted_column(column))) = {fp8.data.x, fp8.data.z};
    *shared_at<uint2>(place(permuted_column(column + 4))) = {fp8.data.y, fp8.data.w};
  } else {
    *shared_at<uint4>(place(column)) = fp8.data;
  }
}

// One thread of each block takes a ticket. All of a launch's then lie in the same half of their cycle.
__device__ __forceinline__ unsigned take_ticket(const Params& params) {
  return atomicInc(&params.exchange->tickets, 2 * params.blocks.value - 1);
}

__device__ __forceinline__ uint32_t* gated_values(const Params& params, bool is_next = false) {
  return params.exchange->gated[control_of(params).turn ^ is_next];
}

__device__ __forceinline__ void clear_next_turn(const Params& params) {
  uint4* vectors = reinterpret_cast<uint4*>(gated_values(params, true));
#pragma unroll 1
  for (int i = threadIdx.x * params.blocks.value + blockIdx.x; i < kMaxGatedSlices * kSlice / 4;
       i += kThreads * params.blocks.value)
    vectors[i] = {};
}

// A share's `index`-th value. Each pick's start a slice.
__device__ __forceinline__ uint32_t* gated_value(const Params& params, const UpShare& share, unsigned index) {
  const int unit = share.first + index / kGroupRows;
  return gated_values(params) + params.pick_units.quotient(unit) * params.down_slices.value * kSlice +
         params.pick_units.remainder(unit) * kGroupRows + index % kGroupRows;
}

__device__ __forceinline__ void send_gated(uint32_t* target, float value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(target), "r"(__float_as_uint(value) + 1)
               : "memory");
}

__device__ __forceinline__ void forget_maxima(const Params& params) {
  if (threadIdx.x < kMaxPicks) control_of(params).pick_maxima[threadIdx.x] = 0;
}

// The whole block asks.
__device__ __forceinline__ bool has_come(const Params& params, const UpShare& share) {
  const volatile uint32_t* value = gated_value(params, share, threadIdx.x);
  return __syncthreads_and(threadIdx.x >= share.units * kGroupRows || *value != 0);
}

// All the picks' gated values. Each warp holds a few slices of them, and its lane i looks after the place and
// the scale of the i-th. The whole block calls each method.
template <Scaling kScaling>
class GatedValues {
  static constexpr bool kHasBlocks = has_token_blocks(kScaling);

 public:
  __device__ __forceinline__ GatedValues(const Params& params, int picks)
      : params_(params), picks_(picks), held_(__ballot_sync(kAllLanes, own_pick() < picks)) {}

  // Looks for them at most `tries` times, and says whether they have all come. A warp calls `after` once it
  // stops looking.
  template <class After>
  __device__ __forceinline__ bool receive(int tries, After after) {
    const uint4* source = reinterpret_cast<const uint4*>(gated_values(params_)) + threadIdx.x;
    const int k = params_.layer.down.k;
    const unsigned ragged = __ballot_sync(kAllLanes, own_column() + kSlice > k);
    unsigned wanted = held_ & ~(threadIdx.x % kWarp * 4 < k % kSlice ? 0 : ragged);
#pragma unroll
    for (int i = 0; i < kGatedLoads; ++i) values_[i] = {1, 1, 1, 1};
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kGatedLoads; ++i) {
        if (wanted >> i & 1)
          asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                       : "=r"(values_[i].x), "=r"(values_[i].y), "=r"(values_[i].z), "=r"(values_[i].w)
                       : "l"(source + i * kThreads)
                       : "memory");
      }
      wanted = 0;
      for_each([&](int i) { wanted |= is_missing(values_[i]) << i; });
    } while (__any_sync(kAllLanes, wanted) && --tries > 0);
    after();

    own_amax_ = 0;
    for_each([&](int i) {
      const uint32_t amax = max_over_lanes(amax_bits(values_[i]), kWarp);
      if (threadIdx.x % kWarp == i) own_amax_ = amax;
    });
    if (!kHasBlocks && own_pick() < picks_) atomicMax(&shared_amax(), own_amax_);
    return !__syncthreads_or(wanted);
  }

  // Down's operand has a row for each pick.
  __device__ __forceinline__ void stage() const {
    const Layer& layer = params_.layer;
    const bool is_own = own_pick() < picks_, folds = !kHasBlocks && layer.fold;
    const uint32_t amax = kHasBlocks || !is_own ? own_amax_ : shared_amax();
    const int row_byte = mx_scale_byte(amax, layer.floor);
    const Bfloat16Scale of_block(amax);
    const float scale = kHasBlocks ? of_block.value : folds ? folded_scale(row_byte) : float_scale(amax);
    const float own_factor = kHasBlocks ? of_block.reciprocal : __frcp_rn(scale);
    if (is_own && (kHasBlocks || own_column() == 0))
      control_of(params_).token_scales[kHasBlocks ? own_slice() : own_pick()] = scale;
    const auto encoded = [&](int i, float factor) {
      const auto scaled = [&](uint32_t stored) { return __uint_as_float(stored - 1) * factor; };
      return to_e4m3x4(scaled(values_[i].x), scaled(values_[i].y), scaled(values_[i].z),
                       scaled(values_[i].w));
    };
    const unsigned own_offset = operand_offset(own_column(), picks_, own_pick());
    const unsigned column = threadIdx.x % kWarp * 4;
    const unsigned lane_offset =
        kRingBytes +
        operand_offset(kScaling == Scaling::kMxfp4 ? permuted_column(column) : column, picks_, 0);
    const auto store = [&](int i, uint32_t word) {
      *shared_at<uint32_t>(of_slice(own_offset, i) + lane_offset) = word;
    };
    if (!folds) return for_each([&](int i) { store(i, encoded(i, of_slice(own_factor, i))); });
    for_each([&](int i) {
      const int byte = mx_scale_byte(max_over_lanes(amax_bits(values_[i]), kMxBlock / 4), layer.floor);
      store(i, fold_word(encoded(i, mx_reciprocal(byte)), byte, of_slice(row_byte, i)));
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kGatedLoads; ++i) {
      if (!(held_ >> i & 1)) break;
      visit(i);
    }
  }

  template <class T>
  __device__ __forceinline__ static T of_slice(T own, int i) {
    return __shfl_sync(kAllLanes, own, i);
  }

  __device__ static int own_slice() { return threadIdx.x % kWarp * kWarps + threadIdx.x / kWarp; }
  __device__ int own_pick() const { return params_.down_slices.quotient(own_slice()); }
  __device__ int own_column() const { return params_.down_slices.remainder(own_slice()) * kSlice; }

  __device__ uint32_t& shared_amax() const {
    return control_of(params_).pick_maxima[params_.layer.shares_scale ? 0 : own_pick()];
  }

  __device__ static bool is_missing(uint4 stored) {
    return min(min(stored.x, stored.y), min(stored.z, stored.w)) == 0;
  }

  __device__ static uint32_t amax_bits(uint4 stored) {
    return max(max(stored.x - 1 << 1, stored.y - 1 << 1), max(stored.z - 1 << 1, stored.w - 1 << 1)) >> 1;
  }

  const Params& params_;
  const int picks_;
  const unsigned held_;  // a bit for each of the warp's slices that exists
  uint4 values_[kGatedLoads];
  uint32_t own_amax_;
};

}  // namespace g8::one_token
