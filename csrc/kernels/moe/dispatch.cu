// Bringing tokens to their experts' rows in FP8. A block takes one token, or one slot if each has its own
// weight.
//
// When the kernel routes for itself, more blocks follow those. They write the groups' ends, and ask L2 for
// the start of the first slots' weights, since memory would otherwise idle until the GEMM begins.
#include <algorithm>

#include "kernels/common/fp8_rows.cuh"
#include "kernels/layout/layout.h"
#include "kernels/moe/slots.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace moe {

using namespace quantize;

constexpr int kMaxDispatchThreads = 512;
constexpr int kMinRoutingThreads = 256;
constexpr int kPrefetchBytes = 4 << 20;
constexpr int kPrefetchBlocks = 128;
[[maybe_unused]] constexpr int kPrefetchSlots = 8;
[[maybe_unused]] constexpr int kPrefetchPiece = 2048;  // bytes for one instruction

constexpr bool encodes_every_recipe() {
  for (const Recipe& recipe : kRecipes) {
    const FormatId id = recipe.activations.id;
    if (id != FormatId::kFp8Tensor && id != FormatId::kFp8Row && id != FormatId::kFp8Block &&
        id != FormatId::kMxfp8)
      return false;
  }
  return true;
}
static_assert(encodes_every_recipe(), "dispatch_kernel cannot write a recipe's format of activations");

// What a launch needs beside DispatchArgs.
struct DispatchPlan {
  int sources;       // blocks that take a token or a slot
  int source_slots;  // of each
  bool routes;
  int prefetch_bytes;  // by each of the other blocks
  // The result's format. A tensor's scale needs a launch that only finds the maximum first.
  ScaleGranularity granularity;
  int block_columns;
  bool has_byte_scales;
  bool finds_amax;
};

__device__ __forceinline__ void prefetch_weights(const DispatchArgs& args, const DispatchPlan& plan,
                                                 int block) {
#if __CUDA_ARCH__ >= 900
  const int slots = min(args.routing.picks.slots, kPrefetchSlots);
  if (threadIdx.x * kPrefetchPiece >= plan.prefetch_bytes || block >= kPrefetchBlocks) return;
  const int group = group_of_slot(args.routing.picks, args.routing.groups, block % slots);
  const int64_t first = int64_t{block / slots} * plan.prefetch_bytes + threadIdx.x * kPrefetchPiece;
  if (group < 0 || first + kPrefetchPiece > args.next_group_bytes) return;
  const auto* source =
      static_cast<const uint8_t*>(args.next_weights.data) + group * args.next_weights.group_stride;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source + first), "n"(kPrefetchPiece)
               : "memory");
#endif
}

// What the blocks after the sources do.
__device__ __forceinline__ void assist(const DispatchArgs& args, const DispatchPlan& plan) {
  extern __shared__ int routing_storage[];
  const int block = blockIdx.x - plan.sources, first_group = block * (blockDim.x / kWarp);
  prefetch_weights(args, plan, block);
  if (first_group >= args.routing.groups) return;
  const SlotKeys keys(args.routing, routing_storage);
  const int warps = (gridDim.x - plan.sources) * (blockDim.x / kWarp);
#pragma unroll 1
  for (int group = first_group + threadIdx.x / kWarp; group < args.routing.groups; group += warps)
    keys.end_group(group);
}

// The rows that this block's source goes to. The whole block constructs it.
class Targets {
 public:
  __device__ __forceinline__ Targets(const DispatchArgs& args, const DispatchPlan& plan)
      : args_(args), count_(plan.source_slots), rows_(args.routing.row_of_slot + blockIdx.x * count_) {
    if (plan.routes) {
      extern __shared__ int routing_storage[];
      const SlotKeys keys(args.routing, routing_storage);
      int* rows = routing_storage + args.routing.picks.slots;
      for (int pick = threadIdx.x / kWarp; pick < count_; pick += blockDim.x / kWarp) {
        const int row = keys.place_slot(blockIdx.x * count_ + pick);
        if (threadIdx.x % kWarp == 0) rows[pick] = row;
      }
      __syncthreads();
      rows_ = rows;
    }
    bool has_row = false;
    for_each_row(threadIdx.x % kWarp, kWarp, [&](int) { has_row = true; });
    exist = __any_sync(kAllLanes, has_row);
  }

  __device__ __forceinline__ void store_data(int column, uint4 data) const {
    const QuantizeArgs& tokens = args_.tokens;
    if (column < tokens.columns)
      for_each_data_row([&](int row) { store_fp8_vector(tokens.data, row, column, tokens.columns, data); });
  }

  __device__ __forceinline__ void store_data(int column, const ExpandedVector& data) const {
    const QuantizeArgs& tokens = args_.tokens;
    if (column < round_up(tokens.columns, sm90::kExpandedK))
      for_each_data_row([&](int row) { data.store(tokens.data, row, column); });
  }

  // `lanes` threads that hold the same scale share the rows.
  template <class Scale>
  __device__ __forceinline__ void store_scale(int block, Scale scale, int lane, int lanes) const {
    const OutputFactors& scales = args_.tokens.scale;
    const auto store = [&](int row) {
      static_cast<Scale*>(scales.data)[row * scales.row_stride + block * scales.k_stride] = scale;
    };
    if (!args_.scales_keep_token_order) return for_each_row(lane, lanes, store);
    if (lane == 0) store(blockIdx.x);
  }

  bool exist;

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_row(int first, int step, Visit visit) const {
#pragma unroll 2
    for (int pick = first; pick < count_; pick += step) {
      const int row = rows_[pick];
      if (row >= 0) visit(row);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_data_row(Visit visit) const {
    args_.keeps_token_order ? visit(blockIdx.x) : for_each_row(0, 1, visit);
  }

  const DispatchArgs& args_;
  int count_;
  const int* rows_;
};

// Finds and stores the scale of the block that a vector is in, and gives the vector in FP8.
template <class BlockScale>
__device__ __forceinline__ uint4 encode_block(const QuantizeArgs& args, const Targets& targets, int column,
                                              const Vector& vector) {
  const BlockScale scale(vector, args);
  const int block = column / BlockScale::kBlock;
  constexpr int kLanes = BlockScale::kBlock / kVector;
  if (block * BlockScale::kBlock < args.columns)
    targets.store_scale(block, scale.stored, threadIdx.x % kLanes, kLanes);
  return vector.to_e4m3(scale.reciprocal());
}

// A token waits in registers between finding its maximum and scaling it. One too long for them is read again.
template <class Element, bool kExpands>
__global__ void __launch_bounds__(kMaxDispatchThreads, sizeof(Element) == 2 ? 2 : 1)
    dispatch_kernel(const __grid_constant__ DispatchArgs args, const __grid_constant__ DispatchPlan plan) {
  pdl_wait();
  if (blockIdx.x >= plan.sources) return assist(args, plan);
  if (args.condition && !plan.routes && !*args.condition) return;
  const QuantizeArgs& tokens = args.tokens;
  const int token = args.weights ? blockIdx.x / args.picks : blockIdx.x;
  const float weight = args.weights ? load_float(args.weights, args.weight_dtype, blockIdx.x) : 1.0f;
  const int step = blockDim.x * kVector, pass_columns = step * kVectorsPerThread;
  const auto column = [&](int first, int i) {
    return first + i * step + static_cast<int>(threadIdx.x) * kVector;
  };
  Input<Element, false> inputs[kVectorsPerThread];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) inputs[i].load(tokens, token, column(first, i), true);
  };
  const auto weighted = [&](int i) {
    Vector vector = inputs[i].widen();
    if (args.weights) vector.apply([&](float x) { return x * weight; });
    return vector;
  };

  load(0);
  const Targets targets(args, plan);
  if (!targets.exist) return;
  const bool by_row = !kExpands && (plan.granularity == ScaleGranularity::kRow || args.fold);
  uint32_t amax = 0;
  if (by_row || plan.finds_amax) {
#pragma unroll 1
    for (int first = 0; first < tokens.columns; first += pass_columns) {
      if (first > 0) load(first);
#pragma unroll
      for (int i = 0; i < kVectorsPerThread; ++i) amax = max(amax, weighted(i).amax_bits());
    }
    amax = max_over_block(amax);
    if (plan.finds_amax) {
      if (threadIdx.x == 0) atomicMax(static_cast<uint32_t*>(tokens.scale.data), amax);
      return;
    }
  }
  const RowScale<true> folded(amax, tokens);
  const float scale =
      !by_row ? plan.granularity == ScaleGranularity::kTensor ? *static_cast<float*>(tokens.scale.data) : 1.0f
      : args.fold ? folded.value
                  : float_scale(amax, tokens);
  if (by_row) targets.store_scale(0, scale, threadIdx.x, blockDim.x);

#pragma unroll 1
  for (int first = 0; first < tokens.columns; first += pass_columns) {
    if (tokens.columns > pass_columns) load(first);
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      inputs[i].forget_floats();
      const Vector vector = weighted(i);
      const int own = column(first, i);
      if constexpr (kExpands) {
        targets.store_data(own, expanded_mx(vector, tokens));
        continue;
      }
      const uint4 data = args.fold ? folded.encode(vector, vector.amax_bits())
                         : plan.granularity != ScaleGranularity::kBlock ? vector.to_e4m3(__frcp_rn(scale))
                         : plan.has_byte_scales ? encode_block<MxScale>(tokens, targets, own, vector)
                                                : encode_block<BlockwiseScale>(tokens, targets, own, vector);
      targets.store_data(own, data);
    }
  }
}

// The same for tokens that are quantized already.
__global__ void __launch_bounds__(kMaxDispatchThreads)
    move_kernel(const __grid_constant__ DispatchArgs args, const __grid_constant__ DispatchPlan plan) {
  pdl_wait();
  if (blockIdx.x >= plan.sources) return assist(args, plan);
  const Targets targets(args, plan);
  if (!targets.exist) return;
  const QuantizeArgs& tokens = args.tokens;
  const InputFactors& scales = args.x_scale;
  const int blocks = !scales.data ? 0 : plan.block_columns ? ceil_div(tokens.columns, plan.block_columns) : 1;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    const int64_t index = blockIdx.x * scales.row_stride + block * scales.k_stride;
    if (plan.has_byte_scales) {
      targets.store_scale(block, static_cast<const uint8_t*>(scales.data)[index], 0, 1);
    } else {
      targets.store_scale(block, static_cast<const float*>(scales.data)[index], 0, 1);
    }
  }
  if (args.keeps_token_order) return;
  for (int column = threadIdx.x * kVector; column < tokens.columns; column += blockDim.x * kVector)
    targets.store_data(column, load_fp8_vector(tokens.x, blockIdx.x, column, tokens.columns));
}

// All that there is to move for a GEMM that gathers tokens with one scale each. A thread takes a slot.
__global__ void __launch_bounds__(kMaxDispatchThreads)
    move_scales_kernel(const __grid_constant__ DispatchArgs args) {
  pdl_wait();
  const int slot = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = slot < args.routing.picks.slots ? args.routing.row_of_slot[slot] : -1;
  if (row < 0) return;
  static_cast<float*>(args.tokens.scale.data)[row * args.tokens.scale.row_stride] =
      static_cast<const float*>(args.x_scale.data)[slot / args.picks * args.x_scale.row_stride];
}

void launch_dispatch(const DispatchArgs& args, DispatchPlan plan, cudaStream_t stream) {
  const bool moves_only_scales = args.tokens.dtype == Dtype::kE4m3 && args.keeps_token_order && !plan.routes;
  if (moves_only_scales && !args.x_scale.data) return;
  if (moves_only_scales && plan.granularity == ScaleGranularity::kRow) {
    const int blocks = ceil_div(args.routing.picks.slots, kMaxDispatchThreads);
    return launch(move_scales_kernel, {blocks, kMaxDispatchThreads}, stream, args);
  }
  const int wanted = round_up(ceil_div(args.tokens.columns, kVector * kVectorsPerThread), kWarp);
  const int threads = std::clamp(wanted, plan.routes ? kMinRoutingThreads : kWarp, kMaxDispatchThreads);
  LaunchShape shape{plan.sources, dim3(threads)};
  if (plan.routes) {
    const bool prefetches = args.next_weights.data && args.routing.picks.slots > 0 && !plan.finds_amax;
    plan.prefetch_bytes = prefetches ? kPrefetchBytes / kPrefetchBlocks : 0;
    // More blocks than these would leave the GEMM no room to start early.
    shape.blocks += prefetches ? kPrefetchBlocks
                               : std::min(ceil_div(args.routing.groups, threads / kWarp), kPrefetchBlocks);
    shape.shared_bytes = (args.routing.picks.slots + (plan.sources ? plan.source_slots : 0)) * sizeof(int);
  }
  if (args.tokens.dtype == Dtype::kE4m3) return launch(move_kernel, shape, stream, args, plan);
  dispatch_element(args.tokens.dtype, [&](auto element) {
    using Element = decltype(element);
    launch(args.expands ? dispatch_kernel<Element, true> : dispatch_kernel<Element, false>, shape, stream,
           args, plan);
  });
}

}  // namespace moe

void dispatch(const DispatchArgs& args, cudaStream_t stream) {
  const Format& format = format_of(args.format);
  moe::DispatchPlan plan{};
  plan.sources = args.weights ? args.routing.picks.slots : args.tokens.groups.rows;
  plan.source_slots = args.weights ? 1 : args.picks;
  plan.routes = !args.is_routed && args.routing.picks.slots <= kMaxSelfRoutedSlots;
  plan.granularity = format.granularity;
  plan.block_columns = format.block_columns;
  plan.has_byte_scales = format.scale == Dtype::kE8m0;
  if (!plan.routes && !args.is_routed) route(args.routing, stream);
  if (format.granularity == ScaleGranularity::kTensor && args.tokens.dtype != Dtype::kE4m3) {
    moe::DispatchPlan first_pass = plan;
    first_pass.finds_amax = true;
    clear_words(args.tokens.scale.data, 1, stream);
    moe::launch_dispatch(args, first_pass, stream);
    amax_to_scales(args.tokens, 1, stream);
  }
  moe::launch_dispatch(args, plan, stream);
}

}  // namespace g8
