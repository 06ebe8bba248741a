// A tensor as the kernels see it, for host and device.
#pragma once

#include <cstdint>

namespace ko {

enum class DType : int32_t {
  kUnsupported,
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
};

// A contiguous tensor.
struct Buffer {
  void* data = nullptr;
  int64_t size = 0;
  int64_t rows = 0;  // the length of the first axis; 1 for a scalar
  DType dtype = DType::kUnsupported;
};

}  // namespace ko
