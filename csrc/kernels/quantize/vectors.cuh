// What every quantizer does with the 16 adjacent elements that a thread holds.
#pragma once

#include <limits>
#include <type_traits>

#include "kernels/elements.cuh"
#include "kernels/launch.cuh"
#include "kernels/numeric.cuh"
#include "kernels/quantize.h"

namespace g8::quantize {

inline constexpr int kVector = kVectorBytes;  // elements, which fill one vector once they are FP8
inline constexpr int kVectorsPerThread = 2;
inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr float kQuietNan = std::numeric_limits<float>::quiet_NaN();

// Unlike fmaxf, keeps NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// x times the sigmoid of slope * x.
__device__ __forceinline__ float silu(float x, float slope = 1.0f) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + exp2_approx(x * (slope * -1.442695041f))));
  return x * reciprocal;
}

__device__ __forceinline__ float gpt_oss_gate(float gate, float up) {
  constexpr float kLimit = 7.0f, kSlope = 1.702f;
  const auto at_most_limit = [](float x) { return -max_or_nan(-x, -kLimit); };
  return silu(at_most_limit(gate), kSlope) * (max_or_nan(at_most_limit(up), -kLimit) + 1.0f);
}

// erff alone would take most of the instructions that memory bandwidth leaves time for. This is a fit of
// log2 of the normal tail on [0, 6], within 1e-7 of the true distribution function everywhere.
__device__ __forceinline__ float gelu(float x) {
  constexpr float kFit[] = {-8.472140962e-07f, 1.493683249e-05f,  -6.948141527e-05f,
                            -4.125334672e-04f, 7.403707597e-03f,  -5.270939693e-02f,
                            -4.591482580e-01f, -1.151110530e+00f, -1.0f};
  const float distance = fabsf(x);
  float exponent = kFit[0];
#pragma unroll
  for (int i = 1; i < sizeof(kFit) / sizeof(float); ++i) exponent = fmaf(exponent, distance, kFit[i]);
  const float tail = exp2_approx(exponent);
  return x * (x < 0 ? tail : 1.0f - tail);
}

struct Vector {
  float values[kVector];

  template <class Function>
  __device__ __forceinline__ void apply(Function function) {
#pragma unroll
    for (float& value : values) value = function(value);
  }

  // As integers, magnitudes keep their order and NaN sorts above Inf.
  __device__ __forceinline__ uint32_t amax_bits() const {
    float amax = 0.0f;
#pragma unroll
    for (float value : values) amax = max_or_nan(amax, fabsf(value));
    return __float_as_uint(amax);
  }

  __device__ __forceinline__ uint4 to_e4m3(float factor) const {
    const auto word = [&](int i) {
      return to_e4m3x4(values[i] * factor, values[i + 1] * factor, values[i + 2] * factor,
                       values[i + 3] * factor);
    };
    return {word(0), word(4), word(8), word(12)};
  }
};

// The raw input behind one Vector. Loading is apart from converting, so that a thread's loads overlap.
template <class Element, bool kGated>
class Input {
 public:
  // Elements outside the tensor read as zero, which every activation leaves at zero.
  __device__ __forceinline__ void load(const QuantizeArgs& args, int row, int column, bool row_exists) {
    const int count = row_exists ? args.columns - column : 0;
    const Element* source = static_cast<const Element*>(args.x.data) + row * args.x.row_stride + column;
    present_ = count > 0;
    if constexpr (kGated) {
      const bool alternates = args.activation == Activation::kGptOss;  // gate, up, gate, up
      const int both = 2 * min(count, kVector);
      parts_[0].load(source + (alternates ? column : 0), alternates ? both : count);
      parts_[1].load(source + (alternates ? column + kVector : args.columns),
                     alternates ? both - kVector : count);
    } else {
      parts_[0].load(source, count);
    }
  }

  __device__ __forceinline__ Vector activate(Activation activation) const {
    Vector result = widen(parts_[0]);
    if (!present_) return result;
    if constexpr (kGated) {
      if (activation == Activation::kGptOss) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          const Part& part = parts_[2 * i / kVector];
          result.values[i] = gpt_oss_gate(part[2 * i % kVector], part[2 * i % kVector + 1]);
        }
        return result;
      }
    }
    if (activation == Activation::kSilu || activation == Activation::kSwiglu) {
      result.apply([](float x) { return silu(x); });
    } else if (kGated || activation == Activation::kGelu) {
      result.apply([](float x) { return gelu(x); });
    } else if (activation != Activation::kNone) {
      result.apply([](float x) { return max_or_nan(x, 0.0f); });
      if (activation == Activation::kRelu2) result.apply([](float x) { return x * x; });
    }
    if constexpr (kGated) {
      const Vector up = widen(parts_[1]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) result.values[i] *= up.values[i];
    }
    return result;
  }

 private:
  using Part = Elements<Element, kVector>;

  __device__ __forceinline__ static Vector widen(const Part& part) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kVector; ++i) result.values[i] = part[i];
    return result;
  }

  Part parts_[kGated ? 2 : 1];
  bool present_;
};

// The same for a row that RowRouting picks.
template <class Element>
class RoutedInput {
 public:
  __device__ __forceinline__ void load(const QuantizeArgs& args, int row, int column, bool row_exists) {
    const RowRouting& routing = args.routing;
    const int slot = row_exists ? routing.slot_of_row[row] : -1;
    token_.load(args, static_cast<unsigned>(slot) / routing.picks, column, slot >= 0);
    weight_ = slot >= 0 && routing.weights ? load_float(routing.weights, routing.weight_dtype, slot) : 1.0f;
  }

  __device__ __forceinline__ Vector activate(Activation) const {
    Vector result = token_.activate(Activation::kNone);
    result.apply([&](float x) { return x * weight_; });
    return result;
  }

 private:
  Input<Element, false> token_;
  float weight_;
};

// Calls `launch_for` with an Input of the type that `args` needs.
template <class Launch>
void dispatch_input(const QuantizeArgs& args, Launch launch_for) {
  dispatch_element(args.dtype, [&](auto element) {
    using Element = decltype(element);
    if (args.routing.slot_of_row) return launch_for(RoutedInput<Element>{});
    is_gated(args.activation) ? launch_for(Input<Element, true>{}) : launch_for(Input<Element, false>{});
  });
}

// The largest value among each `lanes` (a power of two) neighbouring lanes.
__device__ __forceinline__ uint32_t max_over_lanes(uint32_t value, int lanes) {
  if (lanes >= kWarp) return __reduce_max_sync(kAllLanes, value);
#pragma unroll
  for (int distance = 1; distance < kWarp / 2 + 1; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The block must be whole warps along x, and must sync before it calls this again.
__device__ __forceinline__ uint32_t max_over_block(uint32_t value) {
  __shared__ uint32_t warp_maxima[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = max_over_lanes(value, kWarp);
  if (lane == 0) warp_maxima[threadIdx.x / kWarp] = value;
  __syncthreads();
  return max_over_lanes(lane < blockDim.x / kWarp ? warp_maxima[lane] : 0, kWarp);
}

__device__ __forceinline__ float float_scale(uint32_t amax_bits, float limit = INFINITY) {
  if (amax_bits >= kInfinityBits) return kQuietNan;
  return fmaxf(__fdiv_rn(fminf(__uint_as_float(amax_bits), limit), 448.0f), 0x1p-126f);
}

__device__ __forceinline__ float float_scale(uint32_t amax_bits, const QuantizeArgs& args) {
  return float_scale(amax_bits,
                     fminf(args.amax_limit, args.amax_limit_tensor ? *args.amax_limit_tensor : INFINITY));
}

__device__ __forceinline__ int mx_scale_byte(uint32_t amax_bits, bool floor) {
  if (amax_bits >= kInfinityBits) return kE8m0Nan;
  // 448 is 1.75 * 2^8, so rceil carries into the exponent from mantissas above 1.75.
  return max(0, static_cast<int>((amax_bits + (floor ? 0 : 0x1fffff)) >> 23) - 8);
}

__device__ __forceinline__ float mx_reciprocal(int scale_byte) {
  return scale_byte == kE8m0Nan ? kQuietNan : __uint_as_float((254 - scale_byte) << 23);
}

// Moves FP8 data from its block's scale to its row's larger one.
__device__ __forceinline__ uint32_t fold_word(uint32_t data, int block_byte, int row_byte) {
  // Float16 is exact for every product that e4m3 can tell from zero.
  const float shift = __uint_as_float((127 + max(block_byte - row_byte, -24)) << 23);
  const __half2 factor = __float2half2_rn(row_byte == kE8m0Nan ? kQuietNan : shift);
  const auto pair = [&](uint32_t bits) -> uint32_t {
    const __half2 values = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(bits), __NV_E4M3);
    return __nv_cvt_halfraw2_to_fp8x2(__hmul2(values, factor), __NV_SATFINITE, __NV_E4M3);
  };
  return pair(data) | pair(data >> 16) << 16;
}

__device__ __forceinline__ uint4 fold_vector(uint4 data, int block_byte, int row_byte) {
  const auto word = [&](uint32_t bits) { return fold_word(bits, block_byte, row_byte); };
  return {word(data.x), word(data.y), word(data.z), word(data.w)};
}

__device__ __forceinline__ float folded_scale(int row_byte) {
  return row_byte == kE8m0Nan ? kQuietNan : e8m0_to_float(row_byte);
}

// The scale of a whole row, and how its vectors become FP8 under it.
template <bool kFoldMx>
class RowScale {
 public:
  const float value;

  __device__ RowScale(uint32_t amax, const QuantizeArgs& args)
      : value(kFoldMx ? folded_scale(mx_scale_byte(amax, args.floor)) : float_scale(amax, args)),
        byte_(mx_scale_byte(amax, args.floor)),
        floor_(args.floor) {}

  // Whole warps call this.
  __device__ __forceinline__ uint4 encode(const Vector& vector, uint32_t vector_amax) const {
    if constexpr (!kFoldMx) return vector.to_e4m3(__frcp_rn(value));
    const int byte = mx_scale_byte(max_over_lanes(vector_amax, kMxBlock / kVector), floor_);
    return fold_vector(vector.to_e4m3(mx_reciprocal(byte)), byte, byte_);
  }

 private:
  const int byte_;
  const bool floor_;
};

}  // namespace g8::quantize
