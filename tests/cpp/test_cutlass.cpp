// What can be checked of the Blackwell path without Blackwell: the scale layout, the set-up kernel, and whole
// calls in which another kernel takes the place of the sm_100a one.
#include <cuda_fp16.h>

#include "core/blocked_layout.h"
#include "expect.h"
#include "kernels/gemm/sm100/cutlass_arrays.h"
#include "kernels/gemm/sm100/types.cuh"
#include "operands.h"
#include "stand_ins.h"

// A CUTLASS header makes this an error in whatever includes it.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

using namespace g8;
using namespace g8::sm100;
using namespace g8::test;

namespace {

void test_blocked_layout(int rows, int k) {
  describe(rows, k);
  const ScaleLayout as_a = BlockedScales::tile_atom_to_shape_SFA(GroupShape{rows, 1, k});
  const ScaleLayout as_b = BlockedScales::tile_atom_to_shape_SFB(GroupShape{1, rows, k});
  const int across = ceil_div(k, kBlockedColumns * kMxBlock);
  EXPECT(cute::cosize(as_a) == ceil_div(rows, kBlockedRows) * across * kBlockedTileBytes);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < k; ++i) {
      const int64_t ours = blocked_offset(row, i / kMxBlock, across);
      EXPECT(as_a(row, i, 0) == ours && as_b(row, i, 0) == ours);
    }
  }
}

template <class Element>
std::vector<Element> downloaded(const void* device, size_t count) {
  std::vector<Element> host(count);
  check_cuda(cudaMemcpy(host.data(), device, count * sizeof(Element), cudaMemcpyDeviceToHost), "running");
  return host;
}

double output_at(const std::vector<uint8_t>& bytes, Dtype dtype, size_t index) {
  if (dtype == Dtype::kFloat32) return reinterpret_cast<const float*>(bytes.data())[index];
  if (dtype == Dtype::kFloat16) return float(reinterpret_cast<const __half*>(bytes.data())[index]);
  return from_bf16(reinterpret_cast<const uint16_t*>(bytes.data())[index]);
}

// A group that has work, as the host works it out.
struct Expected {
  int group, x_row, out_row, rows, first_k, depth;
};

void check_arrays(const GemmArgs& args, const CutlassArrays& arrays, const std::vector<Expected>& groups) {
  const auto shapes = downloaded<GroupShape>(arrays.shapes, arrays.entries);
  const auto w = downloaded<const char*>(arrays.w, arrays.entries),
             x = downloaded<const char*>(arrays.x, arrays.entries);
  for (size_t index = 0; index < shapes.size(); ++index) {
    if (index >= groups.size()) {
      EXPECT(shapes[index] == GroupShape(0, 0, 0));
      continue;
    }
    const Expected& group = groups[index];
    EXPECT(shapes[index] == GroupShape(args.problem.n, group.rows, group.depth));
    EXPECT(w[index] - static_cast<const char*>(args.w.data) ==
           group.group * args.w.group_stride + group.first_k);
    EXPECT(x[index] - static_cast<const char*>(args.x.data) ==
           group.x_row * args.x.row_stride + group.first_k);
  }
}

// Runs a call on dirty buffers. product(group, token, feature) gives the right result.
template <class Product>
void check_call(GemmArgs args, const std::vector<Expected>& groups, bool valid, int sm_count,
                Product product) {
  const int m = args.problem.m, n = args.problem.n;
  const bool is_mx = args.problem.scaling == Scaling::kMx;
  std::vector<double> expected(m * n);
  std::vector<bool> used(m);
  for (const Expected& group : groups) {
    for (int i = 0; i < group.rows * n; ++i) expected[group.out_row * n + i] = product(group, i / n, i % n);
    std::fill_n(used.begin() + group.out_row, group.rows, true);
  }
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16}) {
    Buffer<uint8_t> out(m * n * float_bytes(dtype));
    const double untouched = output_at(out.host, dtype, 0);
    args.out = {out.device, n}, args.out_dtype = dtype;
    args.problem.has_float_output = dtype != Dtype::kBfloat16;
    const bool to_float = args.problem.has_float_output;
    const CutlassKernel kernel = to_float && !is_mx ? cutlass_on_hopper() : plain_stand_in(is_mx, to_float);
    const Buffer<uint8_t> scratch(carve_cutlass_arrays(kernel, args, sm_count, nullptr).total_bytes,
                                  [] { return 0xff; });
    run_cutlass_gemm(kernel, args, sm_count, scratch.device, nullptr);
    out.download();
    check_arrays(args, carve_cutlass_arrays(kernel, args, sm_count, scratch.device), groups);
    for (int row = 0; row < m; ++row) {
      double error = 0, norm = 0;
      for (int i = row * n; i < (row + 1) * n; ++i) {
        const double result = output_at(out.host, dtype, i);
        error += std::pow(result - expected[i], 2), norm += std::pow(expected[i], 2);
        if (!valid) EXPECT(std::isnan(result));
        if (valid && !used[row])
          EXPECT(result == (args.zero_unused_rows || args.problem.is_wgrad() ? 0 : untouched));
      }
      if (used[row]) EXPECT(std::sqrt(error) <= 4e-3 * std::sqrt(norm));
    }
  }
}

void test_forward(Scaling scaling, Grouping grouping, int n, int k, const std::vector<int>& sizes, int m,
                  bool valid) {
  describe("forward", int(scaling), int(grouping), n, k, m, valid);
  const int count = sizes.size();
  const Operand x(1, m, k, scaling, false), w(count, n, k, scaling, true);
  std::vector<Expected> groups;
  for (int group = 0, row = 0; valid && group < count;
       row += has_slabs(grouping) ? m / count : sizes[group], ++group) {
    if (sizes[group]) groups.push_back({group, row, row, sizes[group], 0, k});
  }
  const Buffer<int> listed(count, [&, group = 0, end = 0]() mutable {
    return end = sizes[group++] + (grouping == Grouping::kOffsets ? end : 0);
  });
  const Buffer<float> bias(count * n, [] { return random_bits() % 64; });
  GemmArgs args{{m, n, k, count, grouping, scaling},
                {grouping, count, m, listed.device},
                {x.data.device, k},
                {w.data.device, k, n * k},
                x.scales(false),
                w.scales(true)};
  const bool has_bias = args.zero_unused_rows = grouping != Grouping::kSizes;
  if (has_bias) args.bias = {bias.device, n, 1}, args.bias_dtype = Dtype::kFloat32;

  const int blocked_bytes = round_up(n, kBlockedRows) * round_up(w.across, kBlockedColumns);
  std::vector<uint8_t> laid_out(count * blocked_bytes);
  for (size_t i = 0; i < w.bytes.host.size(); ++i) {
    const int row = i / w.across;
    laid_out[row / n * blocked_bytes +
             blocked_offset(row % n, i % w.across, ceil_div(w.across, kBlockedColumns))] = w.bytes.host[i];
  }
  const Buffer<uint8_t> blocked(laid_out.size(), [byte = laid_out.begin()]() mutable { return *byte++; });
  args.w_scale_is_blocked = scaling == Scaling::kMx && grouping == Grouping::kMasked;
  if (args.w_scale_is_blocked) args.w_scale = {blocked.device, blocked_bytes, 1};

  check_call(args, groups, valid, n % 2 ? 2 : 132, [&](const Expected& group, int token, int feature) {
    double sum = has_bias ? bias.host[group.group * n + feature] : 0;
    for (int i = 0; i < k; ++i)
      sum += x.values[(group.x_row + token) * k + i] * w.values[(group.group * n + feature) * k + i];
    return sum;
  });
}

void test_weight_gradient(Scaling scaling, int rows, int n, const std::vector<int>& depths, bool valid) {
  describe("gradient", int(scaling), rows, n, valid);
  const bool is_mx = scaling == Scaling::kMx;
  const int count = depths.size();
  std::vector<Expected> groups;
  int padded = 0;
  const Buffer<GroupExtent> extents(count, [&, group = -1]() mutable {
    const int depth = depths[++group], first = padded;
    padded += round_up(depth, is_mx ? 128 : 32);
    if (valid && depth) groups.push_back({group, 0, group * rows, rows, first, depth});
    return GroupExtent{0, valid ? depth : -1, first};
  });
  padded += 128;
  const Operand x(1, rows, padded, scaling, false), w(1, n, padded, scaling, true);
  const auto power = [] { return std::ldexp(1.0f, int(random_bits() % 5) - 2); };
  const Buffer<float> x_scales(count * rows, power), w_scales(count * n, power);
  GemmArgs args{wgrad_problem(padded, rows, n, count, scaling),
                {Grouping::kUniform, count, count * rows},
                {x.data.device, padded},
                {w.data.device, padded},
                is_mx ? x.scales(false) : InputFactors{x_scales.device, 0, 1},
                is_mx ? w.scales(false) : InputFactors{w_scales.device, n, 1}};
  args.extents = static_cast<const GroupExtent*>(extents.device), args.padded_k = padded;
  check_call(args, groups, valid, 132, [&](const Expected& group, int token, int feature) {
    double sum = 0;
    for (int i = group.first_k; i < group.first_k + group.depth; ++i) {
      const int left = token * padded + i, right = feature * padded + i;
      sum += is_mx ? x.values[left] * w.values[right]
                   : from_e4m3(x.data.host[left]) * from_e4m3(w.data.host[right]);
    }
    return is_mx ? sum
                 : sum * x_scales.host[group.out_row + token] * w_scales.host[group.group * n + feature];
  });
}

void test_calls(Scaling scaling) {
  std::vector<int> many(1500);
  many[700] = 1, many[1499] = 2;
  for (int n : {264, 67}) {
    test_forward(scaling, Grouping::kOffsets, n, 400, {0, 1, 0, 17, 130, 292}, 450, true);
    test_forward(scaling, Grouping::kSizes, n, 80, {129, 0, 127, 1}, 260, true);
    test_forward(scaling, Grouping::kMasked, n, 144, {140, 0, 3}, 420, true);
    test_forward(scaling, Grouping::kUniform, n, 128, {33, 33}, 66, true);
    test_forward(scaling, Grouping::kOffsets, n, 16, {0, 0, 0}, 5, true);
    test_forward(scaling, Grouping::kOffsets, n, 16, many, 3, true);
    test_forward(scaling, Grouping::kOffsets, n, 16, {32, -16, 48}, 64, false);
    test_forward(scaling, Grouping::kSizes, n, 16, {16, 1 << 30, 0}, 64, false);
    test_weight_gradient(scaling, 136, n, {0, 1, 300, 0, 33, 128}, true);
    test_weight_gradient(scaling, 5, n, {0, 0}, true);
    test_weight_gradient(scaling, 5, n, {7, 9}, false);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::string part = count > 1 ? arguments[1] : "";
  for (int rows : {1, 128, 129, 700}) {
    for (int k : {1, 128, 160, 1056}) test_blocked_layout(rows, k);
  }
  if (part != "layout") {
    if (!has_hopper()) return kSkipped;
    test_calls(Scaling::kRowPrecise);
    test_calls(Scaling::kMx);
  }
  return finish();
}
