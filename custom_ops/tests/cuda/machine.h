// Runs compiled GPU kernels on a CPU. tests/gpu/ptx.py translates their PTX into the listing that
// this reads, and says what an instruction's fields are.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace simulated {

constexpr int kLanes = 32;
using Lanes = uint32_t;  // a bit for each

struct Register {
  uint64_t lanes[kLanes];  // a reader ignores the bits beyond its own type
};

// The first registers of every kernel. tests/gpu/ptx.py has the same list.
enum Special { kThread, kLane, kBlock, kThreads, kBlocks, kArguments, kShared };

enum class Flow { kOnward, kBranch, kExit, kExchange, kBarrier };

struct Type {
  char kind;  // 'u', 's', 'f', or 'h' for bfloat16
  int bits;
};

struct Instruction {
  void (*run)(const Instruction&, Register*, Lanes);
  Flow flow;
  int guard;  // a register, or -1
  bool is_guard_negated;
  Type type, from;
  char rounding;  // 'n', 'z', 'm' or 'p'
  bool flushes;   // subnormals
  int to, operands[4];
  int64_t offset;  // of an address, or the target of a branch
  int alignment;
};

// Sets `run` and `flow`.
void define(const std::string& operation, Instruction& instruction);

struct Kernel {
  std::string name;
  size_t argument_bytes, shared_bytes;
  int registers;
  std::vector<std::pair<int, uint64_t>> constants;
  std::vector<Instruction> code;
};

std::vector<Kernel> read_listing(const char* listing);

// In which order blocks and warps take their turns. With kShuffled a warp's lanes go in step. With
// the others each lane runs alone until its next exchange, the most unfair schedule that a GPU may
// choose, so that a missing __syncwarp gives wrong numbers.
enum class Order { kAscending, kDescending, kShuffled };

void run(const Kernel& kernel, const void* arguments, unsigned blocks, unsigned threads,
         Order order);

[[noreturn]] void fail(const char* problem);

template <class Visit>
void for_each(Lanes lanes, const Visit& visit) {
  if (lanes == ~Lanes{0}) {
    for (int lane = 0; lane < kLanes; ++lane) visit(lane);
  } else {
    for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
  }
}

}  // namespace simulated
