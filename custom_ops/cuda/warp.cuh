// How a kernel finds its work. The unit is the warp: no kernel has a block barrier.
#pragma once

#include "arguments.h"

#define KO_DEVICE __device__ __forceinline__

// Without a minimum of 1 block per SM, the compiler spills registers to fit one more block.
#define KO_KERNEL(name, Arguments)                                  \
  extern "C" __global__ void __launch_bounds__(kThreadsPerBlock, 1) \
      name(const __grid_constant__ Arguments arguments)

namespace ko::cuda {

// A branch that leads to a shuffle must be the same in all lanes of its mask.
constexpr unsigned kAllLanes = 0xFFFFFFFF;

KO_DEVICE int lane() { return threadIdx.x % kLanes; }
KO_DEVICE int thread_index() { return blockIdx.x * kThreadsPerBlock + threadIdx.x; }
KO_DEVICE int warp_index() { return thread_index() / kLanes; }

// All lanes get the same bits, since each pair adds the same two numbers.
template <class T>
KO_DEVICE T warp_sum(T x, int lanes = kLanes, unsigned mask = kAllLanes) {
  for (int distance = lanes / 2; distance; distance /= 2) {
    x += __shfl_xor_sync(mask, x, distance);
  }
  return x;
}

// Returns `total` plus the `x` of all earlier lanes, and adds those of all lanes to `total`.
template <class T>
KO_DEVICE T running_sum(T x, T& total) {
  T before = total;
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T other = __shfl_xor_sync(kAllLanes, x, distance);
    if (lane() & distance) before += other;
    x += other;
  }
  total += x;
  return before;
}

// One warp's share of the work: the units first, first + stride, ... of one tensor.
struct Share {
  int tensor, first, stride;
};

// Finds this warp's share. Returns false for the spare warps of the last block.
KO_DEVICE bool find_share(const Deal& deal, Share& share) {
  const int warp = warp_index();
  if (warp >= deal.starts[deal.tensors]) return false;
  int low = 0, high = deal.tensors;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (deal.starts[middle] <= warp) {
      low = middle;
    } else {
      high = middle;
    }
  }
  share = {low, warp - deal.starts[low], deal.starts[high] - deal.starts[low]};
  return true;
}

}  // namespace ko::cuda
