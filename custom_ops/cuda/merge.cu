#include "merge.cuh"

#include <cub/device/device_radix_sort.cuh>

namespace ko::cuda {
namespace {

constexpr int kMostWarps = 1 << 13;
constexpr int kGroup = SortedGradient::kGroup;

// The entries of all gradients, one gradient after the other.
struct Entries {
  uint64_t* keys;
  uint32_t* sources;

  Entries(int64_t count, const Stream& stream)
      : keys(stream.allocate<uint64_t>(count)), sources(stream.allocate<uint32_t>(count)) {}
};

// Each gradient has a range of keys to itself, so its entries keep their place in the sort.
__global__ void write_entries(Deal deal, const SortedGradient* gradients, Entries unsorted,
                              Entries sorted) {
  Share share;
  if (!deal.find(share)) return;
  const SortedGradient own = gradients[share.tensor];
  const Gradient& gradient = own.gradient;
  const int64_t place = own.keys - sorted.keys;
  for (int64_t i = share.first * kLanes + lane(); i < gradient.ids.size;
       i += share.stride * kLanes) {
    const int64_t id = integer_at(gradient.ids.data, gradient.ids.dtype, i);
    const bool is_inside = id >= 0 && id < gradient.table_rows;
    unsorted.keys[place + i] = own.first_key + (is_inside ? id : gradient.table_rows);
    unsorted.sources[place + i] = static_cast<uint32_t>(i) / static_cast<uint32_t>(gradient.bag);
  }
}

__global__ void sum_groups(Deal deal, const SortedGradient* gradients) {
  Share share;
  if (!deal.find(share)) return;
  const SortedGradient own = gradients[share.tensor];
  const int64_t width = own.gradient.width, groups = own.gradient.ids.size / kGroup;
  for (int64_t group = share.first; group < groups; group += share.stride) {
    const int64_t first = group * kGroup;
    const uint64_t key = own.keys[first];
    const bool is_dropped = key == own.first_key + own.gradient.table_rows;
    if (is_dropped || own.keys[first + kGroup - 1] != key) continue;
    for (int64_t column = lane(); column < width; column += kLanes) {
      double total = 0;
      for (int i = 0; i < kGroup; ++i) total += own.entry<double>(first + i, column);
      own.group_sums[group * width + column] = total;
    }
  }
}

void sort(const Entries& from, const Entries& to, int64_t count, uint64_t key_count,
          const Stream& stream) {
  int bits = 1;
  while (key_count > uint64_t{1} << bits) ++bits;
  size_t bytes = 0;
  const auto run = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, from.keys, to.keys, from.sources,
                                          to.sources, count, 0, bits, stream.handle()));
  };
  run(nullptr);  // only asks for the size
  run(stream.allocate<char>(std::max<size_t>(bytes, 1)));
}

}  // namespace

std::vector<SortedGradient> sort_gradients(const std::vector<Gradient>& gradients,
                                           const Stream& stream) {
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

  const Entries unsorted(entry_count, stream), sorted(entry_count, stream);
  double* group_sums = stream.allocate<double>(sum_count);
  uint64_t key_count = 0;
  int64_t place = 0;
  for (SortedGradient& result : results) {
    const Gradient& gradient = result.gradient;
    if (gradient.ids.size == 0) continue;
    result = {gradient, key_count, sorted.keys + place, sorted.sources + place, group_sums};
    key_count += gradient.table_rows + 1;
    place += gradient.ids.size;
    group_sums += gradient.ids.size / kGroup * gradient.width;
  }

  const std::vector<int> by_id = deal(ids, 1, kMostWarps), by_group = deal(groups, 1, kMostWarps);
  const auto [table, id_starts, group_starts] = stream.upload(results, by_id, by_group);
  const int count = results.size();
  stream.launch(write_entries, by_id.back(), Deal{id_starts, count}, table, unsorted, sorted);
  sort(unsorted, sorted, entry_count, key_count, stream);
  stream.launch(sum_groups, by_group.back(), Deal{group_starts, count}, table);
  return results;
}

}  // namespace ko::cuda
