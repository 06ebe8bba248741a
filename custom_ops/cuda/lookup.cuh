// The pooled lookup: find the bags, pool each on a warp, and report the first problem.
#pragma once

#include "values.cuh"

namespace ko::cuda {

// Returns, in every lane, the problem of the lowest lane that has one.
KO_DEVICE Problem first_problem(Problem own) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Problem other{__shfl_xor_sync(kAllLanes, own.check, distance),
                        __shfl_xor_sync(kAllLanes, own.value, distance)};
    if (other.check && (!own.check || (lane() & distance))) own = other;
  }
  return own;
}

// One warp per feature computes where its bags start, as a prefix sum of the lengths. A negative
// length counts as 0, and no bag reaches past the values.
KO_KERNEL(ko_find_bags, LookupArguments) {
  const int k = warp_index();
  if (k >= arguments.deal.tensors) return;
  const Feature& feature = arguments.features[k].feature;
  int32_t* const starts = arguments.features[k].starts;
  const int64_t capacity = feature.ids.size;
  Problem problem{};
  int64_t total = 0;
  for (int64_t first = 0; starts && first <= feature.bags; first += kLanes) {
    const int64_t bag = first + lane();
    const int64_t length =
        bag < feature.bags ? integer_at(feature.lengths.data, feature.lengths.dtype, bag) : 0;
    const int64_t start = running_sum<int64_t>(length < 0          ? 0
                                               : length > capacity ? capacity
                                                                   : length,
                                               total);
    if (bag <= feature.bags)
      starts[bag] = static_cast<int32_t>(start < capacity ? start : capacity);
    const bool is_bad = length < 0 || (start <= capacity && length > capacity - start);
    const Problem found = first_problem(problem_of(is_bad ? feature.length_check : 0, length));
    if (!problem.check) problem = found;
  }
  if (lane() == 0) arguments.problems[k] = problem;
}

template <class Values>
KO_DEVICE Problem pool_bags(const Feature feature, const int32_t* starts, Share share) {
  using T = typename Values::Wide;
  Problem problem{};
  for (int64_t bag = share.first; bag < feature.bags; bag += share.stride) {
    const int64_t begin = starts ? starts[bag] : bag * feature.bag_size;
    const int64_t end = starts ? starts[bag + 1] : begin + feature.bag_size;
    const int64_t source = bag * feature.slots + feature.slot;
    const T factor = feature.factor<T>(begin, end);
    for (int64_t column = lane(); column < feature.width; column += kLanes) {
      T total = 0;
#pragma unroll 4
      for (int64_t i = begin; i < end; ++i) {
        const int64_t id = integer_at(feature.ids.data, feature.ids.dtype, i);
        if (!feature.reads(id)) continue;
        total += feature.weight<T>(i) * factor *
                 value_at<T, Values::kValue>(feature.table.data, id * feature.width + column);
      }
      static_cast<T*>(feature.pooled)[source * feature.width + column] = total;
    }
    for (int64_t i = begin + lane(); i < end; i += kLanes) {
      const int64_t id = integer_at(feature.ids.data, feature.ids.dtype, i);
      if (!problem.check && !feature.is_inside(id) && feature.counts(id)) {
        problem = problem_of(feature.id_check, id);
      }
      if (!feature.trained_ids) continue;
      feature.trained_ids[i] = feature.trained_id(id);
      feature.sources[i] = static_cast<int32_t>(source);
      if (feature.scales) static_cast<T*>(feature.scales)[i] = feature.weight<T>(i) * factor;
    }
  }
  if (starts && feature.trained_ids) {
    for (int64_t i = starts[feature.bags] + share.first * kLanes + lane(); i < feature.ids.size;
         i += share.stride * kLanes) {
      feature.leave_out<T>(i);
    }
  }
  return problem;
}

KO_KERNEL(ko_pool_bags, LookupArguments) {
  Share share;
  if (!find_share(arguments.deal, share)) return;
  const PlacedFeature& own = arguments.features[share.tensor];
  const Problem problem = first_problem(with_format(own.feature.table.dtype, [&](auto format) {
    return pool_bags<decltype(format)>(own.feature, own.starts, share);
  }));
  if (lane() == 0) arguments.problems[arguments.deal.tensors + warp_index()] = problem;
}

KO_KERNEL(ko_pick_problem, LookupArguments) {
  if (warp_index() > 0) return;
  const int count = arguments.deal.tensors + arguments.deal.starts[arguments.deal.tensors];
  Problem problem{};
  for (int i = lane(); i < count; i += kLanes) {
    const Problem each = arguments.problems[i];
    if (!problem.check) problem = each;
  }
  problem = first_problem(problem);
  if (lane() == 0) *arguments.problem = problem.check ? problem : Problem{};
}

}  // namespace ko::cuda
