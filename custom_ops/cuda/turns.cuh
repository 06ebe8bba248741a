// Works out each variable's constants once, ahead of an update. They need powers in double, which
// would cost every warp time and registers.
#pragma once

#include "stream.cuh"

namespace ko::cuda {

template <class Rule, class T>
struct Turn {
  Rule rule;
  Conditioner<T> condition;
  int64_t t;  // 0 if the variable sits out
};

template <class Rule, class T>
__global__ void work_out_turns(const __grid_constant__ Control control, const Target* targets,
                               int count, Turn<Rule, T>* turns) {
  const int i = thread_index();
  if (i >= count) return;
  const Hyper hyper = control.hyper(targets[i].variable, targets[i].setting);
  turns[i] = {Rule(hyper), control.conditioner<T>(targets[i].variable), hyper.t};
}

// `targets` is on the device, and so is the result.
template <class Rule, class T>
const Turn<Rule, T>* turns_of(const Control& control, const Target* targets, int count,
                              const Stream& stream) {
  Turn<Rule, T>* turns = stream.allocate<Turn<Rule, T>>(count);
  stream.launch(work_out_turns<Rule, T>, divide_up(count, kLanes), control, targets, count, turns);
  return turns;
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
