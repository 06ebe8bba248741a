// The pooled lookup: find the bags, pool each on a warp, and report one problem.
#pragma once

#include "values.cuh"

namespace ko::cuda {

// Keeps the least of all problems, whichever warp comes first. Those of lengths count as less, as
// they may be the cause of those of ids.
KO_DEVICE void note(const LookupArguments& call, Problem problem, bool is_of_id) {
  if (!problem.check) return;
  const uint64_t rank = static_cast<uint32_t>(problem.check) | uint32_t{is_of_id} << 31;
  atomicMin(reinterpret_cast<unsigned long long*>(call.least_found),
            rank << 32 | static_cast<uint32_t>(problem.value));
}

// The bags that one warp scans. One more follows a feature's last, and starts where that ends.
struct Stretch {
  const Feature& feature;
  int64_t begin, end;

  KO_DEVICE Stretch(const Feature& of, Share share) : feature(of) {
    const int64_t size = divide_up(feature.bags + 1, share.stride * kLanes) * kLanes;
    begin = share.first * size, end = begin + size;
  }

  KO_DEVICE int64_t length(int64_t bag) const {
    return bag < feature.bags ? integer_at(feature.lengths.data, feature.lengths.dtype, bag) : 0;
  }

  // A negative length counts as 0, and no bag reaches past the values.
  KO_DEVICE int64_t clamped(int64_t count) const {
    return count < 0 ? 0 : count > feature.ids.size ? feature.ids.size : count;
  }
};

// The bags' starts are a prefix sum of the lengths, in two launches. This sums each stretch.
KO_KERNEL(ko_sum_lengths, LookupArguments) {
  Share share;
  if (!find_share(arguments.deal, share)) return;
  const Stretch stretch(arguments.features[share.tensor].feature, share);
  int64_t total = 0;
  for (int64_t bag = stretch.begin + lane(); bag < stretch.end; bag += kLanes) {
    total += stretch.clamped(stretch.length(bag));
  }
  total = warp_sum(total);
  if (lane() == 0) arguments.sums[warp_index()] = total;
}

KO_KERNEL(ko_find_bags, LookupArguments) {
  Share share;
  if (!find_share(arguments.deal, share)) return;
  const PlacedFeature& own = arguments.features[share.tensor];
  const Stretch stretch(own.feature, share);
  const int64_t* const sums = arguments.sums + warp_index() - share.first;
  int64_t total = 0;
  for (int earlier = lane(); earlier < share.first; earlier += kLanes) total += sums[earlier];
  total = warp_sum(total);
  for (int64_t bag = stretch.begin + lane(); bag < stretch.end; bag += kLanes) {
    const int64_t length = stretch.length(bag), start = running_sum(stretch.clamped(length), total);
    if (bag <= own.feature.bags) own.starts[bag] = static_cast<int32_t>(stretch.clamped(start));
    const int64_t room = own.feature.ids.size - start;
    if (length < 0 || (room >= 0 && length > room)) {
      note(arguments, problem_of(own.feature.length_check, length), false);
    }
  }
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
  const Problem problem = with_format(own.feature.table.dtype, [&](auto format) {
    return pool_bags<decltype(format)>(own.feature, own.starts, share);
  });
  note(arguments, problem, true);
}

KO_KERNEL(ko_report_problem, LookupArguments) {
  if (thread_index() > 0) return;
  const uint64_t found = *arguments.least_found;
  const Problem problem{static_cast<int32_t>(found >> 32 & 0x7FFFFFFF),
                        static_cast<int32_t>(found)};
  *arguments.problem = found == LookupArguments::kNoProblem ? Problem{} : problem;
}

}  // namespace ko::cuda
