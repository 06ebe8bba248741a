// Orders the entries of sparse gradients by id: a stable radix sort, from the lowest digit up.
//
// A pass has three launches. Each warp counts the digits among its entries, the counts are summed
// over the warps, and each warp moves its entries to the places that the sums give.
#pragma once

#include "merge.cuh"

namespace ko::cuda {

constexpr int kDigits = SortArguments::kDigits;

// Each gradient has its own range of keys, so the sort never mixes the entries of two gradients.
KO_KERNEL(ko_write_entries, MergeArguments) {
  Share share;
  if (!find_share(arguments.deal, share)) return;
  const SortedGradient own = arguments.gradients[share.tensor];
  const Gradient& gradient = own.gradient;
  const int64_t place = own.entries.keys - arguments.sorted.keys;
  for (int64_t i = share.first * kLanes + lane(); i < gradient.ids.size;
       i += share.stride * kLanes) {
    const uint64_t id = gradient.id(i), past_the_end = gradient.table_rows;
    arguments.unsorted.keys[place + i] = own.first_key + (id < past_the_end ? id : past_the_end);
    arguments.unsorted.places[place + i] = static_cast<uint32_t>(i);
  }
}

// The warp's own counter for each digit.
KO_DEVICE uint32_t* digit_counters() {
  __shared__ uint32_t counters[kThreadsPerBlock / kLanes][kDigits];
  return counters[threadIdx.x / kLanes];
}

// Goes through the warp's entries in order, and counts each under its digit. `visit` gets an
// entry's index, its key and what its counter held before it.
template <class Visit>
KO_DEVICE void count_in_order(const SortArguments& pass, uint32_t* counters, const Visit& visit) {
  const int64_t begin = warp_index() * pass.per_warp;
  __syncwarp();
  for (int64_t first = begin; first < begin + pass.per_warp && first < pass.count;
       first += kLanes) {
    const int64_t i = first + lane();
    const bool exists = i < pass.count;
    const uint64_t key = exists ? pass.from.keys[i] : 0;
    const uint32_t digit = exists ? key >> pass.shift & (kDigits - 1) : kDigits;
    const uint32_t peers = __match_any_sync(kAllLanes, digit);
    const int earlier = __popc(peers & ((1u << lane()) - 1));
    if (exists) visit(i, key, counters[digit] + earlier);
    __syncwarp();
    if (exists && earlier == 0) counters[digit] += __popc(peers);
    __syncwarp();
  }
}

KO_KERNEL(ko_count_digits, SortArguments) {
  if (warp_index() >= arguments.warps) return;
  uint32_t* const counters = digit_counters();
  for (int digit = lane(); digit < kDigits; digit += kLanes) counters[digit] = 0;
  count_in_order(arguments, counters, [](int64_t, uint64_t, uint32_t) {});
  for (int digit = lane(); digit < kDigits; digit += kLanes) {
    arguments.counts[digit * arguments.warps + warp_index()] = counters[digit];
  }
}

// Computes each digit's prefix sums over the warps, with one warp per digit.
KO_KERNEL(ko_sum_counts, SortArguments) {
  uint32_t* const counts = arguments.counts + warp_index() * arguments.warps;
  uint32_t total = 0;
  for (int first = 0; first < arguments.warps; first += kLanes) {
    const int i = first + lane();
    const uint32_t before = running_sum<uint32_t>(i < arguments.warps ? counts[i] : 0, total);
    if (i < arguments.warps) counts[i] = before;
  }
  if (lane() == 0) arguments.totals[warp_index()] = total;
}

KO_KERNEL(ko_move_entries, SortArguments) {
  if (warp_index() >= arguments.warps) return;
  uint32_t* const places = digit_counters();
  uint32_t total = 0;
  for (int digit = lane(); digit < kDigits; digit += kLanes) {
    places[digit] = running_sum(arguments.totals[digit], total) +
                    arguments.counts[digit * arguments.warps + warp_index()];
  }
  count_in_order(arguments, places, [&](int64_t i, uint64_t key, uint32_t place) {
    arguments.to.keys[place] = key;
    arguments.to.places[place] = arguments.from.places[i];
  });
}

template <class Values>
KO_DEVICE void sum_groups(const SortedGradient& own, Share share) {
  const int64_t width = own.gradient.width, groups = own.gradient.ids.size / kGroup;
  for (int64_t group = share.first; group < groups; group += share.stride) {
    const int64_t first = group * kGroup;
    const uint64_t key = own.entries.keys[first];
    const bool is_dropped = key == own.first_key + own.gradient.table_rows;
    if (is_dropped || own.entries.keys[first + kGroup - 1] != key) continue;
    for (int64_t column = lane(); column < width; column += kLanes) {
      double total = 0;
#pragma unroll 8
      for (int i = 0; i < kGroup; ++i)
        total += entry_at<double, Values::kValue>(own, first + i, column);
      own.group_sums[group * width + column] = total;
    }
  }
}

KO_KERNEL(ko_sum_groups, MergeArguments) {
  Share share;
  if (!find_share(arguments.deal, share)) return;
  const SortedGradient own = arguments.gradients[share.tensor];
  with_format(own.gradient.values.dtype,
              [&](auto format) { sum_groups<decltype(format)>(own, share); });
}

}  // namespace ko::cuda
