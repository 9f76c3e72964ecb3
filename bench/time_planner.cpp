// The host time of choosing a tile, with and without a tuning table. `make test` builds it.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "core/planner.h"
#include "core/tuning.h"

using namespace g8;

namespace {

// The best of several rounds, for a machine that has other work.
double nanoseconds(Problem problem, const Gpu& gpu) {
  constexpr int kCalls = 2000;
  double best = 1e9;
  for (int round = 0; round < 50; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) {
      problem.m ^= 1;
      make_plan(problem, gpu, current_overrides());
    }
    best = std::min(
        best,
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / kCalls);
  }
  return best;
}

}  // namespace

int main() {
  const Gpu gpu = named_gpu("H100");
  const Problem stacked{500, 2048, 5120, 16, Grouping::kOffsets, Scaling::kRowPrecise};
  const Problem dense{3000, 4096, 4096, 1, Grouping::kUniform, Scaling::kRowPrecise};
  std::printf("stacked %.0f ns, dense %.0f ns, weight gradient %.0f ns\n", nanoseconds(stacked, gpu),
              nanoseconds(dense, gpu),
              nanoseconds(wgrad_problem(32768, 2048, 7168, 8, Scaling::kRowPrecise), gpu));
  std::vector<TunedEntry> entries(1000, {gpu.name, stacked, {sm90_64x64, 64}});
  for (size_t i = 0; i < entries.size(); ++i) entries[i].problem.n += i;
  set_tuning(entries);
  std::printf("with %zu tuned entries: one of them %.0f ns, dense %.0f ns\n", entries.size(),
              nanoseconds(stacked, gpu), nanoseconds(dense, gpu));
}
