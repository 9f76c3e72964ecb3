#include <deque>
#include <vector>

#include "core/checks.h"
#include "expect.h"

using namespace g8;

namespace {

TensorInfo tensor(std::vector<int64_t> sizes, Dtype dtype = Dtype::kFloat32, int device = 0) {
  static std::deque<std::vector<int64_t>> kept;
  kept.push_back(std::move(sizes));
  return {kept.back().data(), static_cast<int>(kept.back().size()), dtype, "some dtype", device};
}

TensorInfo fp8(std::vector<int64_t> sizes) { return tensor(std::move(sizes), Dtype::kE4m3); }

GemmCall stacked() {
  GemmCall call{fp8({64, 300}), fp8({3, 130, 300}), tensor({64}), tensor({3, 130}),
                tensor({3}, Dtype::kInt32)};
  call.recipe = "rowwise";
  call.out_dtype = Dtype::kBfloat16;
  call.out_dtype_name = "bfloat16";
  return call;
}

template <class Change>
Problem checked(Change change) {
  GemmCall call = stacked();
  change(call);
  return check_gemm(call);
}

#define WITH(...) checked([](GemmCall& call) { __VA_ARGS__; })

void test_layouts() {
  const Problem problem = check_gemm(stacked());
  EXPECT(problem.m == 64 && problem.n == 130 && problem.k == 300 && problem.groups == 3);
  EXPECT(problem.grouping == Grouping::kOffsets && problem.scaling == Scaling::kRowPrecise);
  EXPECT(WITH(call.sizes.swap(call.offs)).grouping == Grouping::kSizes);
  const Problem masked =
      WITH(call.sizes.swap(call.offs); call.a = fp8({3, 5, 300}); call.a_scale = tensor({3, 5}));
  EXPECT(masked.grouping == Grouping::kMasked && masked.m == 15);
  EXPECT(WITH(call.offs.reset(); call.b = fp8({130, 300}); call.b_scale = tensor({130})).groups == 1);
}

void test_scalings() {
  EXPECT(WITH(call.a_scale = tensor({}); call.b_scale = tensor({3}); call.fast_accum = true).scaling ==
         Scaling::kRowFast);
  EXPECT(WITH(call.recipe = "blockwise"; call.a_scale = tensor({64, 3}); call.b_scale = tensor({3, 2, 3}))
             .scaling == Scaling::kBlock128);
  EXPECT(WITH(call.recipe = "mxfp8"; call.a_scale = tensor({64, 10}, Dtype::kE8m0);
              call.b_scale = tensor({3, 130, 10}, Dtype::kE8m0))
             .scaling == Scaling::kMx);
  EXPECT_REFUSED("fast_accum", scaling_for("f", recipe_of(RecipeId::kBlockwise), true));
}

void test_gemm_refusals() {
  EXPECT_REFUSED("got 4; if it starts with 0, pass offs[1:]", WITH(call.offs = tensor({4}, Dtype::kInt64)));
  EXPECT_REFUSED("same K", WITH(call.a = fp8({64, 299})));
  EXPECT_REFUSED("b must be float8_e4m3fn, got some dtype", WITH(call.b.dtype = Dtype::kOther));
  EXPECT_REFUSED("b_scale must have shape [3, 130], got [130, 3]", WITH(call.b_scale = tensor({130, 3})));
  EXPECT_REFUSED("offs must be on a's device (cuda:0), got cuda:1", WITH(call.offs->device = 1));
  EXPECT_REFUSED("out must have shape [64, 130]", WITH(call.out = tensor({64, 128})));
  EXPECT_REFUSED("not both", WITH(call.sizes = call.offs));
  EXPECT_REFUSED("from 1 to 4096, got 4097", WITH(call.b = fp8({4097, 130, 300})));
  EXPECT_REFUSED("at most", WITH(call.a = fp8({int64_t{1} << 31, 300})));
  EXPECT_REFUSED("N must be from 1", WITH(call.b = fp8({3, 0, 300})));
}

void test_quantizer() {
  const Quantization job = check_quantize({tensor({2, 5, 64}), false, "mxfp8", {"swiglu"}, "floor"});
  EXPECT(job.rows == 10 && job.columns == 32 && job.floor && job.activation.gate == GateLayout::kHalves);
  EXPECT(check_quantize({tensor({7, 5, 64}), true, "tensorwise"}).groups == 7);
  EXPECT_REFUSED("must be even", check_quantize({tensor({2, 63}), false, "rowwise", {"geglu"}}));
  EXPECT_REFUSED("rounding applies to mxfp8",
                 check_quantize({tensor({2, 64}), false, "rowwise", {}, "floor"}));
  EXPECT_REFUSED("amax_limit must be positive",
                 check_quantize({tensor({2, 64}), false, "rowwise", {}, {}, false, -1.0}));
  EXPECT_REFUSED("one entry for each 32", check_fold(fp8({2, 65}), tensor({2, 2}, Dtype::kE8m0)));
}

}  // namespace

int main() {
  test_layouts();
  test_scalings();
  test_gemm_refusals();
  test_quantizer();
  return test::finish();
}
