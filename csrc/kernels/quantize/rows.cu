// The quantizer for one scale a row.
#include "kernels/quantize/rows.cuh"

#include "kernels/common/used_rows.cuh"

namespace g8 {
namespace quantize {

template <class Input, bool kFoldMx, bool kLong, int kVectors, bool kLoops>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    rows_kernel(const __grid_constant__ QuantizeArgs args, const __grid_constant__ UsedRows rows) {
  const RowRange used = rows.wait<kLoops>();
  const auto quantize_unit = [&](int unit) {
    const int row = unit * blockDim.y + threadIdx.y;
    quantize_row<Input, kFoldMx, kLong, kVectors>(args, used.first + row, row < used.count);
  };
  rows.for_each_unit<kLoops>([&] { return ceil_div(static_cast<unsigned>(used.count), blockDim.y); },
                             quantize_unit);
}

template <class Input, bool kLong, int kVectors, bool kLoops>
void launch_rows(const QuantizeArgs& args, bool fold_mx, int lanes, cudaStream_t stream) {
  const UsedRows rows(args.groups);
  launch(fold_mx ? rows_kernel<Input, true, kLong, kVectors, kLoops>
                 : rows_kernel<Input, false, kLong, kVectors, kLoops>,
         rows.shape_for_whole_rows(block_for_rows(lanes)), stream, args, rows);
}

}  // namespace quantize

void quantize_rows(const QuantizeArgs& args, bool fold_mx, cudaStream_t stream) {
  using namespace quantize;
  const int lanes = row_lanes(args.columns, 2), fewer_lanes = row_lanes(args.columns, 3);
  dispatch_input(args, [&](auto input) {
    using In = decltype(input);
    if (lanes > kMaxRowThreads)
      return launch_rows<In, true, 2, true>(args, fold_mx, kMaxRowThreads / 2, stream);
    if (UsedRows(args.groups).needs_loop())
      return launch_rows<In, false, 2, true>(args, fold_mx, lanes, stream);
    // Idle lanes hold registers that would keep loads in flight. Three vectors fit if they are 16-bit and
    // ungated.
    if constexpr (sizeof(In) < 2 * kVector * sizeof(__half)) {
      if (fewer_lanes * 3 < lanes * 2)
        return launch_rows<In, false, 3, false>(args, fold_mx, fewer_lanes, stream);
    }
    launch_rows<In, false, 2, false>(args, fold_mx, lanes, stream);
  });
}

}  // namespace g8
