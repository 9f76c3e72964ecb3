// Every output element belongs to exactly one tile, and no tile crosses a group.
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "core/blocked_layout.h"
#include "core/planner.h"
#include "expect.h"

using namespace g8;

namespace {

void check_cover(const std::vector<int>& sizes, int n, Grouping grouping, Scaling scaling, TileId id) {
  const int groups = sizes.size(), slab = *std::max_element(sizes.begin(), sizes.end()) + 1;
  const int m = has_slabs(grouping) ? groups * slab : std::accumulate(sizes.begin(), sizes.end(), 3);
  const Schedule schedule =
      make_plan({m, n, 256, groups, grouping, scaling}, named_gpu("H100"), {id}).schedule;
  test::describe(kTiles[id].name, "groups", groups, "m", m, "n", n);

  std::vector<int> row_ends, tile_ends, owner(m, -1);
  for (int group = 0, rows = 0, tiles = 0; group < groups; ++group) {
    std::fill_n(owner.begin() + (has_slabs(grouping) ? group * slab : rows), sizes[group], group);
    row_ends.push_back(rows += sizes[group]);
    tile_ends.push_back(tiles += schedule.token_tiles(sizes[group]));
  }
  const GroupTable table{row_ends.data(), tile_ends.data(), groups};

  const int across = ceil_div(n, schedule.features);
  std::vector<int> visits(int64_t{m} * across);
  for (int work = 0; work < schedule.work_count(table); ++work) {
    const Tile tile = schedule.locate(table, work);
    const bool may_be_half = work >= schedule.work_count(table) - schedule.wave;
    EXPECT(tile.rows >= !may_be_half && tile.rows <= kTiles[id].tokens);
    EXPECT(tile.feature >= 0 && tile.feature < n && tile.feature % schedule.features == 0);
    const bool may_stream = tile.rows == sizes.at(tile.group) && row_ends.back() <= schedule.evict_first_rows;
    EXPECT(tile.evict_first == may_stream || (may_be_half && may_stream));
    for (int row = tile.row; row < tile.row + tile.rows; ++row) {
      EXPECT(owner.at(row) == tile.group);
      ++visits.at(int64_t{row} * across + tile.feature / schedule.features);
    }
  }
  for (size_t i = 0; i < visits.size(); ++i) EXPECT(visits[i] == (owner[i / across] >= 0));
}

void test_random_routings() {
  std::mt19937 random(1);
  for (int draw = 0; draw < 3000; ++draw) {
    std::vector<int> sizes(1 + random() % 20);
    const int largest = 1 << random() % 12;
    for (int& size : sizes) size = random() % 3 ? random() % (largest + 1) : 0;
    check_cover(sizes, 1 + random() % 5000, draw % 2 ? Grouping::kOffsets : Grouping::kMasked,
                test::kScalings[random() % std::size(test::kScalings)],
                static_cast<TileId>(random() % test::kSm90TileCount));
  }
}

void test_extremes() {
  for (int id = 0; id < test::kSm90TileCount; ++id) {
    check_cover(std::vector<int>(kMaxGroups, 2), 128, Grouping::kOffsets, Scaling::kMx,
                static_cast<TileId>(id));
    check_cover({0, 0, 0}, 1, Grouping::kSizes, Scaling::kRowFast, static_cast<TileId>(id));
    check_cover({2'000'000, 1}, 70, Grouping::kOffsets, Scaling::kRowPrecise, static_cast<TileId>(id));
  }
}

void test_groups_are_cut_evenly() {
  const int row_ends[] = {260}, tile_ends[] = {2};
  const Schedule schedule{256, 16, 0, 128, 1, 16};
  EXPECT(schedule.locate({row_ends, tile_ends, 1}, 0).rows == 144);
  EXPECT(schedule.locate({row_ends, tile_ends, 1}, 1).rows == 116);
}

void test_a_short_last_wave_is_shared() {
  const int row_ends[] = {1280}, tile_ends[] = {5};
  const GroupTable table{row_ends, tile_ends, 1};
  const Schedule schedule{256, 16, 0, 128, 1, 16, 4};
  EXPECT(schedule.work_count(table) == 6);
  EXPECT(schedule.locate(table, 3).rows == 256);
  for (int half = 0; half < 2; ++half) {
    const Tile tile = schedule.locate(table, 4 + half);
    EXPECT(tile.row == 1024 + 128 * half && tile.rows == 128);
  }
}

void test_weights_stream_only_past_a_small_output() {
  const auto streams = [](int rows_each, int k) {
    const int groups = 128, capacity = 256;
    std::vector<int> row_ends, tile_ends;
    for (int group = 1; group <= groups; ++group)
      row_ends.push_back(group * rows_each), tile_ends.push_back(group);
    const Plan plan = make_plan({groups * capacity, 2048, k, groups, Grouping::kMasked}, named_gpu("H100"),
                                {sm90_128x256, 0, 256});
    return plan.schedule.locate({row_ends.data(), tile_ends.data(), groups}, 0).evict_first;
  };
  EXPECT(streams(8, 768));
  EXPECT(!streams(192, 768));
  EXPECT(!streams(8, 720));
}

void test_blocked_layout_is_a_permutation() {
  std::vector<int> visits(256 * 12);
  for (int row = 0; row < 256; ++row) {
    for (int column = 0; column < 12; ++column) ++visits.at(blocked_offset(row, column, 3));
  }
  EXPECT(std::all_of(visits.begin(), visits.end(), [](int count) { return count == 1; }));
  EXPECT(blocked_offset(128 + 33, 6, 3) == 4 * 512 + 16 + 4 + 2);
}

}  // namespace

int main() {
  test_random_routings();
  test_extremes();
  test_groups_are_cut_evenly();
  test_a_short_last_wave_is_shared();
  test_weights_stream_only_past_a_small_output();
  test_blocked_layout_is_a_permutation();
  return test::finish();
}
