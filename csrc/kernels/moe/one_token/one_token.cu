// The kernel. Each block streams its share of up's rows and then its columns of every pick's down weights, so
// memory never idles and combine is local. The gated values are the one exchange, and it hides behind down's
// first loads.
//
// A block that has waited too long for another's values computes them itself. Both then write the same bits.
// So the kernel ends however few of its blocks the GPU runs at a time.
#include "kernels/gemm/sm90/tensor_map.h"
#include "kernels/moe/one_token/factors.cuh"
#include "kernels/moe/one_token/multiply.cuh"
#include "kernels/moe/one_token/operands.cuh"

namespace g8::one_token {

// Looks at the exchange, each a trip to L2. That is longer than any share of up takes.
constexpr int kPatience = 500;

__device__ Exchange exchanges[kExchanges];

__device__ __forceinline__ float rounded(float value, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return __bfloat162float(__float2bfloat16_rn(value));
  return dtype == Dtype::kFloat16 ? __half2float(__float2half_rn(value)) : value;
}

__device__ __forceinline__ void store_float(void* data, Dtype dtype, int index, float value) {
  if (dtype == Dtype::kBfloat16) static_cast<__nv_bfloat16*>(data)[index] = value;
  if (dtype == Dtype::kFloat16) static_cast<__half*>(data)[index] = value;
  if (dtype == Dtype::kFloat32) static_cast<float*>(data)[index] = value;
}

// One element of what Input::activate computes.
__device__ __forceinline__ float gated(float gate, float up, const Activation& activation) {
  if (clamps(activation)) {
    gate = min_or_nan(gate, activation.limit);
    up = max_or_nan(min_or_nan(up, activation.limit), -activation.limit) + activation.up_bias;
  }
  const ActivationFunction function = activation.function;
  if (function == ActivationFunction::kSilu) return silu(gate, activation.alpha) * up;
  if (function == ActivationFunction::kGelu) return gelu(gate) * up;
  return (function == ActivationFunction::kGeluTanh ? gelu_tanh(gate) : max_or_nan(gate, 0.0f)) * up;
}

__device__ __forceinline__ void multiply_up(const Params& params, Ring& ring) {
  const unsigned k = params.args.up.k, column = ring.warp_in_team();
#pragma unroll 1
  while (ring.is_in_up()) {
    const WarpRows rows = ring.up_rows();
    const Tokens tokens{rows.k / kChunkK * kChunkK, kTeamWarps};
    run_step(params, ring, {rows, k, rows.k < k ? 2 : 0, {column, column}, tokens});
  }
}

// A unit's first eight threads have its gate, and the next eight its up.
template <bool kHasBlocks>
__device__ __forceinline__ void send_share(const Params& params, const UpShare& share, PendingFloat bias) {
  const Args& args = params.args;
  const unsigned rows = share.units * kUnitRows, row = threadIdx.x;
  uint32_t* target = gated_value(params, share, row / kUnitRows * kGroupRows + row % kGroupRows);
  asm volatile("" : "+l"(target));  // keeps that arithmetic before the wait
  sm90::wait_for_copies();
  __syncthreads();
  if (!is_warp_among(rows)) return;
  const float sum =
      finish_row<kHasBlocks>(params, args.up, min(row, rows - 1), control_of(params).token_scales,
                             params.layout.up_scales, bias.widen(args.up.bias_dtype));
  const float gate = rounded(sum, args.gemm_dtype), up = __shfl_xor_sync(kAllLanes, gate, kGroupRows);
  if (row < rows && row % kUnitRows < kGroupRows) send_gated(target, gated(gate, up, args.activation));
}

__device__ __forceinline__ void multiply_down(const Params& params, Ring& ring, const DownShare& share,
                                              unsigned picks) {
  const unsigned k = params.args.down.k;
#pragma unroll 1
  while (!ring.is_done()) {
    const WarpRows rows = ring.down_rows();
    // A step's eight row groups are of at most eight picks, which take the wgmma's columns.
    const unsigned first_pick = share.eights.quotient(rows.first_group - 2 * ring.warp_in_team());
    const auto column = [&](int half) { return share.eights.quotient(rows.first_group + half) - first_pick; };
    const Tokens tokens{operand_offset(rows.k, picks, first_pick), picks};
    run_step(params, ring,
             {rows, k, share.row_groups(picks) - int(rows.first_group), {column(0), column(1)}, tokens});
  }
}

// Rounds each pick's result, and adds up each column's in the order of the picks. Lane i has the i-th's
// weight.
template <bool kHasBlocks>
__device__ __forceinline__ void combine(const Params& params, const DownShare& share, int picks, float bias,
                                        float weight) {
  const Args& args = params.args;
  float* table = shared_at<float>(params.layout.table);
  const unsigned row = threadIdx.x, pitch = table_pitch(args.down.k);
  const unsigned own_pick = share.eights.quotient(row / kGroupRows);
  const bool weighs_first = args.gemm_dtype == Dtype::kFloat16;
  const float first_weight = __shfl_sync(kAllLanes, weighs_first ? weight : 1, own_pick);
  __syncthreads();
  if (row < picks * share.columns) {
    const float* token_scales =
        control_of(params).token_scales + own_pick * (kHasBlocks ? params.down_slices.value : 1);
    const float sum =
        finish_row<kHasBlocks>(params, args.down, row, token_scales, params.layout.down_scales, bias);
    table[row * pitch] = rounded(sum * first_weight, args.gemm_dtype);
  }
  __syncthreads();
  if (!is_warp_among(share.columns)) return;
  const float* results = table + min(row, share.columns - 1) * pitch;
  float sum = 0;
#pragma unroll 4
  for (int pick = 0; pick < picks; ++pick)
    sum = fmaf(results[pick * share.columns * pitch], __shfl_sync(kAllLanes, weighs_first ? 1 : weight, pick),
               sum);
  if (row < share.columns) store_float(args.out, args.out_dtype, share.first_column + row, sum);
}

template <bool kHasBlocks>
__device__ __forceinline__ void run_share(const Params& params, const Picks& picks, const UpShare& share,
                                          Ring& ring) {
  const PendingFloat bias = fetch_up_factors<kHasBlocks>(params, picks, share);
  multiply_up(params, ring);
  send_share<kHasBlocks>(params, share, bias);
}

// Computes each share that has not come, starting with the next block's.
template <bool kHasBlocks>
__device__ __forceinline__ void stand_in(const Params& params, const Picks& picks, Ring& ring) {
  forget_maxima(params);
#pragma unroll 1
  for (int further = 1; further < params.blocks.value; ++further) {
    const UpShare share(params, picks.count, params.blocks.remainder(blockIdx.x + further));
    if (sm90::uniform(has_come(params, share))) continue;
    ring.drain();
    __syncthreads();
    ring.start(share);
    run_share<kHasBlocks>(params, picks, share, ring);
  }
  __syncthreads();
}

__device__ __forceinline__ void prefetch(const WeightMaps& maps, int k) {
  cute::prefetch_tma_descriptor(&maps.steps);
  if (k % kSlice) cute::prefetch_tma_descriptor(&maps.tail);
}

template <bool kHasBlocks>
__global__ void __launch_bounds__(kThreads, 2) token_kernel(const __grid_constant__ Params params) {
  const Args& args = params.args;
  Ring::init_barriers(params);
  if (threadIdx.x == kWarp) prefetch(params.up_maps, args.up.k), prefetch(params.down_maps, args.down.k);
  forget_maxima(params);
  const DownShare down(params);
  __syncthreads();
  pdl_wait();

  // Whatever is asked of memory after the first weights waits behind them.
  unsigned ticket;
  if (threadIdx.x == kThreads - 1) ticket = take_ticket(params);
  const TokenVector token(args.token);
  const Picks picks(args);
  Ring ring(params, picks, down);
  const UpShare own(params, picks.count, blockIdx.x);
  ring.start(own);
  stage_token<kHasBlocks>(params, token);
  if (threadIdx.x == kThreads - 1) control_of(params).turn = ticket >= params.blocks.value;
  publish_operand();
  clear_next_turn(params);
  const PendingFloat bias = fetch_down_factors<kHasBlocks>(params, picks, down),
                     weight = fetch_weight(args, picks);
  run_share<kHasBlocks>(params, picks, own, ring);
  __syncthreads();  // looking any sooner would only slow the sending

  GatedValues<kHasBlocks> values(params, picks.count);
  if (__builtin_expect(!sm90::uniform(values.receive(kPatience)), 0)) {
    stand_in<kHasBlocks>(params, picks, ring);
    values.receive(1);
  }
  values.stage();
  publish_operand();
  multiply_down(params, ring, down, picks.count);
  combine<kHasBlocks>(params, down, picks.count, bias.widen(args.down.bias_dtype),
                      args.weight_input ? 1 : weight.widen(args.weight_dtype));
}

namespace {

// `rows` are those of one half.
WeightMaps maps_of(const Projection& projection, int groups, sm90::MapDimension rows,
                   sm90::MapDimension halves) {
  constexpr auto kFetch = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const sm90::MapDimension experts{groups, projection.w.group_stride, 1};
  const sm90::MapDimension slices{std::max(projection.k / kSlice, 1), kSlice, 2};
  WeightMaps maps{sm90::make_tensor_map(projection.w.data, 1,
                                        {{kSlice, 1, kSlice}, rows, slices, halves, experts}, kFetch)};
  halves.box = 1;
  if (projection.k % kSlice)
    maps.tail = sm90::make_tensor_map(projection.w.data, 1,
                                      {{projection.k, 1, kSlice}, rows, halves, experts}, kFetch);
  return maps;
}

template <bool kHasBlocks>
void launch_scaled(const Params& params, cudaStream_t stream) {
  allow_all_shared_memory<token_kernel<kHasBlocks>>();
  launch(token_kernel<kHasBlocks>, {params.layout.blocks, kThreads, params.layout.bytes}, stream, params);
}

}  // namespace

std::optional<Layout> lay_out(const Args& args, const Gpu& gpu) {
  const int picks = args.picks.slots, hidden = args.up.k, inner = args.down.k, blocks = gpu.sm_count;
  const bool has_blocks = args.scaling == Scaling::kBlock128;
  if (!has_blocks && args.scaling != Scaling::kRowPrecise) return std::nullopt;
  if (!args.activation.is_gated() || (args.weight_input && picks > 1)) return std::nullopt;
  if (picks < 1 || picks > kMaxPicks || hidden % kVector || inner % kGroupRows) return std::nullopt;
  if (!is_aligned(args.token.x.data, 0)) return std::nullopt;
  if (hidden > kThreads * kVector || int64_t{picks} * ceil_div(inner, kSlice) > kMaxGatedSlices)
    return std::nullopt;
  const int up_groups = 2 * ceil_div(picks * inner / kGroupRows, blocks);
  const int down_groups = picks * ceil_div(hidden / kGroupRows, blocks);
  if (std::max(up_groups, down_groups) * kGroupRows > kThreads) return std::nullopt;

  int end = kRingBytes;
  const auto take = [&](int bytes) { return std::exchange(end, end + round_up(bytes, kVectorBytes)); };
  take(std::max(round_up(hidden, kChunkK), round_up(inner, kStepK) * picks));  // the tokens' operand
  Layout layout{blocks};
  layout.table =
      take(4 * kGroupRows * std::max(up_groups * table_pitch(hidden), down_groups * table_pitch(inner)));
  layout.up_scales = take(4 * up_groups * group_scales(has_blocks, hidden));
  layout.down_scales = take(4 * down_groups * group_scales(has_blocks, inner));
  layout.control = take(sizeof(Control));
  layout.bytes = end;
  if (layout.bytes > gpu.shared_bytes_per_sm - sm90::kReservedSharedBytes) return std::nullopt;
  return layout;
}

void launch_layer(const Args& args, const Layout& layout, int exchange, cudaStream_t stream) {
  const int hidden = args.up.k, inner = args.down.k;
  const bool alternates = args.activation.gate == GateLayout::kInterleaved;
  const int64_t up_stride = args.up.w.row_stride, down_stride = args.down.w.row_stride;
  void* all_exchanges;
  check_cuda(cudaGetSymbolAddress(&all_exchanges, exchanges), "finding the exchanges");
  const Params params{maps_of(args.up, args.groups, {inner, up_stride * (alternates ? 2 : 1), kGroupRows},
                              {2, up_stride * (alternates ? 1 : inner), 2}),
                      maps_of(args.down, args.groups, {hidden, down_stride, kGroupRows}, {1, down_stride, 1}),
                      args,
                      layout,
                      static_cast<Exchange*>(all_exchanges) + exchange,
                      Divisor::of(layout.blocks),
                      Divisor::of(inner / kGroupRows),
                      Divisor::of(ceil_div(hidden, kChunkK)),
                      Divisor::of(ceil_div(inner, kStepK)),
                      Divisor::of(ceil_div(inner, kSlice))};
  if (args.scaling == Scaling::kBlock128) return launch_scaled<true>(params, stream);
  launch_scaled<false>(params, stream);
}

}  // namespace g8::one_token
