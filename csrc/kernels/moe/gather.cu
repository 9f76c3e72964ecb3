// Sums and dot products of rows that an index picks: the weighted combine, the gather and their gradients.
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/moe/moe.h"

namespace g8 {
namespace moe {

constexpr int kGatherThreads = 128;
constexpr int kThreadColumns = 8;
constexpr int kMaxEarlyBlocks = 1024;
constexpr int kConditionalBlocks = 4096;
// With few picks, a thread takes more columns, to keep as many loads in flight. A small call needs its
// threads.
constexpr int kFewPicks = 2, kFewPicksColumns = 16, kMinFewPicksElements = 4 << 20;

// A negative row reads as zeros.
template <class Element, int kColumns = kThreadColumns>
__device__ __forceinline__ Elements<Element, kColumns> load_run(const InputView& rows, int row, int column,
                                                                int columns) {
  Elements<Element, kColumns> run;
  run.load(static_cast<const Element*>(rows.data) + row * rows.row_stride + column,
           row < 0 ? 0 : columns - column);
  return run;
}

template <class Element, int kColumns>
__device__ __forceinline__ void store_run(Element* target, const float (&values)[kColumns], int count) {
  struct alignas(kVectorBytes) {
    Element elements[kColumns];
  } run;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) run.elements[i] = Element(values[i]);
  if (count >= kColumns && is_aligned(target, 0)) {
    *reinterpret_cast<decltype(run)*>(target) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    if (i < count) target[i] = run.elements[i];
  }
}

struct Sums {
  const void* weights;
  Dtype weight_dtype;
  OutputView out;
  Dtype out_dtype;
  unsigned blocks_across;
};

// One block's columns of one result.
template <class Element, int kRowsInFlight, int kColumns, bool kKeepsDtype>
__device__ __forceinline__ void sum_rows(const GatherArgs& args, const Sums& wanted, unsigned block,
                                         bool reads_early) {
  const int64_t result = block / wanted.blocks_across;
  const int column = (block % wanted.blocks_across * blockDim.x + threadIdx.x) * kColumns;
  int rows[kRowsInFlight];
  const auto read_index = [&](int first, auto read) {
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i)
      rows[i] = first + i < args.picks ? read(args.index + result * args.picks + first + i) : -1;
  };
  if (reads_early) read_index(0, [](const int* entry) { return __ldcg(entry); });
  pdl_wait();
  if (column >= args.columns) return;
  float sums[kColumns] = {};
#pragma unroll 1
  for (int first = 0; first < args.picks; first += kRowsInFlight) {
    if (first > 0 || !reads_early) read_index(first, [](const int* entry) { return *entry; });
    float factors[kRowsInFlight];
    Elements<Element, kColumns> runs[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t entry = result * args.picks + first + i;
      const bool exists = first + i < args.picks;
      factors[i] = exists && wanted.weights ? load_float(wanted.weights, wanted.weight_dtype, entry) : 1.0f;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i)
      runs[i] = load_run<Element, kColumns>(args.rows, rows[i], column, args.columns);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (rows[i] < 0) continue;  // its weight may be NaN
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[j] = fmaf(runs[i][j], factors[i], sums[j]);
    }
  }
  const OutputView& out = wanted.out;
  const auto store_as = [&](auto* data) {
    store_run(data + result * out.row_stride + column, sums, args.columns - column);
  };
  if constexpr (kKeepsDtype) return store_as(static_cast<Element*>(out.data));
  if (wanted.out_dtype == Dtype::kBfloat16) return store_as(static_cast<__nv_bfloat16*>(out.data));
  if (wanted.out_dtype == Dtype::kFloat16) return store_as(static_cast<__half*>(out.data));
  store_as(static_cast<float*>(out.data));
}

template <class Element, int kRowsInFlight, int kColumns = kThreadColumns, bool kKeepsDtype = true>
__global__ void __launch_bounds__(kGatherThreads)
    sum_kernel(const __grid_constant__ GatherArgs args, const __grid_constant__ Sums wanted) {
  // Reading a final index early saves a small grid a trip to memory. That must bypass L1.
  const bool reads_early = args.index_is_final && gridDim.x <= kMaxEarlyBlocks;
  sum_rows<Element, kRowsInFlight, kColumns, kKeepsDtype>(args, wanted, blockIdx.x, reads_early);
}

// Its blocks are few, since launching them is all the time that it takes where the condition is false.
template <class Element>
__global__ void __launch_bounds__(kGatherThreads)
    conditional_sum_kernel(const __grid_constant__ GatherArgs args, const __grid_constant__ Sums wanted) {
  pdl_wait();
  if (!*args.condition) return;
#pragma unroll 1
  for (unsigned block = blockIdx.x; block < args.count * wanted.blocks_across; block += gridDim.x)
    sum_rows<Element, 8, kThreadColumns, false>(args, wanted, block, false);
}

// A warp for each entry of the index.
template <class Element>
__global__ void __launch_bounds__(kGatherThreads)
    dot_kernel(const __grid_constant__ GatherArgs args, InputView others, float* dots) {
  pdl_wait();
  const int64_t entry = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (entry >= int64_t{args.count} * args.picks) return;
  const int row = args.index[entry], result = entry / args.picks;
  float sum = 0.0f;
#pragma unroll 2
  for (int column = threadIdx.x * kThreadColumns; row >= 0 && column < args.columns;
       column += kWarp * kThreadColumns) {
    const auto a = load_run<Element>(args.rows, row, column, args.columns);
    const auto b = load_run<Element>(others, result, column, args.columns);
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) sum = fmaf(a[i], b[i], sum);
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (threadIdx.x == 0) dots[entry] = sum;
}

}  // namespace moe

void gather_sum(const GatherArgs& args, const void* weights, Dtype weight_dtype, OutputView out,
                Dtype out_dtype, cudaStream_t stream) {
  using namespace moe;
  const bool converts = out_dtype != args.dtype;
  const bool has_few = !args.condition && !converts && args.picks <= kFewPicks &&
                       int64_t{args.count} * args.columns >= kMinFewPicksElements;
  const int thread_columns = has_few ? kFewPicksColumns : kThreadColumns;
  const unsigned across = ceil_div(args.columns, kGatherThreads * thread_columns);
  const int threads = round_up(ceil_div(args.columns, across * thread_columns), kWarp);
  const int64_t blocks = int64_t{args.count} * across;
  const Sums wanted{weights, weight_dtype, out, out_dtype, across};
  dispatch_element(args.dtype, [&](auto element) {
    using Element = decltype(element);
    if (args.condition)
      return launch(conditional_sum_kernel<Element>,
                    {std::min<int64_t>(blocks, kConditionalBlocks), dim3(threads)}, stream, args, wanted);
    launch(converts         ? sum_kernel<Element, 8, kThreadColumns, false>
           : has_few        ? sum_kernel<Element, kFewPicks, kFewPicksColumns>
           : args.picks > 4 ? sum_kernel<Element, 8>
                            : sum_kernel<Element, 4>,
           {blocks, dim3(threads)}, stream, args, wanted);
  });
}

void gather_dot(const GatherArgs& args, InputView others, float* dots, cudaStream_t stream) {
  using namespace moe;
  constexpr int kWarps = kGatherThreads / kWarp;
  dispatch_element(args.dtype, [&](auto element) {
    launch(dot_kernel<decltype(element)>,
           {ceil_div(int64_t{args.count} * args.picks, kWarps), dim3(kWarp, kWarps)}, stream, args, others,
           dots);
  });
}

}  // namespace g8
