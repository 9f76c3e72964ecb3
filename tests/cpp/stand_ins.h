// Kernels that take the place of Blackwell's on a Hopper GPU.
#pragma once

#include "kernels/stock.h"

namespace g8::test {

// Rowwise, with float32 sums.
void launch_stock_on_hopper(const StockArrays& arrays, int sm_count, cudaStream_t stream);

StockLauncher plain_launcher(bool is_mx, bool sums_to_float);

}  // namespace g8::test
