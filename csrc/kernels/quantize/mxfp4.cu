// Quantizing weights to MXFP4, and widening its elements to e4m3.
#include "kernels/common/e2m1.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace quantize {

constexpr int kMxfp4Threads = 256;

// The kVector elements that a thread takes. The grid may run past the last row.
struct OwnVector {
  int64_t row;
  int column;

  __device__ explicit OwnVector(int columns) {
    const uint64_t index = uint64_t{blockIdx.x} * kMxfp4Threads + threadIdx.x;
    const unsigned row_vectors = columns / kVector;
    row = index / row_vectors;
    column = (index - row * row_vectors) * kVector;
  }

  static LaunchShape launch_shape(int64_t rows, int columns) {
    return {(rows * (columns / kVector) + kMxfp4Threads - 1) / kMxfp4Threads, kMxfp4Threads};
  }
};

__device__ __forceinline__ int mxfp4_scale_byte(uint32_t amax_bits, bool floor) {
  if (amax_bits >= kInfinityBits) return kE8m0Nan;
  // 6 is 1.5 * 2^2, so rceil carries into the exponent from mantissas above 1.5.
  return max(0, static_cast<int>((amax_bits + (floor ? 0 : 0x3fffff)) >> 23) - 2);
}

template <class Element>
__global__ void __launch_bounds__(kMxfp4Threads) mxfp4_kernel(const __grid_constant__ QuantizeArgs args) {
  pdl_wait();
  const OwnVector own(args.columns);
  const bool exists = own.row < args.groups.rows;
  Input<Element, false> input;
  input.load(args, own.row, own.column, exists);
  const Vector vector = input.widen();
  const int byte = mxfp4_scale_byte(max_over_lanes(vector.amax_bits(), kMxBlock / kVector), args.floor);
  if (!exists) return;

  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    codes |= uint64_t{to_e2m1(vector.values[i] * mx_reciprocal(byte))} << 4 * i;
  uint8_t* data = static_cast<uint8_t*>(args.data.data) + own.row * args.data.row_stride;
  *reinterpret_cast<uint64_t*>(data + own.column / 2) = byte == kE8m0Nan ? 0 : codes;
  if (own.column % kMxBlock == 0)
    static_cast<uint8_t*>(args.scale.data)[own.row * args.scale.row_stride + own.column / kMxBlock] = byte;
}

__global__ void __launch_bounds__(kMxfp4Threads)
    widen_kernel(InputView packed, OutputView widened, int rows, int columns) {
  pdl_wait();
  const OwnVector own(columns);
  if (own.row >= rows) return;
  const uint8_t* source = static_cast<const uint8_t*>(packed.data) + own.row * packed.row_stride;
  const uint2 codes = *reinterpret_cast<const uint2*>(source + own.column / 2);
  const E2m1Table table(kUnitE2m1Shift);
  uint8_t* target = static_cast<uint8_t*>(widened.data) + own.row * widened.row_stride;
  *reinterpret_cast<uint4*>(target + own.column) = {table(codes.x), table(codes.x >> 16), table(codes.y),
                                                    table(codes.y >> 16)};
}

}  // namespace quantize

void quantize_mxfp4(const QuantizeArgs& args, cudaStream_t stream) {
  using namespace quantize;
  dispatch_element(args.dtype, [&](auto element) {
    launch(mxfp4_kernel<decltype(element)>, OwnVector::launch_shape(args.groups.rows, args.columns), stream,
           args);
  });
}

void widen_e2m1(InputView packed, OutputView widened, int rows, int columns, cudaStream_t stream) {
  using namespace quantize;
  launch(widen_kernel, OwnVector::launch_shape(rows, columns), stream, packed, widened, rows, columns);
}

}  // namespace g8
