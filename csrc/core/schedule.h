// Which part of the output each unit of work covers. The kernels and the host tests share this code.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace g8 {

// Running totals over the groups: of their rows, and of some unit that rows are packed into.
struct GroupTable {
  const int* row_ends;
  const int* unit_ends;
  int groups;

  G8_HOST_DEVICE int rows_before(int group) const { return group ? row_ends[group - 1] : 0; }
  G8_HOST_DEVICE int units_before(int group) const { return group ? unit_ends[group - 1] : 0; }
  G8_HOST_DEVICE int rows(int group) const { return row_ends[group] - rows_before(group); }
  G8_HOST_DEVICE int units(int group) const { return unit_ends[group] - units_before(group); }
  G8_HOST_DEVICE int total_rows() const { return row_ends[groups - 1]; }
  G8_HOST_DEVICE int total_units() const { return unit_ends[groups - 1]; }
  G8_HOST_DEVICE int group_of_row(int row) const { return first_above(row_ends, row); }
  G8_HOST_DEVICE int group_of_unit(int unit) const { return first_above(unit_ends, unit); }

 private:
  G8_HOST_DEVICE int first_above(const int* ends, int value) const {
    // Quarters and not halves, since three reads together take no longer than one.
    const int last = groups - 1;
    int low = 0;
    for (int size = groups; size > 1;) {
      size = (size + 3) >> 2;
      const auto is_passed = [&](int parts) { return ends[smaller(low + parts * size - 1, last)] <= value; };
      low += (is_passed(1) + is_passed(2) + is_passed(3)) * size;
    }
    return smaller(low, last);
  }
};

constexpr int table_bytes(int groups) { return 2 * sizeof(int) * groups; }

// Where a group lies in a tensor, and in the transposed copy that a weight gradient reads.
struct alignas(16) GroupExtent {
  int first_row;
  int rows;          // -1 in every group if the offsets or sizes are not valid
  int first_column;  // of the copy
  int first_square;  // of the runs of 128 rows, which restart at each group
};

struct Tile {
  int group;
  int row;            // first row of x and of the output
  int rows;           // all within the group
  int feature;        // first weight row of the cluster
  bool evict_first;   // its weights are read once, so they should leave L2 first
  int first_k = 0;    // the run of K that it sums over, which the kernel fills in
  int k = 0;          // -1 for a weight gradient whose groups are not valid
  int most_rows = 0;  // of any block in a cluster that divides its tokens. The kernel fills that in too
};

// A table's units are token tiles here. Work runs group by group; within a group, a band of weights
// stays in L2 while the group's tokens stream past it.
struct Schedule {
  int tile_tokens;  // the most rows in a tile, a multiple of token_step
  int token_step;
  int slab_rows;  // rows from one group's start to the next, or 0 if they follow one another
  int features;   // weight rows of a cluster
  int feature_tiles;
  int band_tiles;
  int wave = 0;              // clusters in the grid; or 0 if tiles are too small to gain by being halved
  int evict_first_rows = 0;  // the most rows of a call in which weights that are read once leave L2 first
  int least_rows = 0;        // groups outside these two sizes are left to another launch
  int most_rows = INT32_MAX;

  G8_HOST_DEVICE int token_tiles(int rows) const {
    if (rows < least_rows || rows > most_rows) return 0;
    return rows <= tile_tokens ? rows > 0 : quotient(rows - 1, tile_tokens) + 1;  // dividing is slow
  }
  G8_HOST_DEVICE int work_count(const GroupTable& table) const { return tiles(table) + halved_tiles(table); }

  // The second half of a very small tile may have no rows.
  G8_HOST_DEVICE Tile locate(const GroupTable& table, int work) const {
    const int first_halved = tiles(table) - halved_tiles(table), half = work - first_halved;
    const Tile tile = locate_whole(table, half < 0 ? work : first_halved + half / 2);
    return half < 0 ? tile : cut(tile, 2, half % 2);
  }

 private:
  G8_HOST_DEVICE int tiles(const GroupTable& table) const { return table.total_units() * feature_tiles; }

  // The tiles of a last wave that would leave half the grid idle.
  G8_HOST_DEVICE int halved_tiles(const GroupTable& table) const {
    const int last_wave = wave ? tiles(table) - quotient(tiles(table), wave) * wave : 0;
    return 2 * last_wave <= wave ? last_wave : 0;
  }

  G8_HOST_DEVICE Tile locate_whole(const GroupTable& table, int work) const {
    const int group = table.group_of_unit(quotient(work, feature_tiles));
    const int parts = table.units(group), rows = table.rows(group);
    const int in_group = work - table.units_before(group) * feature_tiles;
    const int first_row = slab_rows ? group * slab_rows : table.rows_before(group);
    if (parts == 1)
      return {group, first_row, rows, in_group * features, table.total_rows() <= evict_first_rows};

    const int band_start = quotient(in_group, parts * band_tiles) * band_tiles;
    const int band_size = smaller(band_tiles, feature_tiles - band_start);
    const int in_band = in_group - band_start * parts;
    const int token_tile = quotient(in_band, band_size);
    const int feature_tile = band_start + in_band - token_tile * band_size;
    return cut({group, first_row, rows, feature_tile * features, false}, parts, token_tile);
  }

  // Cuts rows into near-equal parts. A sliver would cost a whole pass over the weights for a few rows.
  G8_HOST_DEVICE Tile cut(const Tile& whole, int parts, int part) const {
    const int steps = quotient(whole.rows + token_step - 1, token_step);
    const int each = quotient(steps, parts), longer = steps - each * parts;
    const int begin = smaller((part * each + smaller(part, longer)) * token_step, whole.rows);
    const int rows = (each + (part < longer)) * token_step;
    return {whole.group, whole.row + begin, smaller(rows, whole.rows - begin), whole.feature, false};
  }

  // Unsigned division is markedly shorter on the GPU.
  G8_HOST_DEVICE static int quotient(unsigned value, unsigned divisor) { return value / divisor; }
};

}  // namespace g8
