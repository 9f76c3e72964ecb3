#include <random>

#include "core/sm90/variants.h"
#include "expect.h"

using namespace g8;

namespace {

const Gpu kH100 = named_gpu("H100");

const TileConfig& tile_for(int m, int n, int k, int groups, Scaling scaling = Scaling::kRowPrecise) {
  test::describe(m, n, k, groups);
  return kTiles[make_plan({m, n, k, groups, Grouping::kOffsets, scaling}, kH100).tile];
}

void test_choices() {
  for (Scaling scaling : test::kScalings) {
    EXPECT(tile_for(8, 3072, 1024, 64, scaling).tokens <= 32);
    EXPECT(tile_for(40'000, 3072, 4096, 10, scaling).tokens == 256);
    // A tile that covers a typical largest group reads each weight once.
    EXPECT(tile_for(24 * 36, 3072, 4096, 24, scaling).tokens >= 48);
  }
  // One token would leave most SMs idle under tiles of many features.
  EXPECT(tile_for(1, 1024, 8192, 64).features < sm90::kMmaRows);
}

void test_every_plan_fits_its_device() {
  std::mt19937 random(2);
  const auto up_to = [&](int bits) { return static_cast<int>(1 + random() % (1u << random() % (bits + 1))); };
  for (int draw = 0; draw < 20'000; ++draw) {
    const Gpu gpu{"any", draw % 2 ? 132 : 78, kH100.shared_bytes_per_sm, kH100.memory_bytes_per_cycle};
    const Problem problem{up_to(30),          up_to(16),
                          up_to(16),          up_to(12),
                          Grouping::kOffsets, test::kScalings[random() % std::size(test::kScalings)]};
    Overrides overrides;
    if (draw % 3 == 0) overrides.tile = static_cast<TileId>(random() % test::kSm90TileCount);
    if (draw % 5 == 0) overrides.sm_limit = up_to(8) + overrides.tile.has_value();
    test::describe(problem.m, problem.n, problem.k, problem.groups, overrides.sm_limit);
    const Plan plan = make_plan(problem, gpu, overrides);
    const TileConfig& tile = kTiles[plan.tile];
    EXPECT(!overrides.tile || plan.tile == *overrides.tile);
    EXPECT(plan.blocks >= 1 && plan.blocks % tile.cluster == 0);
    EXPECT(plan.shared.stages >= 2 && plan.shared.stages <= sm90::kMaxStages);
    EXPECT(ceil_div(plan.blocks, gpu.sm_count) * (plan.shared.bytes + 1024) <= gpu.shared_bytes_per_sm);
    EXPECT(plan.schedule.tile_tokens <= tile.tokens &&
           plan.schedule.tile_tokens % plan.schedule.token_step == 0);
    if (overrides.sm_limit && overrides.sm_limit < gpu.sm_count)
      EXPECT(plan.blocks <= overrides.sm_limit && !plan.overlap);
  }
}

void test_an_sm_limit_takes_no_cluster() {
  const Problem problem{16384, 4096, 4096, 8, Grouping::kOffsets, Scaling::kRowPrecise};
  for (int limit : {2, 64, 116, 131})
    EXPECT(kTiles[make_plan(problem, kH100, {std::nullopt, limit}).tile].cluster == 1);
}

void test_a_hot_expert_is_allowed_for() {
  for (Scaling scaling : {Scaling::kRowPrecise, Scaling::kRowFast, Scaling::kBlock128})
    EXPECT(tile_for(512, 2048, 5120, 128, scaling).tokens >= 64);
}

void test_gathering() {
  const auto gathers = [](int tokens, int picks, int n, int k, Scaling scaling = Scaling::kRowPrecise) {
    const Problem problem{tokens * picks, n, k, 64, Grouping::kOffsets, scaling};
    const std::optional<Plan> plan =
        sm90::gathering_plan(problem, tokens, make_plan(problem, kH100), kH100, {});
    return plan && plan->kernel->token_loader == TokenLoader::kGather;
  };
  EXPECT(gathers(8192, 8, 512, 7168) && gathers(8192, 8, 512, 7168, Scaling::kBlock128));
  EXPECT(!gathers(8192, 1, 512, 7168) && !gathers(4, 8, 512, 7168));
  EXPECT(!gathers(8192, 8, 512, 7170) && gathers(8192, 8, 512, 7168, Scaling::kMx));
  EXPECT(!gathers(32, 8, 512, 65536, Scaling::kMx));  // its tile does not expand the tokens
}

void test_gathering_may_change_the_tile() {
  const Problem problem{1024 * 8, 512, 7168, 256, Grouping::kOffsets, Scaling::kMxfp4};
  const Overrides forced{sm90_128x48};
  const Plan plain = make_plan(problem, kH100, forced);
  EXPECT(sm90::gathering_plan(problem, 1024, plain, kH100, {}).value().tile == sm90_128x96);
  EXPECT(!sm90::gathering_plan(problem, 1024, plain, kH100, forced));
}

void test_preloading_may_change_the_tile() {
  const auto preloads = [](int m, Overrides overrides = {}) {
    const Problem problem{m, 14336, 4096, 8, Grouping::kOffsets, Scaling::kMxfp4};
    const Plan plain = make_plan(problem, kH100, overrides);
    EXPECT(sm90::is_large(plain.kernel->tile()));
    return sm90::preloading_plan(problem, plain, kH100, overrides).kernel->token_loader ==
           TokenLoader::kLateTma;
  };
  EXPECT(preloads(256) && !preloads(256, {sm90_128x96}) && !preloads(512));
}

void test_gating() {
  const auto gates = [](int m, int n, Scaling scaling, GateLayout gate = GateLayout::kHalves,
                        Overrides overrides = {}) {
    const Problem problem{m, n, 4096, 64, Grouping::kOffsets, scaling};
    const std::optional<Plan> plan =
        sm90::gating_plan(problem, gate, make_plan(problem, kH100, overrides), kH100, overrides);
    return plan && plan->kernel->epilogue == Epilogue::kGate && plan->shared.stages == 4;
  };
  for (Scaling scaling : {Scaling::kRowPrecise, Scaling::kRowFast, Scaling::kBlock128}) {
    EXPECT(gates(65536, 2048, scaling) && !gates(64, 2048, scaling) && !gates(65536, 2050, scaling));
    EXPECT(gates(64, 2048, scaling, GateLayout::kHalves, {sm90_256x128_c2}));
    EXPECT(!gates(65536, 2048, scaling, GateLayout::kHalves, {sm90_128x256}));
    EXPECT(!gates(65536, 2048, scaling, GateLayout::kHalves, {std::nullopt, 116}));
  }
  // The up half would start inside a warpgroup's block of scales.
  EXPECT(!gates(65536, 2080, Scaling::kBlock128) &&
         gates(65536, 2080, Scaling::kBlock128, GateLayout::kInterleaved));
  EXPECT(!gates(65536, 2048, Scaling::kMx));
}

void test_two_launches_share_the_groups() {
  for (const Problem& problem : {Problem{32 * 4096, 4096, 7168, 32, Grouping::kMasked, Scaling::kMx},
                                 Problem{512, 2048, 5120, 128, Grouping::kOffsets, Scaling::kMx}}) {
    Plan first = make_plan(problem, kH100);
    const Plan second = sm90::split_by_group_size(problem, first, kH100, {}).value();
    for (int rows = 0; rows <= 4096; ++rows)
      EXPECT((first.schedule.token_tiles(rows) > 0) + (second.schedule.token_tiles(rows) > 0) == (rows > 0));
  }
}

void test_a_small_layer_takes_one_tile() {
  const Problem up{4, 5760, 2880, 32, Grouping::kOffsets}, down{4, 2880, 2880, 32, Grouping::kOffsets};
  const Overrides overrides = sm90::layer_overrides(up, down, kH100, {});
  EXPECT(make_plan(up, kH100, overrides).tile == make_plan(down, kH100, overrides).tile);
  EXPECT(sm90::layer_overrides(up, down, kH100, {sm90_32x16}).tile == sm90_32x16);
}

void test_blackwell_choices() {
  const Gpu b200 = named_gpu("B200");
  const auto name = [&](int m, Scaling scaling, bool has_float_output = false) {
    return std::string(kTiles[make_plan({m, 2048, 5120, 16, Grouping::kOffsets, scaling, GemmKind::kForward,
                                         has_float_output},
                                        b200)
                                  .tile]
                           .name);
  };
  for (const auto& [m, tokens] :
       {std::pair{0, 32}, {256, 32}, {257, 64}, {512, 64}, {1024, 128}, {1025, 256}, {1 << 20, 256}}) {
    EXPECT(name(m, Scaling::kRowFast) == "sm100_256x" + std::to_string(tokens));
    EXPECT(name(m, Scaling::kMx) == "sm100_256x" + std::to_string(std::max(tokens, 64)) + "_mx");
    EXPECT(name(m, Scaling::kRowPrecise, true) == "sm100_256x128_f32");
  }
  EXPECT(candidates({9, 9, 9, 1, Grouping::kUniform, Scaling::kBlock128}, b200).empty());
  EXPECT(make_plan({9, 9, 9, 1}, b200, {std::nullopt, 113}).blocks == 112);
}

void test_overrides() {
  for (int id = 0; id < kTileCount; ++id) {
    set_overrides({tile_named(kTiles[id].name), 113});
    EXPECT(current_overrides().tile == id && current_overrides().sm_limit == 113);
    if (kTiles[id].architecture != Architecture::kSm90) {
      EXPECT_REFUSED("not one of those for the NVIDIA H100",
                     make_plan({9, 9, 9, 1}, kH100, {static_cast<TileId>(id)}));
    } else if (kTiles[id].cluster > 1 && !kTiles[id].shares_weights) {
      EXPECT_REFUSED("raise sm_limit", make_plan({9, 9, 9, 1}, kH100, {static_cast<TileId>(id), 1}));
    }
  }
  set_overrides({});
  EXPECT(!current_overrides().tile && current_overrides().sm_limit == 0);
  EXPECT_REFUSED("got 'nothing'", tile_named("nothing"));
  EXPECT_REFUSED("got 'V100'", named_gpu("V100"));
}

}  // namespace

int main() {
  test_choices();
  test_every_plan_fits_its_device();
  test_overrides();
  test_an_sm_limit_takes_no_cluster();
  test_a_hot_expert_is_allowed_for();
  test_gathering();
  test_gathering_may_change_the_tile();
  test_preloading_may_change_the_tile();
  test_gating();
  test_a_small_layer_takes_one_tile();
  test_two_launches_share_the_groups();
  test_blackwell_choices();
  return test::finish();
}
