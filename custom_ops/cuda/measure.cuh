// The measure pass: each gradient's sum of squares. A lane sums a short run in the compute type, as
// most GPUs are slow in double, and adds the runs up in double, which they cannot overflow.
//
// Each warp writes one partial sum, and a second launch adds those in a fixed order. With no
// atomics, the result depends on the sizes and values alone.
#pragma once

#include "merge.cuh"

namespace ko::cuda {

template <class T, class Values, class Packs>
KO_DEVICE T squares_in(const Packs& packs) {
  T total = 0;
  KO_EACH(k, sizeof(packs) / sizeof(packs[0])) {
    KO_EACH(i, sizeof(packs[0]) / sizeof(typename Values::Stored)) {
      const T g = Values::widened(packs[k][i]);
      total += g * g;
    }
  }
  return total;
}

template <class Values>
KO_DEVICE double dense_squares(const Buffer values, Share share) {
  using Stored = typename Values::Stored;
  constexpr int kCount = 16 / sizeof(Stored), kTiles = MeasureArguments::kTilesAtOnce;
  using Run = cuda::Run<kCount>;
  const bool is_aligned = Run::is_aligned(static_cast<const Stored*>(values.data));
  double total = 0;
  for (int64_t tile = share.first * kTiles; tile * Run::kTile < values.size;
       tile += share.stride * kTiles) {
    Pack<Stored, kCount> packs[kTiles];
    const auto run = [&](int k) { return Run::in_tile(tile + k, values.size); };
    if (is_aligned && run(kTiles - 1).count == kCount) {
      KO_EACH(k, kTiles) packs[k] = load<Stored, kWhole>(values.data, run(k));
    } else {
      KO_EACH(k, kTiles) packs[k] = load<Stored, kSingly>(values.data, run(k));
    }
    const auto part = squares_in<typename Values::Wide, Values>(packs);
    const bool has_overflowed = !(part <= 0x1.FFFFFEp127f);
    total += has_overflowed ? squares_in<double, Values>(packs) : part;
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
