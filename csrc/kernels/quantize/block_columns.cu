// A blockwise transposed copy of bfloat16 rows, where nothing is wanted along the rows.
#include "kernels/quantize/block_columns.cuh"

namespace g8 {
namespace quantize {

__global__ void __launch_bounds__(StagedTile::kThreads, 4)
    block_columns_kernel(const __grid_constant__ TransposeArgs args) {
  __shared__ StagedTile tile;
  pdl_wait();
  const SquarePlace place(args.extents, args.groups, args.squares, block_from_the_end(), args.x_row_of_row);
  if (place.rows() <= 0) return;
  const int first_column = place.across * kBlockwiseBlock;
  tile.load<__nv_bfloat16>(args.x, args.x_row_of_row, place, first_column, args.columns);
  StagedTile::wait();
  quantize_columns(tile, place, first_column, args.columns, {args.transposed, args.transposed_scale},
                   args.form == TransposedForm::kSquare);
}

}  // namespace quantize

bool suits_block_columns(const TransposeArgs& args) {
  return (args.form == TransposedForm::kBlock || args.form == TransposedForm::kSquare) && !args.data.data &&
         !args.second_half && args.dtype == Dtype::kBfloat16 &&
         is_aligned(args.x.data, 2 * args.x.row_stride);
}

void quantize_block_columns(const TransposeArgs& args, cudaStream_t stream) {
  const int64_t blocks = int64_t{args.squares} * ceil_div(args.columns, kBlockwiseBlock);
  launch(quantize::block_columns_kernel, {blocks, StagedTile::kThreads}, stream, args);
}

}  // namespace g8
