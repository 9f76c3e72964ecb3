// Quantizing along both dimensions from one read. A block takes a 128x128 square of one group and a thread an
// 8x8 patch of that, so the transposition happens in registers.
//
// Lines are a square's 128 rows and then its 128 columns; thread i looks after the scale of line i.
#include "kernels/common/square_place.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace quantize {

constexpr int kSquare = kBlockwiseBlock;
constexpr int kPatch = 8;
constexpr int kLines = 2 * kSquare;

struct Square : SquarePlace {
  int first_column;
  int patch_row;  // the thread's, within the square
  int patch_column;

  __device__ Square(const TransposeArgs& args, unsigned block)
      : SquarePlace(args.extents, args.groups, args.squares, block, args.x_row_of_row && !args.data.data) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    first_column = across * kSquare;
    // A warp is 8 patches down and 4 across, so that both orientations are stored in whole sectors.
    patch_row = (warp / 4 * 8 + lane / 4) * kPatch;
    patch_column = (warp % 4 * 4 + lane % 4) * kPatch;
  }
};

// A row of a patch that is in FP8 already, as a frozen weight is.
class Fp8Elements {
 public:
  __device__ __forceinline__ void load(const TransposeArgs& args, const Square& square, int row, int column,
                                       int count) {
    bytes_ = 0, scale_ = 0.0f;
    if (count <= 0) return;
    const uint8_t* source =
        static_cast<const uint8_t*>(args.x.data) + square.row(row) * args.x.row_stride + column;
    if (count >= kPatch) {
      bytes_ = *reinterpret_cast<const uint64_t*>(source);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) bytes_ |= uint64_t{source[i]} << 8 * i;
    }
    const Prequantized& source_format = args.prequantized;
    const InputFactors& scales = source_format.scale;
    const int64_t index = square.group * scales.group_stride +
                          (square.first_row + row) / source_format.block_rows * scales.row_stride +
                          column / source_format.block_columns * scales.k_stride;
    scale_ = source_format.scale_dtype == Dtype::kE8m0
                 ? e8m0_to_float(static_cast<const uint8_t*>(scales.data)[index])
                 : static_cast<const float*>(scales.data)[index];
  }

  __device__ __forceinline__ float operator[](int i) const {
    const float2 pair = e4m3x2_to_float2(bytes_ >> i / 2 * 16);
    return (i % 2 ? pair.y : pair.x) * scale_;
  }

  __device__ __forceinline__ void forget_floats() {}

 private:
  uint64_t bytes_;
  float scale_;
};

// Anything outside the group or the tensor reads as zero.
template <class Element>
class Patch {
  static constexpr bool kFp8 = std::is_same_v<Element, uint8_t>;

 public:
  __device__ __forceinline__ Patch(const TransposeArgs& args, const Square& square) {
    const int column = square.first_column + square.patch_column;
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        const int row = square.patch_row + i;
        rows_[i].load(args, square, row, column, row < square.rows() ? args.columns - column : 0);
      }
    } else {
      int x_rows[kPatch];
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        const int row = square.row(square.patch_row + i);
        x_rows[i] = args.x_row_of_row && square.patch_row + i < square.rows() ? args.x_row_of_row[row] : row;
      }
      const int half = args.second_half ? square.extent.rows / 2 : 0;
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        const int row = square.patch_row + i;
        const bool is_second = half && square.first_row + row >= half;
        const auto* x = static_cast<const Element*>(is_second ? args.second_half : args.x.data);
        rows_[i].load(x + (x_rows[i] - (square.group + is_second) * half) * args.x.row_stride + column,
                      row < square.rows() ? args.columns - column : 0);
      }
    }
  }

  template <bool kColumn>
  __device__ __forceinline__ float at(int line, int i) const {
    return kColumn ? rows_[i][line] : rows_[line][i];
  }

  // Over the 32 elements of the line that four lanes hold.
  template <bool kColumn>
  __device__ __forceinline__ uint32_t amax_bits(int line) const {
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) amax = max_or_nan(amax, fabsf(at<kColumn>(line, i)));
    uint32_t bits = __float_as_uint(amax);
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, kColumn ? 4 : 1));
    return max(bits, __shfl_xor_sync(kAllLanes, bits, kColumn ? 8 : 2));
  }

  template <bool kColumn>
  __device__ __forceinline__ uint2 to_e4m3(int line, float factor) const {
    const auto word = [&](int i) {
      return to_e4m3x4(at<kColumn>(line, i) * factor, at<kColumn>(line, i + 1) * factor,
                       at<kColumn>(line, i + 2) * factor, at<kColumn>(line, i + 3) * factor);
    };
    return {word(0), word(4)};
  }

  __device__ __forceinline__ void forget_floats() {
#pragma unroll
    for (auto& row : rows_) row.forget_floats();
  }

 private:
  std::conditional_t<kFp8, Fp8Elements, Elements<std::conditional_t<kFp8, float, Element>, kPatch>>
      rows_[kPatch];
};

// The maximum of this thread's line within the square, or of the whole square.
template <class Element>
__device__ __forceinline__ uint32_t line_amax(Patch<Element>& patch, const Square& square, bool whole) {
  __shared__ uint32_t parts[kSquare / kMxBlock][kLines];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const uint32_t of_row = patch.template amax_bits<false>(i), of_column = patch.template amax_bits<true>(i);
    if (square.patch_column % kMxBlock == 0)
      parts[square.patch_column / kMxBlock][square.patch_row + i] = of_row;
    if (square.patch_row % kMxBlock == 0)
      parts[square.patch_row / kMxBlock][kSquare + square.patch_column + i] = of_column;
  }
  patch.forget_floats();
  __syncthreads();
  uint32_t amax = 0;
#pragma unroll
  for (const auto& part : parts) amax = max(amax, part[threadIdx.x]);
  return whole ? max_over_block(amax) : amax;
}

// This thread's line, in the terms of its own orientation.
struct Line {
  bool is_column;
  bool exists;
  int index;

  __device__ Line(const TransposeArgs& args, const Square& square) : is_column(threadIdx.x >= kSquare) {
    const int offset = threadIdx.x % kSquare;
    index = is_column ? square.first_column + offset : square.row(offset);
    exists = is_column ? index < args.columns : args.data.data && offset < square.rows();
  }

  // Whether it has one scale with its neighbours.
  __device__ bool shares_scale(const TransposeArgs& args) const {
    return args.form == (is_column ? TransposedForm::kMatrix : TransposedForm::kTensor);
  }

  __device__ uint32_t* amax(const TransposeArgs& args, const Square& square) const {
    const int entry = shares_scale(args) ? 0 : index;
    return is_column ? args.column_amax + int64_t{square.group} * args.columns + entry
                     : args.row_amax + entry;
  }
};

template <class Element>
constexpr int kBlocksPerSm = sizeof(Element) == 2 ? 3 : 2;

template <class Element>
__global__ void __launch_bounds__(kLines, kBlocksPerSm<Element>)
    amax_squares_kernel(const __grid_constant__ TransposeArgs args) {
  pdl_wait();
  const Square square(args, blockIdx.x);
  if (square.rows() <= 0) return;
  Patch<Element> patch(args, square);
  const bool is_matrix = args.form == TransposedForm::kMatrix;
  uint32_t amax = line_amax(patch, square, is_matrix);
  const Line line(args, square);
  if (line.shares_scale(args)) amax = max_over_lanes(amax, kWarp);
  if (line.exists && (!line.shares_scale(args) || threadIdx.x % (is_matrix ? kSquare : kWarp) == 0))
    atomicMax(line.amax(args, square), amax);
}

// Writes one orientation. `factors` holds each line's reciprocal scale or, when folding, its scale byte; for
// MX it receives each line's four scale bytes.
template <bool kColumn, bool kMx, class Element>
__device__ __forceinline__ void store_lines(const TransposeArgs& args, const Square& square,
                                            const Patch<Element>& patch, uint32_t* factors) {
  const OutputView& data = kColumn ? args.transposed : args.data;
  const int first_line = kColumn ? square.first_column + square.patch_column : square.row(square.patch_row);
  const int lines = kColumn ? args.columns - first_line : square.rows() - square.patch_row;
  const int in_group = square.first_row + square.patch_row;
  const int position =
      kColumn ? square.extent.first_column + in_group : square.first_column + square.patch_column;
  const int room =
      kColumn ? round_up(square.extent.rows, args.alignment) - in_group : args.columns - position;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    uint32_t& factor = factors[(kColumn ? kSquare + square.patch_column : square.patch_row) + i];
    const bool wanted = i < lines && room > 0;
    uint2 bytes;
    if constexpr (kMx) {
      const int byte = mx_scale_byte(patch.template amax_bits<kColumn>(i), args.floor);
      bytes = patch.template to_e4m3<kColumn>(i, mx_reciprocal(byte));
      if (args.form == TransposedForm::kFolded) {
        bytes = {fold_word(bytes.x, byte, factor), fold_word(bytes.y, byte, factor)};
      } else if (position % kMxBlock == 0) {
        reinterpret_cast<uint8_t*>(&factor)[position % kSquare / kMxBlock] = byte;
      }
    } else {
      bytes = patch.template to_e4m3<kColumn>(i, __uint_as_float(factor));
    }
    uint8_t* target = static_cast<uint8_t*>(data.data) + (first_line + i) * data.row_stride + position;
    if (wanted && (kColumn || room >= kPatch)) {
      *reinterpret_cast<uint2*>(target) = bytes;
    } else if (wanted) {
#pragma unroll 1
      for (int j = 0; j < room; ++j) target[j] = (j < 4 ? bytes.x : bytes.y) >> j % 4 * 8;
    }
  }
}

template <class Element, bool kMx>
__global__ void __launch_bounds__(kLines, kBlocksPerSm<Element>)
    transposed_kernel(const __grid_constant__ TransposeArgs args) {
  __shared__ uint32_t factors[kLines];
  pdl_wait();
  const Square square(args, block_from_the_end());
  if (square.rows() <= 0) return;
  const Line line(args, square);
  uint32_t amax = args.column_amax && line.exists ? *line.amax(args, square) : 0;
  Patch<Element> patch(args, square);
  const OutputFactors& scales = line.is_column ? args.transposed_scale : args.scale;
  const int block = (line.is_column ? square.transposed_column() : square.first_column) / kSquare;

  if (args.form != TransposedForm::kMx) {
    const bool is_local = !kMx && !args.column_amax;
    if (is_local) amax = line_amax(patch, square, args.form == TransposedForm::kSquare);
    const int byte = mx_scale_byte(amax, args.floor);
    const float scale = kMx ? folded_scale(byte) : float_scale(amax);
    factors[threadIdx.x] = kMx ? byte : __float_as_uint(__frcp_rn(scale));

    if (line.exists && (is_local || (line.is_column ? square.first_row : square.first_column) == 0)) {
      static_cast<float*>(scales.data)[square.group * scales.group_stride + line.index * scales.row_stride +
                                       block * scales.k_stride] = scale;
    }
    __syncthreads();
  }
  if (args.data.data) store_lines<false, kMx>(args, square, patch, factors);
  patch.forget_floats();
  store_lines<true, kMx>(args, square, patch, factors);

  if (kMx && args.form == TransposedForm::kMx) {
    __syncthreads();
    if (!line.exists) return;
    // A word at a time, except at the end of a row of scales.
    uint8_t* target = static_cast<uint8_t*>(scales.data) + line.index * scales.row_stride + 4 * block;
    const int count = line.is_column ? 4 : ceil_div(args.columns - square.first_column, kMxBlock);
    if (count >= 4) *reinterpret_cast<uint32_t*>(target) = factors[threadIdx.x];
    for (int i = 0; count < 4 && i < count; ++i) target[i] = byte_of(factors[threadIdx.x], i);
  }
}

}  // namespace quantize

void quantize_transposed(const TransposeArgs& args, cudaStream_t stream) {
  using namespace quantize;
  if (suits_block_columns(args)) return quantize_block_columns(args, stream);
  const LaunchShape shape{int64_t{args.squares} * ceil_div(args.columns, kSquare), kLines};
  const bool by_mx = args.form == TransposedForm::kMx || args.form == TransposedForm::kFolded;
  const auto launch_for = [&](auto element) {
    using Element = decltype(element);
    if (args.column_amax && !args.knows_maxima) launch(amax_squares_kernel<Element>, shape, stream, args);
    launch(by_mx ? transposed_kernel<Element, true> : transposed_kernel<Element, false>, shape, stream, args);
  };
  args.dtype == Dtype::kE4m3 ? launch_for(uint8_t{}) : dispatch_element(args.dtype, launch_for);
}

}  // namespace g8
