// The gradient of an expert layer's activation, its routing weights' gradient, and the activation once more
// for the down projection's wgrad. A row waits in registers between finding its maxima and scaling it.
#include "kernels/backward/backward.h"
#include "kernels/backward/derivatives.cuh"
#include "kernels/backward/prescales.cuh"
#include "kernels/common/used_rows.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace backward {

constexpr int kHalfWarp = kWarp / 2;

struct RowTotals {
  uint32_t grad_amax = 0;
  uint32_t activated_amax = 0;
  float dot = 0.0f;
  uint32_t prescaled_amax = 0;

  __device__ __forceinline__ void add(const RowTotals& other) {
    grad_amax = max(grad_amax, other.grad_amax);
    activated_amax = max(activated_amax, other.activated_amax);
    dot += other.dot;
    prescaled_amax = max(prescaled_amax, other.prescaled_amax);
  }

  // Over the blockDim.x threads of a row.
  __device__ __forceinline__ void reduce(bool prescales) {
    __shared__ uint4 of_runs[kMaxRowThreads / kHalfWarp];
    const unsigned lanes = blockDim.x <= kWarp ? blockDim.x : blockDim.y > 1 ? kHalfWarp : kWarp;  // of a run
    grad_amax = max_over_lanes(grad_amax, lanes);
    activated_amax = max_over_lanes(activated_amax, lanes);
    if (prescales) prescaled_amax = max_over_lanes(prescaled_amax, lanes);
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes) dot += __shfl_xor_sync(kAllLanes, dot, distance);
    }
    if (blockDim.x <= kWarp) return;
    uint4* runs = of_runs + threadIdx.y * blockDim.x / kHalfWarp;
    if (threadIdx.x % kHalfWarp == 0)
      runs[threadIdx.x / kHalfWarp] = {grad_amax, activated_amax, __float_as_uint(dot), prescaled_amax};
    __syncthreads();
    *this = {};
#pragma unroll 1
    for (unsigned lane = 0; lane < blockDim.x; lane += lanes) {
      const uint4 run = runs[lane / kHalfWarp];
      add({run.x, run.y, __uint_as_float(run.z), run.w});
    }
  }
};

// Only the mantissa of the carried scale goes into the data, so that a tiny scale cannot make it underflow.
struct CarriedScale {
  float factor;
  int exponent;

  __device__ __forceinline__ CarriedScale(uint32_t amax, float other_scale) {
    const float mantissa = 2 * frexpf(other_scale, &exponent);
    const int byte = mx_scale_byte(__float_as_uint(fabsf(__uint_as_float(amax) * mantissa)), false);
    factor = mantissa * mx_reciprocal(byte);
    exponent = byte == kE8m0Nan ? kNanExponent : exponent - 1 + byte - 127;
  }
};

// Stores the first `count` of 16 elements, each of which is a Bits.
template <class Bits>
__device__ __forceinline__ void store_run(Bits* target, int count, const uint4 (&data)[sizeof(Bits)]) {
  if (count >= kVector && is_aligned(target, 0)) {
#pragma unroll
    for (int i = 0; i < sizeof(Bits); ++i) reinterpret_cast<uint4*>(target)[i] = data[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const uint4& vector = data[i * sizeof(Bits) / kVectorBytes];
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    if (i < count) target[i] = words[i * sizeof(Bits) / 4 % 4] >> i * sizeof(Bits) % 4 * 8;
  }
}

// In e4m3 and times `factor` if Bits is a byte, and otherwise in bfloat16.
template <class Bits>
__device__ __forceinline__ void store_vector(const OutputView& out, int row, int column, int count,
                                             const Vector& vector, float factor) {
  Bits* target = static_cast<Bits*>(out.data) + row * out.row_stride + column;
  if constexpr (sizeof(Bits) == 1) {
    store_run(target, count, {vector.to_e4m3(factor)});
  } else {
    store_run(target, count, {vector.to_bfloat16(0), vector.to_bfloat16(1)});
  }
}

// Calls visit(half, vector) for each of a thread's vectors of the gradient, as the input lies.
template <bool kGated, class Visit>
__device__ __forceinline__ void for_each_grad(const QuantizeArgs& hidden, const Derivatives<kGated>& own,
                                              Visit visit) {
#pragma unroll
  for (int half = 0; half < (kGated ? 2 : 1); ++half) {
    if (kGated && hidden.activation.gate == GateLayout::kInterleaved) {
      visit(half, own.interleaved(half));
    } else {
      visit(half, own.grads[half]);
    }
  }
}

// Outside the common case, the registers hold too few loads to keep memory busy. So a thread asks L2 for
// those of its next step.
template <class Element, bool kGated>
__device__ __forceinline__ void prefetch(const ActivationGradArgs& args, int row, int column) {
  const auto touch = [](const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
  const QuantizeArgs& hidden = args.hidden;
  if (row < 0 || column >= hidden.columns) return;
  const Element* source = static_cast<const Element*>(hidden.x.data) + row * hidden.x.row_stride + column;
  touch(source);
  if (kGated) touch(source + hidden.columns);
  touch(static_cast<const __nv_bfloat16*>(args.grad.data) + row * args.grad.row_stride + column);
}

// A row too long for the registers takes several passes, forward to find its maxima and back to write it.
template <class Element, bool kGated, bool kIsCommon, bool kMayPrescale, class Factors>
__device__ __forceinline__ void differentiate_row(const ActivationGradArgs& args, int passes, int row,
                                                  bool exists, Factors& factors) {
  const QuantizeArgs& hidden = args.hidden;
  const int slot = exists && args.slot_of_row ? args.slot_of_row[row] : row;
  const int token = exists && args.token_of_row ? args.token_of_row[row] : row;
  const bool prescales = kMayPrescale && (kIsCommon || args.prescales.factors);
  if (prescales) factors.find(args, row);
  const bool quantizes = args.hidden_grad.data.data || args.activated.data.data || prescales;
  RowTotals totals;
  float grad_factor, activated_factor, prescaled_factor;
#pragma unroll 1
  for (int step = 1 - passes; step < (quantizes ? passes : 1); ++step) {
    int column = (abs(step) * blockDim.x + threadIdx.x) * kVector;
    // Otherwise what follows from it waits in registers from row to row.
    if (!kMayPrescale) asm volatile("" : "+r"(column));
    const int count = exists ? hidden.columns - column : 0;
    Input<Element, kGated> input;
    input.load(hidden, row, column, exists);
    Elements<__nv_bfloat16, kVector> grad;
    grad.load(static_cast<const __nv_bfloat16*>(args.grad.data) + row * args.grad.row_stride + column, count);
    if (!kIsCommon && exists && step <= 0) {
      const int next = ((step < 0 ? -step - 1 : passes - 1) * blockDim.x + threadIdx.x) * kVector;
      prefetch<Element, kGated>(args, step < 0 ? row : row - static_cast<int>(blockDim.y), next);
    }
    const float weight = exists && args.weights ? load_float(args.weights, args.weight_dtype, slot) : 1.0f;
    const auto carried = [&](const CarryingRows& rows) {
      return exists && rows.other_scale ? rows.other_scale[token] : 1.0f;
    };
    const float x_scale = carried(args.hidden_grad), dy_scale = carried(args.activated);
    const Derivatives<kGated> own(input, grad, weight, hidden.activation,
                                  kGated && !kIsCommon && clamps(hidden.activation));
    const auto for_each = [&](auto visit) { for_each_grad(hidden, own, visit); };
    const auto store_grad = [&](auto bits, const OutputView& out, int half, const Vector& vector,
                                float factor) {
      const auto [first, left] = grad_columns<kGated>(hidden, column, half);
      store_vector<decltype(bits)>(out, row, first, left, vector, factor);
    };

    if (step <= 0) {
      const uint32_t grad_amax = max(own.grads[0].amax_bits(), own.grads[kGated].amax_bits());
      totals.add({grad_amax, own.activated.amax_bits(), own.dot});
      if (prescales) {
        for_each([&](int half, const Vector& each) {
          totals.prescaled_amax =
              max(totals.prescaled_amax, factors.times(args, each, half, column).amax_bits());
        });
      }
      if (!kIsCommon && count > 0 && args.plain_hidden_grad.data) {
        for_each([&](int half, const Vector& each) {
          store_grad(uint16_t{}, args.plain_hidden_grad, half, each, 1.0f);
        });
      }
      if (!kIsCommon && count > 0 && args.plain_activated.data)
        store_vector<uint16_t>(args.plain_activated, row, column, count, own.activated, 1.0f);
    }
    if (step == 0) {
      totals.reduce(prescales);
      const CarriedScale of_grad(totals.grad_amax, x_scale), of_activated(totals.activated_amax, dy_scale);
      const bool carries = args.hidden_grad.other_scale;
      const float own_scale = carries ? 0.0f : float_scale(totals.grad_amax);
      grad_factor = carries ? of_grad.factor : __frcp_rn(own_scale);
      activated_factor = of_activated.factor;
      const float prescaled_scale = prescales ? float_scale(totals.prescaled_amax) : 1.0f;
      prescaled_factor = __frcp_rn(prescaled_scale);
      if (threadIdx.x == 0 && exists) {
        if (prescales) args.prescaled_scale[row] = prescaled_scale;
        if (args.weights) args.weight_grads[slot] = totals.dot;
        if (args.hidden_grad.data.data)
          args.hidden_grad_scale[row] = carries ? __frcp_rn(grad_factor) : own_scale;
        if (carries) args.hidden_grad.exponents[row] = of_grad.exponent;
        if (args.activated.other_scale) args.activated.exponents[row] = of_activated.exponent;
      }
    }
    if (step < 0 || count <= 0) continue;
    if (args.hidden_grad.data.data) {
      for_each([&](int half, const Vector& each) {
        store_grad(uint8_t{}, args.hidden_grad.data, half, each, grad_factor);
      });
    }
    if (args.activated.data.data)
      store_vector<uint8_t>(args.activated.data, row, column, count, own.activated, activated_factor);
    if (prescales) {
      for_each([&](int half, const Vector& each) {
        store_grad(uint8_t{}, args.prescaled_grad, half, factors.times(args, each, half, column),
                   prescaled_factor);
      });
    }
  }
}

// Only Hopper's dgrad takes prescales, and elsewhere they need more registers.
#if __CUDA_ARCH__ == 900
constexpr int kPrescalingBlocks = 3;
#else
constexpr int kPrescalingBlocks = 2;
#endif

// The common case has one pass, no clamps and no plain results, which frees registers for half as many
// threads again.
template <class Element, bool kGated, bool kIsCommon, bool kMayPrescale = !kIsCommon>
__global__ void __launch_bounds__(kMaxRowThreads, !kIsCommon     ? 2
                                                  : kMayPrescale ? kPrescalingBlocks
                                                                 : 3)
    activation_kernel(const __grid_constant__ ActivationGradArgs args, const __grid_constant__ UsedRows rows,
                      int passes) {
  const RowRange used = rows.wait();
  std::conditional_t<kIsCommon && kMayPrescale, HeldPrescales, FetchedPrescales<kGated>> factors;
  rows.for_each_unit<true>([&] { return ceil_div(static_cast<unsigned>(used.count), blockDim.y); },
                           [&](int unit) {
                             const int row = unit * blockDim.y + threadIdx.y;
                             differentiate_row<Element, kGated, kIsCommon, kMayPrescale>(
                                 args, kIsCommon ? 1 : passes, used.first + row, row < used.count, factors);
                           },
                           blockDim.x > kWarp);
}

// Two rows share a block where each would leave half a warp idle.
inline dim3 block_for(int pass_columns) {
  const int halves = ceil_div(pass_columns, kVector * kHalfWarp);
  const bool shares = halves > 1 && halves % 2 && 2 * halves * kHalfWarp <= kMaxRowThreads;
  return shares ? dim3(halves * kHalfWarp, 2) : block_for_rows(row_lanes(pass_columns, 1));
}

}  // namespace backward

void activation_backward(const ActivationGradArgs& args, cudaStream_t stream) {
  using namespace backward;
  const int passes = ceil_div(args.hidden.columns, kMaxRowThreads * kVector);
  const UsedRows rows(args.hidden.groups);
  LaunchShape shape = rows.shape_for_whole_rows(block_for(ceil_div(args.hidden.columns, passes)));
  const bool has_plain = args.plain_hidden_grad.data || args.plain_activated.data;
  if (passes == 1 && !has_plain && !clamps(args.hidden.activation) && args.hidden.dtype == Dtype::kBfloat16 &&
      args.hidden.activation.is_gated()) {
    if (args.prescales.factors)
      shape.shared_bytes = shape.threads.x * shape.threads.y * HeldPrescales::kThreadBytes;
    return launch(args.prescales.factors ? activation_kernel<__nv_bfloat16, true, true, true>
                                         : activation_kernel<__nv_bfloat16, true, true, false>,
                  shape, stream, args, rows, passes);
  }
  dispatch_element(args.hidden.dtype, [&](auto element) {
    using Element = decltype(element);
    launch(args.hidden.activation.is_gated() ? activation_kernel<Element, true, false>
                                             : activation_kernel<Element, false, false>,
           shape, stream, args, rows, passes);
  });
}

}  // namespace g8
