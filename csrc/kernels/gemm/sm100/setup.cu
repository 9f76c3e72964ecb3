// Everything around CUTLASS's kernel. None of it needs Blackwell, so it is also built, and tested, for
// Hopper.
#include <algorithm>

#include "core/blocked_layout.h"
#include "kernels/common/groups.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/gemm/output_rows.cuh"
#include "kernels/gemm/sm100/types.cuh"

namespace g8 {
namespace sm100 {

constexpr int kSetupThreads = 256;
constexpr int kSetupBlocksPerSm = 2;
constexpr int kPartsPerBlock = 4;  // of the groups' scales; more than one evens out skewed groups
constexpr int kArrayAlignment = 256;
constexpr int kTileK = kBlockedColumns * kMxBlock;

G8_HOST_DEVICE int64_t blocked_bytes(int rows, int k) {
  return int64_t{ceil_div(rows, kBlockedRows)} * ceil_div(k, kTileK) * kBlockedTileBytes;
}

// The groups, by what varies between them: their rows or, for a weight gradient, their k.
class Groups {
 public:
  __device__ explicit Groups(const GemmArgs& args) : args_(args) {
    extern __shared__ int table_storage[];
    __shared__ uint2 scan_totals[kMaxScanWarps];
    GroupsView view = args.groups;
    if (args.problem.is_wgrad()) {
      view = {Grouping::kSizes, view.count, args.padded_k, &args.extents->rows,
              sizeof(GroupExtent) / sizeof(int)};
    }
    table = scan_groups(view, table_storage, scan_totals, kSetupThreads, [](int size) { return size > 0; });
    valid = table.total_rows() <= view.rows;
  }

  __device__ bool has_row(int row) const {
    const int slab = args_.groups.slab_rows();
    if (!slab) return row < table.total_rows();
    return (args_.problem.is_wgrad() ? 0 : row % slab) < table.rows(row / slab);
  }

  // Shares the output's rows among the grid's warps.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(int first, Visit visit) const {
    constexpr int kWarps = kSetupThreads / kWarp;
    for (int row = first + blockIdx.x * kWarps + threadIdx.x / kWarp; row < args_.problem.m;
         row += gridDim.x * kWarps) {
      visit(row);
    }
  }

  GroupTable table;  // its units count the groups that have work
  bool valid;

 private:
  const GemmArgs& args_;
};

// One group that has work, and where its scales go.
struct Entry {
  int group, out_row, x_row, rows, first_k, k;
  int64_t x_scale_offset, w_scale_offset;  // in bytes of their storage

  __device__ Entry(const GemmArgs& args, const GroupTable& table, int index)
      : group(table.group_of_unit(index)) {
    const Problem& problem = args.problem;
    const int slab = args.groups.slab_rows();
    out_row = slab ? group * slab : table.rows_before(group);
    if (problem.is_wgrad()) {
      x_row = 0, rows = slab, first_k = args.extents[group].first_column, k = table.rows(group);
    } else {
      x_row = out_row, rows = table.rows(group), first_k = 0, k = problem.k;
    }
    if (problem.scaling != Scaling::kMx) {
      x_scale_offset = sizeof(float) * out_row, w_scale_offset = sizeof(float) * index * problem.n;
    } else if (problem.is_wgrad()) {
      x_scale_offset = blocked_bytes(rows, first_k), w_scale_offset = blocked_bytes(problem.n, first_k);
    } else {
      // Each earlier group has rounded up by less than one tile.
      x_scale_offset = (out_row / kBlockedRows + index) * blocked_bytes(1, k);
      w_scale_offset = index * blocked_bytes(problem.n, k);
    }
  }
};

template <class Element>
__device__ __forceinline__ void put(void* array, int index, const Element& value) {
  static_cast<Element*>(array)[index] = value;
}

__device__ __forceinline__ void describe(const GemmArgs& args, const CutlassArrays& arrays,
                                         const Entry& entry, int index) {
  const auto bytes = [](const void* data) { return static_cast<const uint8_t*>(data); };
  const GroupShape shape{args.problem.n, entry.rows, entry.k};
  const OutputView& out = arrays.staged.data ? arrays.staged : args.out;
  put(arrays.shapes, index, shape);
  arrays.w[index] = bytes(args.w.data) + entry.group * args.w.group_stride + entry.first_k;
  arrays.x[index] = bytes(args.x.data) + entry.x_row * args.x.row_stride + entry.first_k;
  arrays.out[index] = static_cast<uint8_t*>(out.data) +
                      entry.out_row * out.row_stride * (args.problem.has_float_output ? 4 : 2);
  // A lone row may come with any stride, but a descriptor's must be aligned.
  put(arrays.w_strides, index, OperandStride{args.problem.n > 1 ? args.w.row_stride : kVectorBytes, {}, {}});
  put(arrays.x_strides, index, OperandStride{entry.rows > 1 ? args.x.row_stride : kVectorBytes, {}, {}});
  put(arrays.out_strides, index, OutputStride{{}, entry.rows > 1 ? out.row_stride : kVectorBytes, {}});
  arrays.x_scale[index] = arrays.x_scale_storage + entry.x_scale_offset;
  arrays.w_scale[index] = args.w_scale_is_blocked
                              ? bytes(args.w_scale.data) + entry.group * args.w_scale.group_stride
                              : arrays.w_scale_storage + entry.w_scale_offset;
  put<ScaleLayout>(arrays.w_scale_layouts, index, BlockedScales::tile_atom_to_shape_SFA(shape));
  put<ScaleLayout>(arrays.x_scale_layouts, index, BlockedScales::tile_atom_to_shape_SFB(shape));
  if (arrays.bias) arrays.bias[index] = arrays.bias_storage + int64_t{index} * args.problem.n;
}

// A block's share of one entry's copying.
struct Part {
  int first, step;

  __device__ __forceinline__ void copy_floats(const InputFactors& from, Dtype dtype, int group, int first_row,
                                              int rows, void* to) const {
    for (int row = first; row < rows; row += step) {
      put(to, row,
          load_float(from.data, dtype, group * from.group_stride + (first_row + row) * from.row_stride));
    }
  }

  // Padding is zeroed, because it may otherwise be the NaN scale.
  __device__ __forceinline__ void block_scales(const InputFactors& from, const Entry& entry, int first_row,
                                               int rows, uint8_t* to) const {
    const int columns = ceil_div(entry.k, kMxBlock), across = ceil_div(columns, kBlockedColumns);
    const uint8_t* corner = static_cast<const uint8_t*>(from.data) + entry.group * from.group_stride +
                            first_row * from.row_stride + entry.first_k / kMxBlock * from.k_stride;
    for (int64_t word = first; word < int64_t{round_up(rows, kBlockedRows)} * across; word += step) {
      const int row = word / across, column = word % across * kBlockedColumns;
      uint32_t value = 0;
#pragma unroll
      for (int i = 0; i < kBlockedColumns; ++i) {
        if (row < rows && column + i < columns)
          value |= corner[row * from.row_stride + (column + i) * from.k_stride] << 8 * i;
      }
      *reinterpret_cast<uint32_t*>(to + blocked_offset(row, column, across)) = value;
    }
  }
};

__device__ __forceinline__ void copy_factors(const GemmArgs& args, const CutlassArrays& arrays,
                                             const Entry& entry, int index, const Part& part) {
  const int n = args.problem.n;
  uint8_t* x_scales = arrays.x_scale_storage + entry.x_scale_offset;
  uint8_t* w_scales = arrays.w_scale_storage + entry.w_scale_offset;
  if (args.problem.scaling == Scaling::kMx) {
    part.block_scales(args.x_scale, entry, entry.x_row, entry.rows, x_scales);
    if (!args.w_scale_is_blocked) part.block_scales(args.w_scale, entry, 0, n, w_scales);
  } else {
    part.copy_floats(args.x_scale, Dtype::kFloat32, entry.group, entry.out_row, entry.rows, x_scales);
    part.copy_floats(args.w_scale, Dtype::kFloat32, entry.group, 0, n, w_scales);
  }
  if (arrays.bias)
    part.copy_floats(args.bias, args.bias_dtype, entry.group, 0, n, arrays.bias_storage + int64_t{index} * n);
}

__global__ void __launch_bounds__(kSetupThreads, kSetupBlocksPerSm)
    setup_kernel(const __grid_constant__ GemmArgs args, const __grid_constant__ CutlassArrays arrays) {
  pdl_wait();
  const Groups groups(args);
  const int busy = groups.valid ? groups.table.total_units() : 0;
  for (int index = blockIdx.x * kSetupThreads + threadIdx.x; index < arrays.entries;
       index += gridDim.x * kSetupThreads) {
    // CUTLASS's kernel would store stale sums for a k of 0, so an entry with no work has no tiles at all.
    index < busy ? describe(args, arrays, Entry(args, groups.table, index), index)
                 : put(arrays.shapes, index, GroupShape{0, 0, 0});
  }
  const int parts = ceil_div(kPartsPerBlock * gridDim.x, max(busy, 1));
  for (int item = blockIdx.x; item < busy * parts; item += gridDim.x) {
    const Part part{item / busy * kSetupThreads + static_cast<int>(threadIdx.x), parts * kSetupThreads};
    copy_factors(args, arrays, Entry(args, groups.table, item % busy), item % busy, part);
  }
  if (groups.valid && !args.zero_unused_rows && !args.problem.is_wgrad()) return;
  groups.for_each_row(groups.valid && !args.groups.slab_rows() ? groups.table.total_rows() : 0, [&](int row) {
    if (!groups.valid || !groups.has_row(row)) fill_row(args, row, groups.valid);
  });
}

template <class Staged, class Out>
__global__ void __launch_bounds__(kSetupThreads, kSetupBlocksPerSm)
    finish_kernel(const __grid_constant__ GemmArgs args, OutputView staged) {
  pdl_wait();
  const Groups groups(args);
  if (!groups.valid) return;
  groups.for_each_row(0, [&](int row) {
    if (!groups.has_row(row)) return;
    for (int column = threadIdx.x % kWarp; column < args.problem.n; column += kWarp) {
      static_cast<Out*>(args.out.data)[row * args.out.row_stride + column] =
          Out(static_cast<const Staged*>(staged.data)[row * staged.row_stride + column]);
    }
  });
}

LaunchShape grid_for(const GemmArgs& args, int sm_count) {
  return {sm_count * kSetupBlocksPerSm, kSetupThreads, table_bytes(args.problem.groups)};
}

}  // namespace sm100

CutlassArrays carve_cutlass_arrays(const CutlassKernel& kernel, const GemmArgs& args, int sm_count,
                                   void* scratch) {
  using namespace sm100;
  const Problem& problem = args.problem;
  CutlassArrays arrays{};
  const int64_t entries = arrays.entries = std::min(problem.groups, problem.m), n = problem.n;
  const auto take = [&](auto& pointer, int64_t bytes) {
    pointer = reinterpret_cast<std::decay_t<decltype(pointer)>>(reinterpret_cast<uintptr_t>(scratch) +
                                                                arrays.total_bytes);
    arrays.total_bytes += round_up(bytes, kArrayAlignment);
  };
  take(arrays.workspace, kernel.workspace_bytes(entries, sm_count));
  take(arrays.shapes, entries * sizeof(GroupShape));
  for (const void*** pointers : {&arrays.w, &arrays.x, &arrays.w_scale, &arrays.x_scale})
    take(*pointers, entries * sizeof(void*));
  take(arrays.out, entries * sizeof(void*));
  for (void** strides : {&arrays.w_strides, &arrays.x_strides})
    take(*strides, entries * sizeof(OperandStride));
  take(arrays.out_strides, entries * sizeof(OutputStride));
  for (void** layouts : {&arrays.w_scale_layouts, &arrays.x_scale_layouts})
    take(*layouts, entries * sizeof(ScaleLayout));
  if (args.bias.data) {
    take(arrays.bias, entries * sizeof(void*));
    take(arrays.bias_storage, entries * n * sizeof(float));
  }

  if (problem.scaling != Scaling::kMx) {
    take(arrays.x_scale_storage, problem.m * sizeof(float));
    take(arrays.w_scale_storage, entries * n * sizeof(float));
  } else if (problem.is_wgrad()) {
    take(arrays.x_scale_storage, blocked_bytes(problem.m / problem.groups, args.padded_k));
    take(arrays.w_scale_storage, blocked_bytes(n, args.padded_k));
  } else {
    take(arrays.x_scale_storage, (problem.m / kBlockedRows + entries) * blocked_bytes(1, problem.k));
    take(arrays.w_scale_storage, args.w_scale_is_blocked ? 0 : entries * blocked_bytes(n, problem.k));
  }

  const int element_bytes = problem.has_float_output ? 4 : 2;
  if (args.out_dtype == Dtype::kFloat16 ||
      !is_aligned(args.out.data, (args.out.row_stride | n) * element_bytes)) {
    arrays.staged.row_stride = round_up(n, kVectorBytes / element_bytes);
    take(arrays.staged.data, problem.m * arrays.staged.row_stride * element_bytes);
  }
  return arrays;
}

void set_up_cutlass_arrays(const GemmArgs& args, const CutlassArrays& arrays, int sm_count,
                           cudaStream_t stream) {
  launch(sm100::setup_kernel, sm100::grid_for(args, sm_count), stream, args, arrays);
}

void finish_staged(const GemmArgs& args, const CutlassArrays& arrays, int sm_count, cudaStream_t stream) {
  using namespace sm100;
  const auto kernel = args.out_dtype == Dtype::kFloat32   ? finish_kernel<float, float>
                      : args.out_dtype == Dtype::kFloat16 ? finish_kernel<float, __half>
                                                          : finish_kernel<__nv_bfloat16, __nv_bfloat16>;
  launch(kernel, grid_for(args, sm_count), stream, args, arrays.staged);
}

}  // namespace g8
