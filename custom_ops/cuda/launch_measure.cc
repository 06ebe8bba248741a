// Launches measure.cuh.
#include <algorithm>

#include "passes.h"

namespace ko::cuda {

void measure(std::vector<Measured> measured, const Buffer& result, const Executor& executor) {
  constexpr int64_t kUnit = MeasureArguments::kValuesAtOnce;
  constexpr int kMostWarps = 1 << 15;
  std::stable_sort(measured.begin(), measured.end(),
                   [](const Measured& a, const Measured& b) { return a.variable < b.variable; });
  std::vector<Gradient> gradients;
  std::vector<Work> work;
  for (const Measured& one : measured) {
    const Gradient& gradient = gradients.emplace_back(one.gradient);
    // A sparse row is bound by memory latency, so it costs at least as much as a dense unit.
    const bool is_dense = gradient.kind == GradientKind::kDense;
    work.push_back({is_dense ? divide_up(gradient.values.size, kUnit) : gradient.ids.size,
                    is_dense ? kUnit : std::max(gradient.width, kUnit)});
  }
  const std::vector<int> starts = deal(work, 4 * kUnit, kMostWarps);
  const int count = measured.size(), variables = result.size / 2;
  std::vector<int> bounds;
  for (int variable = 0, i = 0; variable <= variables; ++variable) {
    while (i < count && measured[i].variable < variable) ++i;
    bounds.push_back(starts[i]);
  }

  Stream stream(executor);
  const auto [table, warp_starts, part_bounds] =
      stream.upload(sort_gradients(gradients, stream), starts, bounds);
  const MeasureArguments call{
      {warp_starts, count}, table, stream.allocate<double>(starts.back()), part_bounds, result};
  stream.launch("ko_sum_squares", starts.back(), call);
  stream.launch("ko_add_parts", variables, call);
  stream.submit();
}

}  // namespace ko::cuda
