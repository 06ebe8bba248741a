// Lets g++ compile the kernels' own source, and runs it on a CPU.
//
// Each lane is a fiber that runs alone until its next exchange, the most unfair schedule that a GPU
// may choose: a missing __syncwarp gives wrong numbers. Warps run one after the other.
#pragma once

#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x;
};

extern Index threadIdx, blockIdx;

namespace shim {

struct Kernel {
  size_t argument_bytes;
  void (*run)(const void* arguments);
};

template <auto kFunction, class Arguments>
constexpr Kernel described(void (*)(Arguments)) {
  return {sizeof(Arguments), [](const void* x) { kFunction(*static_cast<const Arguments*>(x)); }};
}

// What the stand-in for the driver looks up under a kernel's name.
#define SHIM_KERNEL(name) \
  extern "C" const shim::Kernel shim_##name = shim::described<ko::cuda::name>(ko::cuda::name);

// In which order warps, and the lanes of each, take their turns.
enum class Order { kAscending, kDescending, kShuffled };

void run(const Kernel& kernel, const void* arguments, unsigned blocks, unsigned threads,
         Order order);

// Waits for all 32 lanes and returns the `value` of each. Aborts if a lane has left, or waits on
// another `line`.
const uint64_t* exchange(unsigned mask, uint64_t value, int line);
// A bit for each lane whose value in the last exchange was `value`.
unsigned lanes_with(uint64_t value);

}  // namespace shim

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  shim::exchange(mask, 0, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const unsigned partner = (threadIdx.x % 32) ^ distance;
  memcpy(&value, shim::exchange(mask, bits, line) + partner, sizeof(T));
  return value;
}

inline unsigned __match_any_sync(unsigned mask, unsigned value, int line = __builtin_LINE()) {
  shim::exchange(mask, value, line);
  return shim::lanes_with(value);
}

inline int __any_sync(unsigned mask, int holds, int line = __builtin_LINE()) {
  shim::exchange(mask, holds != 0, line);
  return shim::lanes_with(1) != 0;
}
