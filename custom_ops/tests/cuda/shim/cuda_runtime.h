// Stands in for the CUDA runtime, so that the kernels' own source runs on a CPU.
//
// It has only what a stream capture allows. A launch is queued with a copy of its arguments and
// runs later, as in a CUDA graph. Each lane is a fiber that runs alone until its next exchange, the
// most unfair schedule a GPU may choose: a missing __syncwarp gives wrong numbers.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};

inline dim3 threadIdx, blockIdx;

using cudaStream_t = struct Queue*;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaErrorInvalidValue"; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace shim {

// In which order warps, and the lanes of each, take their turns.
enum class Order { kAscending, kDescending, kShuffled };

struct Totals {
  int64_t launches = 0, threads = 0;
};

cudaStream_t stream();
cudaError_t enqueue(const cudaLaunchConfig_t& config, std::function<void()> thread);
// Runs what was queued, and forgets it.
Totals run(Order order);

// Waits for all 32 lanes and returns the `value` of each. Aborts if a lane has left, or waits on
// another `line`.
const uint64_t* exchange(unsigned mask, uint64_t value, int line);

}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return shim::enqueue(*config, [kernel, copied = std::tuple<Parameters...>(arguments...)] {
    std::apply(kernel, copied);
  });
}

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

inline int __any_sync(unsigned mask, int holds, int line = __builtin_LINE()) {
  const uint64_t* votes = shim::exchange(mask, holds != 0, line);
  uint64_t any = 0;
  for (int lane = 0; lane < 32; ++lane) any |= votes[lane];
  return any;
}
