// Runs a launch, a warp at a time, on 32 fibers.
//
// This file is built without the sanitizer, which would mistake each fiber switch for an exception
// and clear the stack's redzones. A ucontext is used only to start a fiber, because switching to
// one is a system call.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "shim.h"

Index threadIdx, blockIdx;

namespace shim {
namespace {

constexpr int kLanes = 32;
constexpr int kFinished = 0;  // in place of the line that a lane waits on

using Place = void* [5];

struct Fiber {
  Place place;
  int line;
  alignas(64) char stack[1 << 18];
};

Place scheduler;
Fiber fibers[kLanes];
uint64_t offered[kLanes], agreed[kLanes];
const Kernel* running;
const void* running_arguments;
int current;

[[noreturn]] void fail(const char* problem, int line) {
  fprintf(stderr, "%s (line %d, block %u)\n", problem, line, blockIdx.x);
  abort();
}

[[noreturn]] __attribute__((noipa)) void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void hand_over(Place from, Place to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait_on(int line) {
  fibers[current].line = line;
  hand_over(fibers[current].place, scheduler);
}

void serve() {
  while (true) {
    wait_on(kFinished);
    running->run(running_arguments);
  }
}

__attribute__((noipa)) void start(int lane) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[lane].stack;
  context.uc_stack.ss_size = sizeof(Fiber::stack);
  makecontext(&context, serve, 0);
  current = lane;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<unsigned> turns(unsigned count, Order order) {
  static std::minstd_rand random;
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kDescending) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

void run_warp(unsigned first_thread, Order order) {
  const std::vector<unsigned> lanes = turns(kLanes, order);
  do {
    for (const unsigned lane : lanes) {
      current = lane;
      threadIdx.x = first_thread + lane;
      hand_over(scheduler, fibers[lane].place);
    }
    for (const Fiber& fiber : fibers) {
      if (fiber.line == fibers[0].line) continue;
      fail("Only some lanes of a warp reached an exchange", std::max(fiber.line, fibers[0].line));
    }
    std::copy_n(offered, kLanes, agreed);
  } while (fibers[0].line != kFinished);
}

}  // namespace

void run(const Kernel& kernel, const void* arguments, unsigned blocks, unsigned threads,
         Order order) {
  if (!running) {
    for (int lane = 0; lane < kLanes; ++lane) start(lane);
  }
  running = &kernel, running_arguments = arguments;
  const unsigned warps_per_block = threads / kLanes;
  for (const unsigned warp : turns(blocks * warps_per_block, order)) {
    blockIdx.x = warp / warps_per_block;
    run_warp(warp % warps_per_block * kLanes, order);
  }
}

unsigned lanes_with(uint64_t value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= unsigned{agreed[lane] == value} << lane;
  return lanes;
}

const uint64_t* exchange(unsigned mask, uint64_t value, int line) {
  if (mask != ~0u) fail("The shim knows only exchanges among all lanes", line);
  offered[current] = value;
  wait_on(line);
  return agreed;
}

}  // namespace shim
