// Which tiles a block works on.
//
// A kernel starts while earlier ones are finishing, and they may still be writing the offsets. So it builds
// its table of groups as a guess. Once they have finished, the loaders start on the guess's first tile at
// once, while the consumers check it. A wrong guess costs that one tile's loads, and never a bit.
#pragma once

#include "kernels/sm90/mma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace g8::sm90 {

template <class T>
class BlockWork {
 public:
  __device__ BlockWork(const Params& params, const Pipeline<T>& pipeline)
      : params_(params), control_(pipeline.control()), storage_(pipeline.table_storage()) {}

  __device__ GroupTable table() const { return table_in(storage_, params_.args.groups.count); }
  __device__ static int rank() { return blockIdx.x % T::kCluster; }

  // Called by the whole block, which it syncs.
  __device__ __forceinline__ void guess() const { guesses() ? scan(T::kThreads) : __syncthreads(); }

  // Called by the consumers. `discard_tile` must take the guessed tile out of the pipeline.
  template <class Discard>
  __device__ __forceinline__ void confirm(Discard discard_tile) const {
    await_earlier_kernels();
    const bool is_right =
        uniform(guesses() && still_describes(table(), params_.args.groups, T::kConsumerThreads));
    if (!is_right) {
      if (guesses() && first() < count()) discard_tile();
      control_.guess_taken.wait(0);
      sync_threads(T::kConsumerThreads);
      scan(T::kConsumerThreads);
    }
    if (threadIdx.x == 0) control_.guess_was_right = is_right;
    control_.table_confirmed.arrive();
  }

  __device__ void await_confirmation() const { control_.table_confirmed.wait(0); }

  // Calls `visit` once for each tile of the confirmed table.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const unsigned end = count();
#pragma unroll 1
    for (unsigned work = first(); work < end; work += stride()) visit();
  }

  // Called by each loading warp, from the guess on. A search of the table takes longer than a short tile, so
  // each lane locates one of the next 32.
  template <class Load>
  __device__ __forceinline__ void for_each_tile(Load load) const {
    const unsigned lane = threadIdx.x % kWarp;
    unsigned work = first(), end = guesses() ? count() : 0, turn = 0;
    Tile located{};
#pragma unroll 1
    for (bool is_guess = true; is_guess || work < end; is_guess = false) {
      if (turn == 0 && work + lane * stride() < end)
        located = params_.schedule.locate(table(), work + lane * stride());
      if (is_guess) {
        control_.guess_taken.arrive();
        await_earlier_kernels();
      }
      if (work < end) load(tile_of_lane(located, turn));
      work += stride(), turn = (turn + 1) % kWarp;
      if (is_guess) {
        await_confirmation();
        if (!uniform(control_.guess_was_right)) work = first(), end = count(), turn = 0;
      }
    }
  }

 private:
  // A cluster's blocks might guess differently, and a weight gradient's spans are not checked.
  __device__ bool guesses() const { return T::kCluster == 1 && !T::kSumsGroups && params_.overlap; }

  // Called by the block's first `threads` threads.
  __device__ __forceinline__ void scan(int threads) const {
    scan_groups(params_.args.groups, storage_, control_.scan_totals, threads,
                [&](int rows) { return params_.schedule.token_tiles(rows); });
  }

  __device__ static unsigned first() { return blockIdx.x / T::kCluster; }
  __device__ static unsigned stride() { return gridDim.x / T::kCluster; }

  // Of the whole grid. Groups that are not valid have no work.
  __device__ unsigned count() const {
    return uniform(table().total_rows() <= params_.args.problem.m ? params_.schedule.work_count(table()) : 0);
  }

  __device__ __forceinline__ Tile tile_of_lane(const Tile& located, int lane) const {
    const auto pick = [&](int value) { return uniform(threadIdx.x % kWarp == lane ? value : 0); };
    Tile tile{pick(located.group), pick(located.row), pick(located.rows),
              pick(located.feature) + rank() * T::kFeatures, pick(located.streams) != 0};
    if constexpr (T::kSumsGroups) {
      tile.first_k = uniform(params_.args.spans[tile.group].first_column);
      tile.depth = uniform(params_.args.spans[tile.group].rows);
    }
    return tile;
  }

  const Params& params_;
  Control<T>& control_;
  int* storage_;
};

}  // namespace g8::sm90
