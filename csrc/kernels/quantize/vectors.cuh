// What every quantizer does with the 16 adjacent elements that a thread holds.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/quantize/activation.cuh"
#include "kernels/quantize/quantize.h"

namespace g8::quantize {

inline constexpr int kVector = kVectorBytes;  // elements, which fill one vector once they are FP8
inline constexpr int kVectorsPerThread = 2;

struct Vector {
  float values[kVector];

  template <class Element>
  __device__ __forceinline__ static Vector of(const Elements<Element, kVector>& elements) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kVector; ++i) result.values[i] = elements[i];
    return result;
  }

  template <class Function>
  __device__ __forceinline__ void apply(Function function) {
    quantize::apply(values, function);
  }

  __device__ __forceinline__ Vector times(const Elements<float, kVector>& factors) const {
    Vector result;
#pragma unroll
    for (int i = 0; i < kVector; ++i) result.values[i] = values[i] * factors[i];
    return result;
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

  // The first eight, or the last.
  __device__ __forceinline__ uint4 to_bfloat16(int half) const {
    const auto word = [&](int i) {
      return pack<__nv_bfloat16>({values[8 * half + i], values[8 * half + i + 1]});
    };
    return {word(0), word(2), word(4), word(6)};
  }
};

// The raw input behind one Vector. Loading is apart from converting, so that a thread's loads overlap.
template <class Element, bool kGated>
class Input {
  using Part = Elements<Element, kVector>;

 public:
  Input() = default;
  // A gated input that has been read already.
  __device__ __forceinline__ Input(const Part& first, const Part& second)
      : parts_{first, second}, present_(true) {}

  // Elements outside the tensor read as zero, which every activation leaves at zero.
  __device__ __forceinline__ void load(const QuantizeArgs& args, int row, int column, bool row_exists) {
    const int count = row_exists ? args.columns - column : 0;
    const Element* source = static_cast<const Element*>(args.x.data) + row * args.x.row_stride + column;
    present_ = count > 0;
    if constexpr (kGated) {
      const bool alternates = args.activation.gate == GateLayout::kInterleaved;  // gate, up, gate, up
      const int both = 2 * min(count, kVector);
      parts_[0].load(source + (alternates ? column : 0), alternates ? both : count);
      parts_[1].load(source + (alternates ? column + kVector : args.columns),
                     alternates ? both - kVector : count);
    } else {
      parts_[0].load(source, count);
    }
  }

  // An ungated input as it is.
  __device__ __forceinline__ Vector widen() const { return Vector::of(parts_[0]); }

  // A gated input as it is.
  __device__ __forceinline__ void split(GateLayout layout, Vector& gate, Vector& up) const {
    if (layout == GateLayout::kInterleaved) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const Part& part = parts_[2 * i / kVector];
        gate.values[i] = part[2 * i % kVector], up.values[i] = part[2 * i % kVector + 1];
      }
    } else {
      gate = Vector::of(parts_[0]), up = Vector::of(parts_[1]);
    }
  }

  __device__ __forceinline__ Vector activate(const Activation& activation) const {
    if constexpr (!kGated) {
      Vector result = widen();
      if (present_) apply_function<false>(result.values, activation);
      return result;
    } else {
      if (!present_) return {};
      Vector gate, up;
      split(activation.gate, gate, up);
      apply_gate(gate.values, up.values, activation, clamps(activation));
      return gate;
    }
  }

  __device__ __forceinline__ void forget_floats() { parts_[0].forget_floats(); }

 private:
  Part parts_[kGated ? 2 : 1];
  bool present_;
};

// Threads for one row, each of which holds `vectors`: a power of two within a warp, or whole warps.
inline int row_lanes(int columns, int vectors) {
  const int wanted = ceil_div(columns, kVector * vectors);
  int lanes = kMxBlock / kVector;
  while (lanes < wanted && lanes < kWarp) lanes *= 2;
  return wanted > kWarp ? round_up(wanted, kWarp) : lanes;
}

// Rows that fit in a warp share a block.
inline dim3 block_for_rows(int lanes) {
  constexpr int kMinThreads = 128;
  return dim3(lanes, lanes > kWarp ? 1 : kMinThreads / lanes);
}

// Calls `launch_for` with an Input of the type that `args` needs.
template <class Launch>
void dispatch_input(const QuantizeArgs& args, Launch launch_for) {
  dispatch_element(args.dtype, [&](auto element) {
    using Element = decltype(element);
    args.activation.is_gated() ? launch_for(Input<Element, true>{}) : launch_for(Input<Element, false>{});
  });
}

}  // namespace g8::quantize
