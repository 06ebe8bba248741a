// Launches lookup.cuh.
#include <algorithm>

#include "passes.h"

namespace ko::cuda {

void look_up(const Lookup& lookup, const Executor& executor) {
  constexpr int kMostWarps = 1 << 14, kMostScanningWarps = 1 << 11, kLeastBagsPerWarp = 8 * kLanes;
  int64_t start_count = 0;
  for (const Feature& each : lookup.features) start_count += each.is_jagged() ? each.bags + 1 : 0;
  Stream stream(executor);
  int32_t* starts = stream.allocate<int32_t>(start_count);

  std::vector<PlacedFeature> features;
  std::vector<Work> work, scanning;
  for (const Feature& feature : lookup.features) {
    features.push_back({feature, feature.is_jagged() ? starts : nullptr});
    starts += feature.is_jagged() ? feature.bags + 1 : 0;
    scanning.push_back({feature.is_jagged() ? divide_up(feature.bags + 1, kLanes) : 0, kLanes});
    // Even with no bags, one warp must mark the values as unused.
    const int64_t bags = std::max<int64_t>(feature.bags, 1);
    work.push_back({bags, (feature.ids.size / bags + 1) * divide_up(feature.width, kLanes)});
  }
  const std::vector<int> warps = deal(work, 1, kMostWarps);
  const int count = features.size();
  const std::vector<int> scanners = deal(scanning, kLeastBagsPerWarp, kMostScanningWarps);
  const auto [table, warp_starts, scanner_starts, least_found] =
      stream.upload(features, warps, scanners, std::vector{LookupArguments::kNoProblem});
  LookupArguments call{{scanner_starts, count},
                       table,
                       stream.allocate<int64_t>(scanners.back()),
                       const_cast<uint64_t*>(least_found),
                       lookup.problem};
  stream.launch("ko_sum_lengths", scanners.back(), call);
  stream.launch("ko_find_bags", scanners.back(), call);
  call.deal.starts = warp_starts;
  stream.launch("ko_pool_bags", warps.back(), call);
  stream.launch("ko_report_problem", 1, call);
  stream.submit();
}

}  // namespace ko::cuda
