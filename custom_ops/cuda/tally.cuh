// What a step concludes from its gradient's norm, in one launch. keras_opt/_step/norms.py and
// counters.py have the same in Python, where an eager framework takes a launch for each operation.
#pragma once

#include "measure.cuh"

namespace ko::cuda {

// As `Counters.advance`.
KO_DEVICE void advance(const Buffer& counter, const Buffer& result, bool flag, int64_t period) {
  int64_t count = integer_at(counter.data, counter.dtype, 0);
  const bool is_full = count >= (int64_t{1} << 31) / period * period - 1;
  if (flag) count += counter.dtype == DType::kInt32 && is_full ? 1 - period : 1;
  set_integer(result.data, result.dtype, 0, count);
}

KO_KERNEL(ko_tally, TallyArguments) {
  const TallyArguments& call = arguments;
  if (warp_index() > 0) return;
  const int64_t variables = call.counts.size;
  double plain = 0, shrunk = 0;
  for (int64_t i = lane(); i < variables; i += kLanes) {
    plain += number_at(call.squares.data, call.squares.dtype, i);
    shrunk += number_at(call.squares.data, call.squares.dtype, variables + i);
  }
  plain = warp_sum(plain), shrunk = warp_sum(shrunk);
  constexpr double kLargest = 0x1.FFFFFFFFFFFFFp1023;
  const bool is_update = !call.skips || shrunk <= kLargest;

  for (int64_t i = lane(); i < variables; i += kLanes) {
    const int64_t count = integer_at(call.counts.data, call.counts.dtype, i);
    const bool is_full = call.counts.dtype == DType::kInt32 && count >= call.last_count;
    const int64_t stepped = count - (is_full ? call.rewind : 0) + is_update;
    set_integer(call.new_counts.data, call.new_counts.dtype, i, stepped);
    set_integer(call.steps.data, call.steps.dtype, i, is_update ? stepped : 0);
  }
  if (lane() > 0) return;
  *static_cast<bool*>(call.is_update.data) = is_update;
  advance(call.calls, call.new_calls, is_update, call.period);
  advance(call.skipped, call.new_skipped, !is_update, 1);

  const double norm = plain <= kLargest ? std::sqrt(plain) : std::sqrt(shrunk) / kShrink;
  const double old_norm = number_at(call.norm.data, call.norm.dtype, 0);
  write_sum(call.new_norm, 0, is_update ? norm * call.unscale : old_norm);
  // In this order a NaN norm gives a NaN factor. See `Control::factors` for a negative one.
  const double allowed = call.limit / norm;
  const double factor = call.limit > kLargest || allowed >= call.unscale ? call.unscale : allowed;
  write_sum(call.factor, 0, factor < 0x1p-126 ? -factor / kShrink : factor);
}

}  // namespace ko::cuda
