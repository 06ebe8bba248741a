// The memory and the executor of the simulated device, and the library's two entry points.
#pragma once

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <memory>
#include <vector>

#include "../../core/formats.h"

namespace ko::testing {

// Set by the library as it loads. The CPU core is not linked, so nothing can fall back to it.
inline decltype(&ko_measure) measure;
inline decltype(&ko_update) update;

// Ends exactly where its allocation does, so the sanitizer sees any overrun. It starts out hidden:
// until `reveal`, any access is reported.
class Memory {
 public:
  explicit Memory(size_t bytes, size_t offset = 0)
      : block_(new char[offset + bytes]), offset_(offset), bytes_(bytes) {
    memset(data(), 0xFF, bytes);  // NaN, or -1: memory from a GPU's allocator is not clear either
    hide();
  }

  char* data() const { return block_.get() + offset_; }
  void hide() const { ASAN_POISON_MEMORY_REGION(block_.get(), offset_ + bytes_); }
  void reveal() const { ASAN_UNPOISON_MEMORY_REGION(data(), bytes_); }

 private:
  std::unique_ptr<char[]> block_;
  size_t offset_, bytes_;
};

class Device {
 public:
  int64_t bytes_used = 0;
  size_t allocations_allowed = SIZE_MAX;

  Executor executor() { return {this, nullptr, allocate, shim::stream()}; }

  shim::Totals run(shim::Order order) {
    for (const Memory& memory : scratch_) memory.reveal();
    return shim::run(order);
  }

 private:
  static void* allocate(void* context, int64_t bytes) {
    Device& device = *static_cast<Device*>(context);
    if (device.scratch_.size() == device.allocations_allowed) return nullptr;
    device.bytes_used += bytes;
    return device.scratch_.emplace_back(bytes).data();
  }

  std::vector<Memory> scratch_;
};

}  // namespace ko::testing
