// The measure pass: each gradient's sum of squares. It sums in double, which float32 values cannot
// overflow.
//
// Each warp writes one partial sum, and a second launch adds those in a fixed order. With no
// atomics, the result depends on the sizes and values alone.
#pragma once

#include "merge.cuh"

namespace ko::cuda {

template <class Values>
KO_DEVICE double dense_squares(const Buffer values, Share share) {
  constexpr int kTiles = MeasureArguments::kTilesAtOnce;
  double total = 0;
  for (int64_t unit = share.first; unit * kTiles * kTile < values.size; unit += share.stride) {
    Quad<typename Values::Stored> loaded[kTiles];
    KO_EACH(k, kTiles) {
      loaded[k] = load<typename Values::Stored>(values.data, Run(unit * kTiles + k, values.size));
    }
    KO_EACH(k, kTiles) {
      KO_EACH(i, kQuad) {
        const double g = Values::widened(loaded[k][i]);
        total += g * g;
      }
    }
  }
  return total;
}

template <class Values>
KO_DEVICE double sparse_squares(const SortedGradient& sorted, Share share) {
  double total = 0;
  for (int64_t i = share.first; i < sorted.gradient.ids.size; i += share.stride) {
    Repeats repeats;
    if (!starts_row(sorted, i, repeats)) continue;
    for (int64_t column = lane(); column < sorted.gradient.width; column += kLanes) {
      const double g = sum_of<typename Values::Wide, Values::kValue>(sorted, repeats, column);
      total += g * g;
    }
  }
  return total;
}

KO_KERNEL(ko_sum_squares, MeasureArguments) {
  Share share;
  if (!find_share(arguments.deal, share)) return;
  const SortedGradient& sorted = arguments.gradients[share.tensor];
  const double total = warp_sum(with_format(sorted.gradient.values.dtype, [&](auto format) {
    return sorted.gradient.kind == GradientKind::kDense
               ? dense_squares<decltype(format)>(sorted.gradient.values, share)
               : sparse_squares<decltype(format)>(sorted, share);
  }));
  if (lane() == 0) arguments.parts[warp_index()] = total;
}

KO_DEVICE void write_sum(const Buffer& result, int at, double total) {
  if (result.dtype == DType::kFloat64) {
    static_cast<double*>(result.data)[at] = total;
  } else {
    static_cast<float*>(result.data)[at] = static_cast<float>(total);
  }
}

// Adds up the partial sums, with one warp per variable.
KO_KERNEL(ko_add_parts, MeasureArguments) {
  const Buffer& result = arguments.result;
  const int variable = warp_index(), variables = static_cast<int>(result.size / 2);
  if (variable >= variables) return;
  double total = 0;
  for (int i = arguments.bounds[variable] + lane(); i < arguments.bounds[variable + 1];
       i += kLanes) {
    total += arguments.parts[i];
  }
  total = warp_sum(total);
  if (lane() > 1) return;
  write_sum(result, lane() * variables + variable, lane() ? total * kShrinkSquared : total);
}

// Adds up the partial sums of a trace, with one warp per element of the result.
KO_KERNEL(ko_add_sums, AddSumsArguments) {
  const int at = warp_index(), k = at / arguments.variables;
  if (at >= arguments.result.size) return;
  const Parts parts = arguments.parts[at % arguments.variables];
  double total = 0;
  for (int i = lane(); k < arguments.sums && i < parts.warps; i += kLanes) {
    total += parts.first[i * arguments.sums + k];
  }
  total = warp_sum(total);
  if (lane() == 0) write_sum(arguments.result, at, total);
}

}  // namespace ko::cuda
