// Launches rows.cuh: one sort, and then the rule for all tables whose number formats are the same.
#include <algorithm>
#include <map>

#include "passes.h"

namespace ko::cuda {
namespace {

// Two or three times the warps that an H100 holds at once. This limit also bounds the scratch rows,
// and the cost of launching a sweep that turns out not to be due.
constexpr int kMostWarps = 1 << 13;

template <class T>
void launch(const Update& update, std::vector<RowTarget> targets, const Variant& variant,
            Stream& stream) {
  const Trace& trace = update.trace;
  const bool sweeps_before = trace.rows[kBefore].exists();
  const bool sweeps_after = trace.rows[kAfter].exists();
  std::vector<Work> touched_work, sweep_work;
  for (const RowTarget& target : targets) {
    const Gradient& gradient = target.sorted.gradient;
    const int64_t rows = target.weights.rows;
    const int64_t width = target.weights.size / rows, cost = divide_up(width, kLanes) * kLanes;
    const int64_t touched = gradient.kind == GradientKind::kRows ? gradient.ids.size : rows;
    touched_work.push_back(
        {divide_up(touched, kLanes / team_size(width)), std::max<int64_t>(cost, kTile)});
    sweep_work.push_back({sweeps_before || sweeps_after ? rows : 0, cost});
  }
  const int count = targets.size();
  const std::vector<int> touched = deal(touched_work, 1, kMostWarps);
  const std::vector<int> swept = deal(sweep_work, 1, kMostWarps);

  int64_t scratch_size = 0;
  for (int i = 0; i < count; ++i) {
    const Buffer& weights = targets[i].weights;
    const int64_t width = weights.size / weights.rows;
    const int64_t warps = width > kWidestHeldRow ? touched[i + 1] - touched[i] : 0;
    const int64_t widening_warps =
        is_narrow(weights.dtype) ? std::max<int64_t>(warps, swept[i + 1] - swept[i]) : 0;
    targets[i].scratch_gradients = scratch_size;
    targets[i].scratch_weights = scratch_size + warps * width;
    scratch_size += (warps + widening_warps) * width;
  }

  const auto [table, touched_starts, swept_starts, constants] =
      stream.upload(targets, touched, swept, trace.constants);
  const RowArguments by_touch{{touched_starts, count},
                              update.control,
                              table,
                              constants,
                              stream.allocate<double>(count * trace.numbers.outputs.size()),
                              stream.allocate<T>(scratch_size)};
  RowArguments by_row = by_touch;
  by_row.deal.starts = swept_starts;
  stream.launch("ko_prepare_rows", divide_up(count, kLanes), by_touch, variant);
  if (sweeps_before) stream.launch("ko_sweep_before", swept.back(), by_row, variant);
  stream.launch("ko_update_rows", touched.back(), by_touch, variant);
  if (sweeps_after) stream.launch("ko_sweep_after", swept.back(), by_row, variant);
}

}  // namespace

void update_rows(const Update& update, const Executor& executor) {
  std::vector<const Target*> targets;
  std::vector<Gradient> gradients;
  for (const Target& target : update.targets) {
    if (target.weights.size == 0 || target.gradient.kind == GradientKind::kNone) continue;
    targets.push_back(&target);
    gradients.push_back(target.gradient);
  }
  Stream stream(executor);
  const std::vector<SortedGradient> sorted = sort_gradients(gradients, stream);
  std::map<std::vector<double>, std::vector<RowTarget>> by_formats;
  for (size_t i = 0; i < targets.size(); ++i) {
    const Target& target = *targets[i];
    RowTarget record{target.variable, target.group, target.weights, {}, sorted[i], 0, 0};
    std::copy_n(target.slots, kMaxSlots, record.slots);
    by_formats[formats_of(target)].push_back(record);
  }
  for (const auto& [formats, records] : by_formats) {
    Variant variant{std::string(update.rule), formats};
    variant.add(update.trace.numbers.encoded);
    for (const RowProgram& rows : update.trace.rows) variant.add(rows.program.encoded);
    const bool is_double = records[0].weights.dtype == DType::kFloat64;
    (is_double ? launch<double> : launch<float>)(update, records, variant, stream);
  }
  stream.submit();
}

}  // namespace ko::cuda
