// Launches dense.cuh: two kernels for all variables whose number formats are the same.
#include <algorithm>
#include <map>

#include "passes.h"

namespace ko::cuda {
namespace {

constexpr int64_t kLeastValuesPerWarp = 8 * kTile;
constexpr int kMostWarps = 1 << 16;  // some twenty times what an H100 holds at once

std::vector<double> all_formats_of(const Target& target, const Update& update) {
  std::vector<double> formats = formats_of(target);
  formats.push_back(target.master != nullptr);
  for (size_t k = 0; k < update.slots.size(); ++k) {
    formats.push_back(static_cast<double>(target.slots[k].dtype));
    formats.push_back(update.slots[k] == SlotKind::kSigned);
  }
  return formats;
}

int32_t place_among(std::vector<GroupOptions>& groups, const GroupOptions& group) {
  const auto found = std::find_if(groups.begin(), groups.end(), [&](const GroupOptions& each) {
    return each.rate_scale == group.rate_scale && each.decay == group.decay;
  });
  const int32_t place = found - groups.begin();
  if (found == groups.end()) groups.push_back(group);
  return place;
}

void add_state(const Target& target, const Update& update, std::vector<void*>& state) {
  state.push_back(target.weights.data);
  if (target.master) state.push_back(target.master);
  for (size_t k = 0; k < update.slots.size(); ++k) {
    state.push_back(target.slots[k].data);
    if (target.slots[k].tops) state.push_back(target.slots[k].tops);
  }
  const Buffer* copy = target.copies;
  for (const Wrapper& wrapper : update.wrappers) {
    for (int k = 0; k < copies_of(wrapper.action); ++k) state.push_back(copy++->data);
  }
}

// For a trace of sums, it records in `parts` where each variable's partial sums will be.
template <class T>
void launch(const Update& update, const std::vector<const Target*>& targets, const Variant& variant,
            Stream& stream, std::vector<Parts>& parts) {
  std::vector<DenseTarget> records;
  std::vector<void*> state;
  std::vector<GroupOptions> groups;
  std::vector<Given> given;
  std::vector<Work> work;
  for (const Target* target : targets) {
    records.push_back({target->weights.size, target->gradient.values.data,
                       static_cast<int32_t>(target->variable), place_among(groups, target->group)});
    add_state(*target, update, state);
    for (int k = 0; k < update.trace.given_tensors; ++k) {
      given.push_back(target->given ? target->given[k] : Given{});
    }
    work.push_back({divide_up(target->weights.size, kTile), kTile});
  }
  const std::vector<int> starts = deal(work, kLeastValuesPerWarp, kMostWarps);

  DenseArguments call{};
  const int count = call.deal.tensors = targets.size();
  call.control = update.control;
  call.state_per_target = state.size() / count;
  call.wrapper_count = update.wrappers.size();
  std::tie(call.deal.starts, call.targets, call.state, call.groups, call.constants, call.wrappers,
           call.given) =
      stream.upload(starts, records, state, groups, update.trace.constants, update.wrappers, given);
  call.steps = stream.allocate<DenseStep<T>>(count);
  call.numbers = stream.allocate<T>(count * update.trace.numbers.outputs.size());
  call.busy = stream.allocate<BusyWrapper>(call.wrapper_count);
  call.stack = stream.allocate<Stack>(1);
  stream.launch("ko_prepare_dense", divide_up(count, kLanes), call, variant);
  if (!update.trace.is_sum) return stream.launch("ko_update_tiles", starts.back(), call, variant);

  const int sums = update.trace.elements.outputs.size();
  call.parts = stream.allocate<double>(starts.back() * sums);
  for (int i = 0; i < count; ++i) {
    parts[targets[i]->variable] = {call.parts + starts[i] * sums, starts[i + 1] - starts[i]};
  }
  stream.launch("ko_sum_tiles", starts.back(), call, variant);
}

std::vector<Parts> launch_all(const Update& update, Stream& stream) {
  std::vector<Parts> parts(update.trace.is_sum ? update.control.steps.size : 0);
  std::map<std::vector<double>, std::vector<const Target*>> by_formats;
  for (const Target& target : update.targets) {
    if (target.weights.size) by_formats[all_formats_of(target, update)].push_back(&target);
  }
  for (const auto& [formats, targets] : by_formats) {
    Variant variant{std::string(update.rule), formats};
    variant.add(update.trace.numbers.encoded);
    variant.add(update.trace.elements.encoded);
    const bool is_double = targets[0]->weights.dtype == DType::kFloat64;
    (is_double ? launch<double> : launch<float>)(update, targets, variant, stream, parts);
  }
  return parts;
}

}  // namespace

void update_dense(const Update& update, const Executor& executor) {
  Stream stream(executor);
  launch_all(update, stream);
  stream.submit();
}

void sum_dense(const Update& sums, const Buffer& result, const Executor& executor) {
  Stream stream(executor);
  const auto [parts] = stream.upload(launch_all(sums, stream));
  const int variables = sums.control.steps.size, count = sums.trace.elements.outputs.size();
  stream.launch("ko_add_sums", result.size, AddSumsArguments{parts, variables, count, result});
  stream.submit();
}

}  // namespace ko::cuda
