// How work is dealt out. The unit is the warp: no kernel has shared memory or a block barrier.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "../core/program.h"

#define KO_DEVICE __device__ __forceinline__

namespace ko::cuda {

constexpr int kLanes = 32;
constexpr int kThreadsPerBlock = 256;

// Every exchange names all lanes, so whatever decides to reach one must be the same in all.
constexpr unsigned kAllLanes = 0xFFFFFFFF;

KO_DEVICE int lane() { return threadIdx.x % kLanes; }
KO_DEVICE int thread_index() { return blockIdx.x * kThreadsPerBlock + threadIdx.x; }
KO_DEVICE int warp_index() { return thread_index() / kLanes; }

KO_INLINE int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }

// All lanes get the same bits, since each pair adds the same two numbers.
template <class T>
KO_DEVICE T warp_sum(T x) {
  for (int distance = kLanes / 2; distance; distance /= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

// What one tensor needs done: `units` tiles or rows, of `cost` values each.
struct Work {
  int64_t units, cost;
};

// Gives each tensor warps in proportion to its work, and returns the first warp of each and then
// the total. That is at most `most_warps` and one per tensor, however large the tensors are, which
// bounds the cost of a launch that finds nothing to do. It does not depend on the device.
inline std::vector<int> deal(const std::vector<Work>& tensors, int64_t least_values_per_warp,
                             int most_warps) {
  int64_t values = 0;
  for (const Work& work : tensors) values += work.units * work.cost;
  const int64_t per_warp = std::max(least_values_per_warp, divide_up(values, most_warps));
  std::vector<int> starts{0};
  for (const Work& work : tensors) {
    const int64_t warps = std::min(work.units, divide_up(work.units * work.cost, per_warp));
    starts.push_back(starts.back() + static_cast<int>(warps));
  }
  return starts;
}

// A warp takes the units first, first + stride, ... of one tensor.
struct Share {
  int tensor, first, stride;
};

// What `deal` returned, on the device.
struct Deal {
  const int* starts;
  int tensors;

  // False for the spare warps of the last block.
  KO_DEVICE bool find(Share& share) const {
    const int warp = warp_index();
    if (warp >= starts[tensors]) return false;
    int low = 0, high = tensors;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= warp) {
        low = middle;
      } else {
        high = middle;
      }
    }
    share = {low, warp - starts[low], starts[high] - starts[low]};
    return true;
  }
};

}  // namespace ko::cuda
