#include "lookup.h"

#include <limits>

#include "reading.h"

namespace ko {
namespace {

constexpr int64_t kMostInt32 = std::numeric_limits<int32_t>::max();

struct Call {
  Queue<double> program;
  Queue<Buffer> results, tables, inputs;
};

// One matrix of pooled rows, which several features fill.
struct Output {
  Buffer pooled;
  std::vector<bool> is_filled;  // by slot
};

Feature take_feature(Call& call, const Buffer& table, Output& output) {
  Feature feature{};
  feature.table = table;
  feature.width = table.size / table.rows;
  feature.pooled = output.pooled.data;
  feature.slots = output.is_filled.size();
  feature.slot = take_integer(call.program, 0, feature.slots - 1);
  require(!output.is_filled[feature.slot], "two features have one slot");
  output.is_filled[feature.slot] = true;
  feature.combiner = take_choice(call.program, Combiner::kSqrtn);
  feature.padding = take_choice(call.program, Padding::kZeroIsRead);
  feature.length_check = take_integer(call.program, 1, kMostInt32);
  feature.id_check = take_integer(call.program, 0, kMostInt32);

  const Buffer& ids = feature.ids = call.inputs.take();
  require(is_index(ids.dtype) && ids.size <= kMostInt32, "ids are not integers, or are too many");
  feature.bags = ids.rows;
  feature.bag_size = ids.rows ? ids.size / ids.rows : 0;
  if (take_integer(call.program, 0, 1)) {
    feature.lengths = call.inputs.take();
    require(is_index(feature.lengths.dtype), "lengths are neither int32 nor int64");
    feature.bags = feature.lengths.size;
  }
  if (take_integer(call.program, 0, 1)) {
    feature.weights = call.inputs.take();
    require(feature.weights.dtype == wide_dtype(table.dtype) && feature.weights.size == ids.size,
            "a feature has not one weight for each id");
  }
  require(output.pooled.dtype == wide_dtype(table.dtype) &&
              feature.bags * feature.slots <= kMostInt32 &&
              output.pooled.size == feature.bags * feature.slots * feature.width,
          "the features of a lookup differ in their number of examples");
  return feature;
}

void take_table(Call& call, Output& output, std::vector<Feature>& features) {
  const Buffer& table = call.tables.take();
  require(is_float(table.dtype) && table.size && table.rows <= kMostInt32,
          "a table is empty, is not of a floating type, or has 2^31 rows or more");
  const ForGradient wanted = take_choice(call.program, ForGradient::kWithScales);
  Buffer ids, sources, scales;
  if (wanted != ForGradient::kNone) {
    ids = call.results.take(), sources = call.results.take();
    require(
        ids.dtype == DType::kInt32 && sources.dtype == DType::kInt32 && ids.size == sources.size,
        "the ids and sources of a gradient differ in number, or are not int32");
  }
  if (wanted == ForGradient::kWithScales) {
    scales = call.results.take();
    require(scales.dtype == wide_dtype(table.dtype) && scales.size == ids.size,
            "the scales of a gradient do not fit its ids");
  }
  int64_t used = 0;
  for (int64_t left = take_integer(call.program, 1, kMostInt32); left; --left) {
    Feature& feature = features.emplace_back(take_feature(call, table, output));
    if (!take_integer(call.program, 0, 1) || feature.ids.size == 0) continue;
    require(feature.ids.size <= ids.size - used, "a gradient has no room for its ids");
    feature.trained_ids = static_cast<int32_t*>(ids.data) + used;
    feature.sources = static_cast<int32_t*>(sources.data) + used;
    if (scales.size)
      feature.scales = static_cast<char*>(scales.data) + used * size_of(scales.dtype);
    used += feature.ids.size;
  }
  require(used == ids.size, "a gradient has room for more ids than there are");
}

}  // namespace

Lookup read_lookup(Span<double> numbers, Span<Buffer> results, Span<Buffer> inputs) {
  Queue<double> program(numbers, "numbers in the program");
  const int64_t tables = take_integer(program, 1, inputs.size);
  Call call{program,
            {results, "results"},
            {{inputs.data, tables}, "tables"},
            {{inputs.data + tables, inputs.size - tables}, "inputs"}};
  const Buffer& problem = call.results.take();
  require(problem.dtype == DType::kInt32 && problem.size == 2, "a problem is two int32");
  Lookup lookup{{}, static_cast<Problem*>(problem.data)};
  while (!call.program.empty()) {
    const int64_t slots = take_integer(call.program, 1, inputs.size);
    Output output{call.results.take(), std::vector<bool>(slots)};
    const int64_t before = lookup.features.size();
    for (int64_t left = take_integer(call.program, 1, slots); left; --left) {
      take_table(call, output, lookup.features);
    }
    require(static_cast<int64_t>(lookup.features.size()) - before == slots,
            "a slot has no feature");
  }
  call.results.finish(), call.tables.finish(), call.inputs.finish();
  return lookup;
}

}  // namespace ko
