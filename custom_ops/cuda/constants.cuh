// Works out each variable's constants once, ahead of an update. They need powers in double, which
// would cost every warp time and registers.
#pragma once

#include "stream.cuh"

namespace ko::cuda {

template <class Rule, class T>
struct Constants {
  Rule rule;
  Conditioner<T> condition;
  int64_t t;  // 0 if the variable has no update
};

template <class Rule, class T>
__global__ void work_out_constants(const __grid_constant__ Control control, const Target* targets,
                                   int count, Constants<Rule, T>* constants) {
  const int i = thread_index();
  if (i >= count) return;
  const StepInfo step = control.step_info(targets[i].variable, targets[i].group);
  constants[i] = {Rule(step), control.conditioner<T>(targets[i].variable), step.t};
}

// `targets` is on the device, and so is the result.
template <class Rule, class T>
const Constants<Rule, T>* constants_of(const Control& control, const Target* targets, int count,
                                       const Stream& stream) {
  Constants<Rule, T>* constants = stream.allocate<Constants<Rule, T>>(count);
  stream.launch(work_out_constants<Rule, T>, divide_up(count, kLanes), control, targets, count,
                constants);
  return constants;
}

// The targets that are not empty and whose arithmetic is in T. Each type has its own launch.
template <class T>
std::vector<Target> targets_in(const Update& update) {
  std::vector<Target> targets;
  for (const Target& target : update.targets) {
    const bool is_double = target.weights.dtype == DType::kFloat64;
    if (target.weights.size && is_double == std::is_same_v<T, double>) targets.push_back(target);
  }
  return targets;
}

}  // namespace ko::cuda
