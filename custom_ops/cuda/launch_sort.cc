// Launches sort.cuh.
#include <algorithm>
#include <stdexcept>

#include "passes.h"

namespace ko::cuda {
namespace {

constexpr int kMostWarps = 1 << 13;
constexpr int kGroup = SortedGradient::kGroup;
// Each warp of the sort has a counter for every digit, so it gets at least as many entries.
constexpr int64_t kLeastEntriesPerWarp = SortArguments::kDigits;
constexpr int kMostSortingWarps = 1 << 11;

Entries new_entries(int64_t count, const Stream& stream) {
  return {stream.allocate<uint64_t>(count), stream.allocate<uint32_t>(count)};
}

int passes_for(uint64_t key_count) {
  int passes = 1;
  while ((key_count - 1) >> passes * SortArguments::kBits) ++passes;
  return passes;
}

// Each pass moves the entries to the other list, and the first takes them from `from`.
void sort(Entries from, Entries to, int64_t count, int passes, Stream& stream) {
  const int64_t per_warp =
      std::max(kLeastEntriesPerWarp, divide_up(count, kMostSortingWarps * kLanes) * kLanes);
  const int warps = divide_up(count, per_warp);
  SortArguments pass{from,
                     to,
                     count,
                     per_warp,
                     warps,
                     0,
                     stream.allocate<uint32_t>(SortArguments::kDigits * warps),
                     stream.allocate<uint32_t>(SortArguments::kDigits)};
  for (; passes; --passes, pass.shift += SortArguments::kBits) {
    stream.launch("ko_count_digits", warps, pass);
    stream.launch("ko_sum_counts", SortArguments::kDigits, pass);
    stream.launch("ko_move_entries", warps, pass);
    std::swap(pass.from, pass.to);
  }
}

}  // namespace

std::vector<SortedGradient> sort_gradients(const std::vector<Gradient>& gradients, Stream& stream) {
  std::vector<SortedGradient> results;
  std::vector<Work> ids, groups;
  int64_t entry_count = 0, sum_count = 0;
  for (const Gradient& gradient : gradients) {
    results.push_back({gradient});
    ids.push_back({divide_up(gradient.ids.size, kLanes), kLanes});
    groups.push_back({gradient.ids.size / kGroup, gradient.width});
    entry_count += gradient.ids.size;
    sum_count += gradient.ids.size / kGroup * gradient.width;
  }
  if (entry_count == 0) return results;
  if (entry_count > UINT32_MAX) throw std::invalid_argument("a step has 2^32 indices or more");

  const Entries sorted = new_entries(entry_count, stream), spare = new_entries(entry_count, stream);
  double* group_sums = stream.allocate<double>(sum_count);
  uint64_t key_count = 0;
  int64_t place = 0;
  for (SortedGradient& result : results) {
    const Gradient& gradient = result.gradient;
    if (gradient.ids.size == 0) continue;
    result = {gradient, key_count, {sorted.keys + place, sorted.places + place}, group_sums};
    key_count += gradient.table_rows + 1;
    place += gradient.ids.size;
    group_sums += gradient.ids.size / kGroup * gradient.width;
  }

  const std::vector<int> by_id = deal(ids, 1, kMostWarps), by_group = deal(groups, 1, kMostWarps);
  const auto [table, id_starts, group_starts] = stream.upload(results, by_id, by_group);
  const int count = results.size(), passes = passes_for(key_count);
  // Choose the starting list so that the last pass ends in `sorted`.
  const Entries first = passes % 2 ? spare : sorted, second = passes % 2 ? sorted : spare;
  stream.launch("ko_write_entries", by_id.back(),
                MergeArguments{{id_starts, count}, table, first, sorted});
  sort(first, second, entry_count, passes, stream);
  stream.launch("ko_sum_groups", by_group.back(),
                MergeArguments{{group_starts, count}, table, first, sorted});
  return results;
}

}  // namespace ko::cuda
