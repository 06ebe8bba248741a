// The measure pass: each gradient's sum of squares. It sums in double, which float32 values cannot
// overflow.
#include "cpu_merge.h"

namespace ko::cpu {
namespace {

template <class T>
double sum_of_squares(const T* values, int64_t n) {
  return sum_in_lanes<double, 32>(n, [&](int64_t i) { return double{values[i]} * values[i]; });
}

template <class Conversions, class T>
double measure_dense(const Buffer& values, const Chunk& chunk) {
  constexpr int64_t kRun = 8 * kBlock;
  alignas(64) T scratch[kRun];
  double total = 0;
  for (int64_t at = chunk.begin; at < chunk.end; at += kRun) {
    const int64_t n = std::min(kRun, chunk.end - at);
    total += sum_of_squares(widened<Conversions>(values.data, values.dtype, at, n, scratch), n);
  }
  return total;
}

template <class T>
double measure_chunk(const Gradient& gradient, const MergedRows& merged, const Chunk& chunk) {
  const bool is_dense = gradient.kind == GradientKind::kDense;
  RowScratch<T> scratch(is_dense ? 0 : gradient.width);
  double total = 0;
  vectorized([&](auto conversions) {
    using Conversions = decltype(conversions);
    if (is_dense) {
      total = measure_dense<Conversions, T>(gradient.values, chunk);
      return;
    }
    for (int64_t row = chunk.begin; row < chunk.end; ++row) {
      merged.sum<Conversions>(row, scratch.first(), scratch.second());
      total += sum_of_squares(scratch.first(), gradient.width);
    }
  });
  return total;
}

template <class T>
void write_result(const std::vector<double>& squares, T* result) {
  for (size_t i = 0; i < squares.size(); ++i) {
    result[i] = static_cast<T>(squares[i]);
    result[squares.size() + i] = static_cast<T>(squares[i] * kShrinkSquared);
  }
}

}  // namespace

void measure(const std::vector<Measured>& gradients, const Buffer& result, Executor executor) {
  std::vector<MergedRows> merged(gradients.size());
  Chunks chunks;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Gradient& gradient = gradients[i].gradient;
    if (gradient.kind == GradientKind::kDense) {
      chunks.add(i, gradient.values.size);
    } else {
      merged[i] = MergedRows(gradient);
      chunks.add(i, merged[i].count(), gradient.width);
    }
  }

  std::vector<double> parts(chunks.all().size());
  chunks.run(executor, [&](const Chunk& chunk, int64_t index) {
    const Gradient& gradient = gradients[chunk.item].gradient;
    parts[index] = gradient.values.dtype == DType::kFloat64
                       ? measure_chunk<double>(gradient, merged[chunk.item], chunk)
                       : measure_chunk<float>(gradient, merged[chunk.item], chunk);
  });

  std::vector<double> squares(result.size / 2);
  for (size_t index = 0; index < parts.size(); ++index) {
    squares[gradients[chunks.all()[index].item].variable] += parts[index];
  }
  if (result.dtype == DType::kFloat64) {
    write_result(squares, static_cast<double*>(result.data));
  } else {
    write_result(squares, static_cast<float*>(result.data));
  }
}

}  // namespace ko::cpu
