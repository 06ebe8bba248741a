// The read pass: each gradient's sum of squares. In double, float32 values cannot overflow it.
//
// Each warp writes one partial sum, and a second launch adds those in a fixed order. With no
// atomics, the result depends on the sizes and values alone.
#include "kernels.cuh"
#include "merge.cuh"

namespace ko::cuda {
namespace {

constexpr int kTilesAtOnce = 4;  // one tensor alone must keep enough loads in flight
constexpr int64_t kValuesAtOnce = kTilesAtOnce * kTile;
constexpr int kMostWarps = 1 << 15;

template <class T>
KO_DEVICE double dense_squares(const Buffer values, Share share) {
  double total = 0;
  for (int64_t unit = share.first; unit * kValuesAtOnce < values.size; unit += share.stride) {
    Fetched<T> fetched[kTilesAtOnce];
#pragma unroll
    for (int k = 0; k < kTilesAtOnce; ++k) {
      fetched[k].fetch(values.data, values.dtype, Run(unit * kTilesAtOnce + k, values.size));
    }
#pragma unroll
    for (int k = 0; k < kTilesAtOnce; ++k) {
      const Quad<T> g = fetched[k].widened(values.dtype);
      KO_EACH_OF_QUAD(i) total += static_cast<double>(g[i]) * g[i];
    }
  }
  return total;
}

template <class T>
KO_DEVICE double sparse_squares(const SortedGradient& sorted, Share share) {
  double total = 0;
  for (int64_t i = share.first; i < sorted.gradient.ids.size; i += share.stride) {
    Repeats repeats;
    if (!sorted.starts_row(i, repeats)) continue;
    for (int64_t column = lane(); column < sorted.gradient.width; column += kLanes) {
      const double g = sorted.sum<T>(repeats, column);
      total += g * g;
    }
  }
  return total;
}

template <class T>
KO_DEVICE double squares(const SortedGradient& sorted, Share share) {
  return sorted.gradient.kind == GradientKind::kDense
             ? dense_squares<T>(sorted.gradient.values, share)
             : sparse_squares<T>(sorted, share);
}

__global__ void __launch_bounds__(kThreadsPerBlock)
    sum_squares(Deal deal, const SortedGradient* gradients, double* parts) {
  Share share;
  if (!deal.find(share)) return;
  const SortedGradient& sorted = gradients[share.tensor];
  const bool is_double = sorted.gradient.values.dtype == DType::kFloat64;
  const double total =
      warp_sum(is_double ? squares<double>(sorted, share) : squares<float>(sorted, share));
  if (lane() == 0) parts[warp_index()] = total;
}

// A warp per variable, whose parts are [bounds[variable], bounds[variable + 1]).
template <class T>
__global__ void add_parts(const double* parts, const int* bounds, int variables, T* result) {
  const int variable = warp_index();
  if (variable >= variables) return;
  double total = 0;
  for (int i = bounds[variable] + lane(); i < bounds[variable + 1]; i += kLanes) total += parts[i];
  total = warp_sum(total);
  if (lane() != 0) return;
  result[variable] = static_cast<T>(total);
  result[variables + variable] = static_cast<T>(total * kShrinkSquared);
}

}  // namespace

void measure(std::vector<Measured> measured, const Buffer& result, const Stream& stream) {
  std::stable_sort(measured.begin(), measured.end(),
                   [](const Measured& a, const Measured& b) { return a.variable < b.variable; });
  std::vector<Gradient> gradients;
  std::vector<Work> work;
  for (const Measured& one : measured) {
    const Gradient& gradient = gradients.emplace_back(one.gradient);
    // Rows wait for memory one by one, so each counts as much as a dense unit.
    const bool is_dense = gradient.kind == GradientKind::kDense;
    work.push_back({is_dense ? divide_up(gradient.values.size, kValuesAtOnce) : gradient.ids.size,
                    is_dense ? kValuesAtOnce : std::max(gradient.width, kValuesAtOnce)});
  }
  const std::vector<int> starts = deal(work, 4 * kValuesAtOnce, kMostWarps);
  const int count = measured.size(), variables = result.size / 2;
  std::vector<int> bounds;
  for (int variable = 0, i = 0; variable <= variables; ++variable) {
    while (i < count && measured[i].variable < variable) ++i;
    bounds.push_back(starts[i]);
  }

  const auto [table, warp_starts, part_bounds] =
      stream.upload(sort_gradients(gradients, stream), starts, bounds);
  double* parts = stream.allocate<double>(starts.back());
  stream.launch(sum_squares, starts.back(), Deal{warp_starts, count}, table, parts);
  if (result.dtype == DType::kFloat64) {
    stream.launch(add_parts<double>, variables, parts, part_bounds, variables,
                  static_cast<double*>(result.data));
  } else {
    stream.launch(add_parts<float>, variables, parts, part_bounds, variables,
                  static_cast<float*>(result.data));
  }
}

}  // namespace ko::cuda
