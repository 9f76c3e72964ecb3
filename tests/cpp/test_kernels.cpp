// The kernels against float64, with no torch.
#include "expect.h"
#include "late_copy.h"
#include "operands.h"
#include "runtime/gemm.h"
#include "runtime/quantize.h"

using namespace g8;
using namespace g8::test;

namespace {

Buffer<int> on_gpu(const std::vector<int>& values) {
  return Buffer<int>(values.size(), [next = values.begin()]() mutable { return *next++; });
}

// If there are `stale` offsets, they are what the kernel sees when it starts.
void test_gemm(Scaling scaling, int n, int k, const std::vector<int>& ends, bool valid,
               const std::vector<int>& stale = {}) {
  const int groups = ends.size(), m = 450;
  const Operand x(1, m, k, scaling, false), w(groups, n, k, scaling, true);
  const Buffer<int> true_offs = on_gpu(ends);
  std::vector<double> expected(m * n);
  for (int row = 0, group = 0; valid && row < ends.back(); ++row) {
    while (row >= ends[group]) ++group;
    for (int feature = 0; feature < n; ++feature) {
      for (int i = 0; i < k; ++i)
        expected[row * n + feature] += x.values[row * k + i] * w.values[(group * n + feature) * k + i];
    }
  }

  for (int id = 0; id < kSm90TileCount; ++id) {
    test::describe(kTiles[id].name, "scaling", static_cast<int>(scaling), "n", n, "k", k, "valid", valid);
    const Problem problem{m, n, k, groups, Grouping::kOffsets, scaling};
    // Few SMs, so that each block goes round its rings several times.
    const GroupedGemm gemm(problem, device_at(0).gpu,
                           {static_cast<TileId>(id), n % 2 || !stale.empty() ? 0 : 2});
    const Buffer<int> offs = on_gpu(stale.empty() ? ends : stale);
    Buffer<uint16_t> out(m * n);
    const GemmArgs args{problem,
                        {Grouping::kOffsets, groups, m, offs.device},
                        {x.data.device, k},
                        {w.data.device, k, n * k},
                        x.scales(false),
                        w.scales(true),
                        {},
                        Dtype::kOther,
                        nullptr,
                        {out.device, n},
                        Dtype::kBfloat16,
                        true};
    const Buffer<uint8_t> scratch(gemm.scratch_bytes(args));
    if (!stale.empty())
      copy_late(static_cast<int*>(offs.device), static_cast<int*>(true_offs.device), groups);
    gemm.run(args, scratch.device, nullptr);
    out.download();
    for (int row = 0; row < m; ++row) {
      double error = 0, norm = 0;
      for (int i = row * n; i < (row + 1) * n; ++i) {
        error += std::pow(from_bf16(out.host[i]) - expected[i], 2);
        norm += std::pow(expected[i], 2);
        if (!valid) EXPECT(std::isnan(from_bf16(out.host[i])));
      }
      if (valid) EXPECT(std::sqrt(error) <= 4e-3 * std::sqrt(norm));
    }
  }
}

void test_quantizer(const Format& format, int rows, int columns) {
  test::describe(format.name, rows, columns);
  const bool is_mx = format.scale == Dtype::kE8m0;
  const int block = format.has_blocks() ? format.block_columns : columns;
  const int across = ceil_div(columns, block), stride = round_up(columns, kVectorBytes);
  const int scale_stride = format.granularity == ScaleGranularity::kTensor ? 0 : across,
            scale_count = std::max(1, rows * scale_stride);
  const Buffer<float> x(rows * columns, [] { return std::normal_distribution<float>()(random_bits); });
  Buffer<uint8_t> data((rows - 1) * stride + columns), bytes(scale_count);
  Buffer<float> floats(scale_count);
  run_quantizer({{x.device, columns},
                 Dtype::kFloat32,
                 {Grouping::kUniform, 1, rows},
                 columns,
                 {},
                 {data.device, stride},
                 {is_mx ? bytes.device : floats.device, 0, scale_stride, 1},
                 INFINITY},
                format.id, false, device_at(0).gpu, nullptr);
  data.download(), bytes.download(), floats.download();

  std::vector<double> largest(scale_count);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const int index = row * scale_stride + column / block;
      const double scale = is_mx ? std::ldexp(1, bytes.host[index] - 127) : floats.host[index];
      const double wanted = x.host[row * columns + column] / scale,
                   held = from_e4m3(data.host[row * stride + column]);
      EXPECT(std::abs(held - wanted) <= std::max(std::abs(wanted) / 16, 0x1p-10) * 1.001);
      largest[index] = std::max(largest[index], std::abs(held));
    }
  }
  for (double value : largest) EXPECT(value >= (is_mx ? 224 : 448));
}

}  // namespace

int main(int count, char** arguments) {
  if (!has_hopper()) return kSkipped;
  const std::string part = count > 1 ? arguments[1] : "";
  if (part != "quantize") {
    for (Scaling scaling : kScalings) {
      test_gemm(scaling, 264, 1152, {1, 1, 18, 148, 440}, true);
      test_gemm(scaling, 67, 80, {0, 300, 450}, true);
      test_gemm(scaling, 64, 128, {32, 16, 64}, false);
      test_gemm(scaling, 64, 128, {-1, 16, 1 << 30}, false);
      for (const std::vector<int>& stale :
           {std::vector{450, 450, 450}, {0, 0, 0}, {9, 5, 1}, {20, 300, 441}}) {
        test_gemm(scaling, 136, 656, {20, 300, 440}, true, stale);
        test_gemm(scaling, 2600, 48, {20, 300, 440}, true, stale);  // several tiles are guessed
      }
      test_gemm(scaling, 64, 128, {32, 16, 64}, false, {16, 32, 64});
    }
  }
  if (part != "gemm") {
    for (const Recipe& recipe : kRecipes) {
      for (int columns : {5, 1025, 4096, 20'000}) test_quantizer(recipe.activations, 7, columns);
    }
  }
  return test::finish();
}
