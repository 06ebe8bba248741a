// The passes on a CUDA device. Each only puts work on the executor's stream.
#pragma once

#include "../core/lookup.h"
#include "../core/program.h"
#include "stream.h"

namespace ko::cuda {

void measure(std::vector<Measured> gradients, const Buffer& result, const Executor& executor);
void update_dense(const Update& update, const Executor& executor);
void sum_dense(const Update& sums, const Buffer& result, const Executor& executor);
void update_rows(const Update& update, const Executor& executor);
void tally(Span<double> program, Span<Buffer> results, Span<Buffer> inputs,
           const Executor& executor);
void look_up(const Lookup& lookup, const Executor& executor);

// Sorts all sparse gradients in one sort. For a dense one, the result has only `gradient` set.
std::vector<SortedGradient> sort_gradients(const std::vector<Gradient>& gradients, Stream& stream);

// The dtypes of a target's weights and gradient. With no gradient, both are the weights' dtype.
inline std::vector<double> formats_of(const Target& target) {
  const bool has_gradient = target.gradient.kind != GradientKind::kNone;
  const DType gradient = has_gradient ? target.gradient.values.dtype : target.weights.dtype;
  return {static_cast<double>(target.weights.dtype), static_cast<double>(gradient)};
}

}  // namespace ko::cuda
