// Stands in for CUB's sort: stable, queued on the stream, and blind to the bits it is not given.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
                               const Value* values, Value* sorted_values, int64_t count,
                               int begin_bit, int end_bit, cudaStream_t stream) {
    const size_t needed = count * sizeof(int64_t);
    if (!scratch) {
      bytes = needed;
      return cudaSuccess;
    }
    if (bytes < needed) return cudaErrorInvalidValue;
    return shim::enqueue({dim3(1), dim3(32), stream}, [=] {
      if (threadIdx.x != 0) return;
      const auto digits = [&](int64_t i) { return keys[i] % (Key{1} << end_bit) >> begin_bit; };
      int64_t* order = static_cast<int64_t*>(scratch);
      std::iota(order, order + count, 0);
      std::stable_sort(order, order + count, [&](auto a, auto b) { return digits(a) < digits(b); });
      for (int64_t i = 0; i < count; ++i) {
        sorted_keys[i] = keys[order[i]];
        sorted_values[i] = values[order[i]];
      }
    });
  }
};

}  // namespace cub
