// Which tiles a block works on: every gridDim-th one of the Schedule.
//
// With PDL the kernel starts while earlier ones are finishing, so the offsets may not be final. It scans them
// anyway, as a guess. Once the earlier kernels have finished, the producers load the first tiles at once,
// while the consumers check the guess. If the offsets have changed, those tiles are dropped and the groups
// are scanned again, so a wrong guess costs time and never changes a result. In an expert layer the groups,
// or the picks that they are counted from, are final already, and the guess needs no check.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace g8::sm90 {

template <class C>
class Scheduler {
 public:
  // A cluster's blocks might guess differently, and a weight gradient's extents are not checked.
  static constexpr bool kCanGuess = C::kCluster == 1 && !C::kWgrad;
  static_assert(!C::kPreloads || (kCanGuess && C::kStagedTokens == 0), "a preloaded stage must not be lent");

  __device__ Scheduler(const Params& params, const Pipeline<C>& pipeline)
      : params_(params), control_(pipeline.control()), storage_(pipeline.table_storage()) {}

  __device__ GroupTable table() const { return table_in(storage_, params_.args.groups.count); }

  // Called by the whole block, which it syncs. The consumers scan while the producers set up.
  __device__ __forceinline__ void guess() const {
    const ExpertIds& picks = params_.args.expert_ids;
    if (counts()) count_slots(picks, params_.args.groups.count, storage_);
    if (guesses() && uniform(threadIdx.x < C::kConsumerThreads)) scan(counts());
    __syncthreads();
  }

  // Called by the consumers. `discard_tile` must take a guessed tile out of the pipeline.
  template <class Discard>
  __device__ __forceinline__ void confirm(Discard discard_tile) const {
    pdl_wait();
    const GroupsView& groups = params_.args.groups;
    const bool is_right = uniform(
        guesses() && (counts() || groups.is_final || still_describes(table(), groups, C::kConsumerThreads)));
    if (!is_right) {
      const unsigned end = guesses() ? count() : 0;
#pragma unroll 1
      for (int i = 0; i < guessed_tiles() && first() + i * stride() < end; ++i) discard_tile();
      control_.guess_taken.wait(0);
      sync_threads(C::kConsumerThreads);
      scan();
    }
    if (threadIdx.x == 0) control_.guess_was_right = is_right;
    control_.table_confirmed.arrive();
  }

  __device__ void await_confirmation() const { control_.table_confirmed.wait(0); }

  // Calls `visit` once for each tile of the confirmed table.
  template <class Visit>
  __device__ __forceinline__ void consume(Visit visit) const {
#pragma unroll 1
    for (int left = count() - first(); left > 0; left -= stride()) visit();
  }

  // Called by each producer warp, from the guess on. If the kernel preloads, it calls `preload` on the
  // guessed tiles before the earlier kernels have finished. A search of the table takes longer than a short
  // tile, so each lane locates one of the next 32.
  template <class Preload, class Load>
  __device__ __forceinline__ void produce(Preload preload, Load load) const {
    const unsigned lane = threadIdx.x % kWarp;
    unsigned work = first(), end = guesses() ? count() : 0, turn = 0;
    Tile located{};
#pragma unroll 1
    for (bool is_guess = true; is_guess || work < end;) {
      if (turn == 0 && work + lane * stride() < end)
        located = params_.schedule.locate(table(), work + lane * stride());
      // The first tile is found before the wait, to leave the least to do after it.
      const Tile tile = work < end ? tile_of_lane(located, turn) : Tile{};
      if (is_guess && turn == 0) {
        control_.guess_taken.arrive();
#pragma unroll 1
        for (int i = 0; C::kPreloads && i < guessed_tiles() && work + i * stride() < end; ++i)
          preload(tile_of_lane(located, i));
        pdl_wait();
      }
      if (work < end) load(tile);
      work += stride(), turn = (turn + 1) % kWarp;
      if (is_guess && (kGuessesOneTile || turn >= guessed_tiles() || work >= end)) {
        is_guess = false;
        await_confirmation();
        if (!uniform(control_.guess_was_right)) work = first(), end = count(), turn = 0;
      }
    }
  }

 private:
  // A large tile outlasts the check, however short its K.
  static constexpr bool kGuessesOneTile = C::kIsLarge;

  __device__ bool guesses() const { return kCanGuess && params_.guessed_tiles > 0; }
  __device__ bool counts() const { return C::kCountsPicks && guesses() && params_.args.expert_ids.slots > 0; }
  __device__ int guessed_tiles() const { return kGuessesOneTile ? 1 : params_.guessed_tiles; }

  // Called by the consumers.
  __device__ __forceinline__ void scan(bool is_counted = false) const {
    scan_groups(
        params_.args.groups, storage_, control_.scan_totals, C::kConsumerThreads,
        [&](int rows) { return params_.schedule.token_tiles(rows); }, is_counted);
  }

  __device__ static unsigned first() { return blockIdx.x / C::kCluster; }
  __device__ static unsigned stride() { return gridDim.x / C::kCluster; }

  // Of the whole grid. Groups that are not valid have no work.
  __device__ unsigned count() const {
    return uniform(table().total_rows() <= params_.args.problem.m ? params_.schedule.work_count(table()) : 0);
  }

  // This block's share of the tile that `lane` has located, with its run of K.
  __device__ __forceinline__ Tile tile_of_lane(const Tile& located, int lane) const {
    const auto pick = [&](int value) { return uniform(threadIdx.x % kWarp == lane ? value : 0); };
    const int rank = blockIdx.x % C::kCluster;
    Tile tile{pick(located.group),
              pick(located.row),
              pick(located.rows),
              pick(located.feature) + (C::kSharesWeights ? 0 : rank * C::kFeatures),
              pick(located.evict_first) != 0,
              0,
              params_.args.problem.k};
    if constexpr (C::kSharesWeights) {
      tile.most_rows = min(round_up((tile.rows + 1u) / 2, C::kTokenStep), tile.rows);
      tile.row += rank * tile.most_rows;
      tile.rows = rank ? tile.rows - tile.most_rows : tile.most_rows;
    }
    if constexpr (C::kWgrad) {
      tile.first_k = uniform(params_.args.extents[tile.group].first_column);
      tile.k = uniform(params_.args.extents[tile.group].rows);
    }
    return tile;
  }

  const Params& params_;
  Control<C>& control_;
  int* storage_;
};

}  // namespace g8::sm90
