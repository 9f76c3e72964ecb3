#include "core/tuning.h"

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>

namespace g8 {
namespace {

// The GPU's name comes last, so that a search compares it least.
template <class Name>
using Key = std::tuple<int64_t, int, int, int, Layout, Scaling, Epilogue, Name>;
using Table = std::map<Key<std::string>, Choice, std::less<>>;

std::shared_mutex table_mutex;
Table table;
std::atomic<bool> has_entries{false};

template <class Name>
Key<Name> key_of(const Name& gpu, const Problem& problem) {
  return {bucket_rows(problem),
          problem.n,
          problem.is_wgrad() ? problem.m : problem.k,
          problem.groups,
          layout_of(problem),
          problem.scaling == Scaling::kMixed ? Scaling::kBlock128
                                             : problem.scaling,  // they share their mainloops
          problem.epilogue,
          gpu};
}

int64_t bucket_end(int64_t rows) {
  int64_t end = 1;
  while (end < rows) end *= 2;
  return end / 4 * 3 >= rows && end >= 4 ? end / 4 * 3 : end;
}

}  // namespace

int64_t bucket_rows(const Problem& problem) {
  return problem.is_wgrad() ? bucket_end(problem.k) * problem.groups : bucket_end(problem.m);
}

void set_tuning(const std::vector<TunedEntry>& entries) {
  Table fresh;
  for (const TunedEntry& entry : entries) fresh[key_of(entry.gpu, entry.problem)] = entry.choice;
  const std::unique_lock lock(table_mutex);
  table.swap(fresh);
  has_entries = !table.empty();
}

std::optional<Choice> tuned_choice(std::string_view gpu, const Problem& problem) {
  if (!has_entries) return std::nullopt;
  const std::shared_lock lock(table_mutex);
  const auto found = table.find(key_of(gpu, problem));
  return found == table.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace g8
