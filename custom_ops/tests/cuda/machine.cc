// Reads a listing, and schedules the lanes, warps and blocks of a launch.
#include "machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <sstream>

namespace simulated {
namespace {

class Warp {
 public:
  Warp(const Kernel& kernel, Order order)
      : code_(kernel.code), order_(order), registers_(kernel.registers) {
    for (const auto& [place, value] : kernel.constants) fill(place, value);
  }

  void fill(int place, uint64_t value) { std::fill_n(registers_[place].lanes, kLanes, value); }

  void start(unsigned block, unsigned first_thread) {
    fill(kBlock, block);
    std::iota(registers_[kLane].lanes, registers_[kLane].lanes + kLanes, 0);
    std::iota(registers_[kThread].lanes, registers_[kThread].lanes + kLanes, first_thread);
    std::fill_n(next_, kLanes, 0);
    ready_ = ~Lanes{0};
  }

  // Runs until every lane has left or is at a barrier. Returns whether any is at a barrier.
  bool advance() {
    ready_ |= at_barrier_, at_barrier_ = 0;
    while (ready_ || exchanging_) ready_ ? run_straight(chosen()) : exchange();
    return at_barrier_;
  }

 private:
  Lanes chosen() const {
    if (order_ == Order::kAscending) return ready_ & -ready_;
    if (order_ == Order::kDescending) return Lanes{1} << (31 - __builtin_clz(ready_));
    int first = code_.size();  // the lanes that lag go first, so that all meet again
    for_each(ready_, [&](int lane) { first = std::min(first, next_[lane]); });
    return lanes_at(first, ready_);
  }

  Lanes lanes_at(int place, Lanes among) const {
    Lanes found = 0;
    for_each(among, [&](int lane) { found |= Lanes{next_[lane] == place} << lane; });
    return found;
  }

  Lanes guarded(const Instruction& instruction, Lanes lanes) const {
    if (instruction.guard < 0) return lanes;
    const uint64_t* flags = registers_[instruction.guard].lanes;
    Lanes set = 0;
    for_each(lanes, [&](int lane) { set |= (flags[lane] & 1) << lane; });
    return instruction.is_guard_negated ? lanes & ~set : set;
  }

  void run_straight(Lanes lanes) {
    const bool may_go_on = order_ != Order::kShuffled || lanes == ready_;
    for (int place = next_[__builtin_ctz(lanes)];;) {
      const Instruction& instruction = code_[place];
      const Lanes active = guarded(instruction, lanes);
      if (instruction.flow == Flow::kOnward) {
        instruction.run(instruction, registers_.data(), active), ++place;
      } else if (instruction.flow == Flow::kBranch && may_go_on && (!active || active == lanes)) {
        place = active ? instruction.offset : place + 1;
      } else {
        return part(instruction, place, lanes, active);
      }
    }
  }

  void part(const Instruction& instruction, int place, Lanes lanes, Lanes active) {
    const Flow flow = instruction.flow;
    const int target =
        flow == Flow::kBranch ? instruction.offset : place + (flow == Flow::kBarrier);
    for_each(lanes, [&](int lane) { next_[lane] = active >> lane & 1 ? target : place + 1; });
    if (flow != Flow::kBranch) ready_ &= ~active;
    if (flow == Flow::kExchange) exchanging_ |= active;
    if (flow == Flow::kBarrier) at_barrier_ |= active;
  }

  // Carries out one exchange that all of its members have reached. Its last operand names them.
  void exchange() {
    for (Lanes left = exchanging_; left; left &= left - 1) {
      const int lane = __builtin_ctz(left), place = next_[lane];
      const Instruction& instruction = code_[place];
      const Lanes members = registers_[instruction.operands[3]].lanes[lane];
      if (!(members >> lane & 1) || lanes_at(place, exchanging_ & members) != members) continue;
      instruction.run(instruction, registers_.data(), members);
      for_each(members, [&](int member) { ++next_[member]; });
      exchanging_ &= ~members, ready_ |= members;
      return;
    }
    fail("only some of its lanes reached an exchange");
  }

  const std::vector<Instruction>& code_;
  const Order order_;
  std::vector<Register> registers_;
  int next_[kLanes] = {};
  Lanes ready_ = 0, exchanging_ = 0, at_barrier_ = 0;
};

std::vector<unsigned> turns(unsigned count, Order order) {
  static std::minstd_rand random;
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kDescending) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

std::istream& operator>>(std::istream& text, Type& type) { return text >> type.kind >> type.bits; }

}  // namespace

void fail(const char* problem) {
  fprintf(stderr, "The simulated GPU: %s\n", problem);
  abort();
}

std::vector<Kernel> read_listing(const char* listing) {
  std::vector<Kernel> kernels;
  std::istringstream text(listing);
  for (std::string word; text >> word;) {
    if (word == "kernel") {
      Kernel& kernel = kernels.emplace_back();
      text >> kernel.name >> kernel.argument_bytes >> kernel.shared_bytes >> kernel.registers;
    } else if (kernels.empty()) {
      break;
    } else if (word == "constant") {
      auto& [place, value] = kernels.back().constants.emplace_back();
      text >> place >> value;
    } else {
      Instruction& x = kernels.back().code.emplace_back();
      text >> x.guard >> x.is_guard_negated >> x.type >> x.from >> x.rounding >> x.flushes >> x.to;
      for (int& operand : x.operands) text >> operand;
      if (!(text >> x.offset >> x.alignment)) fail("a listing is malformed");
      define(word, x);
    }
  }
  return kernels;
}

void run(const Kernel& kernel, const void* arguments, unsigned blocks, unsigned threads,
         Order order) {
  const bool has_barrier = std::any_of(kernel.code.begin(), kernel.code.end(),
                                       [](const auto& x) { return x.flow == Flow::kBarrier; });
  // With no barrier, a warp ends before the next starts, and so all can use one set of registers.
  std::vector<Warp> warps(has_barrier ? threads / kLanes : 1, Warp(kernel, order));
  std::vector<char> shared(kernel.shared_bytes);
  for (Warp& warp : warps) {
    warp.fill(kThreads, threads), warp.fill(kBlocks, blocks);
    warp.fill(kArguments, reinterpret_cast<uintptr_t>(arguments));
    warp.fill(kShared, reinterpret_cast<uintptr_t>(shared.data()));
  }
  for (const unsigned block : turns(blocks, order)) {
    std::fill(shared.begin(), shared.end(), -1);
    const std::vector<unsigned> in_turn = turns(threads / kLanes, order);
    bool goes_on = false;
    for (const unsigned k : in_turn) {
      warps[k % warps.size()].start(block, k * kLanes);
      goes_on |= warps[k % warps.size()].advance();
    }
    while (goes_on) {
      goes_on = false;
      for (const unsigned k : in_turn) goes_on |= warps[k].advance();
    }
  }
}

}  // namespace simulated

// For a listing of one kernel that no driver launches.
extern "C" void run_listing(const char* listing, const void* arguments, unsigned blocks,
                            unsigned threads) {
  using namespace simulated;
  run(read_listing(listing).at(0), arguments, blocks, threads, Order::kShuffled);
}
