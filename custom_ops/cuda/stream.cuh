// The host's side of a call: scratch memory, tables and launches, all on the framework's stream.
// Nothing here waits for the device or reads from it, so a call can be captured in a CUDA graph.
#pragma once

#include <tuple>
#include <type_traits>

#include "warp.cuh"

namespace ko::cuda {

// Throws std::runtime_error.
void check(cudaError_t status);

class Stream {
 public:
  explicit Stream(const Executor& executor) : executor_(executor) {}

  cudaStream_t handle() const { return static_cast<cudaStream_t>(executor_.stream); }

  template <class T>
  T* allocate(int64_t count) const {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t warps, const Arguments&... arguments) const {
    if (warps == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(divide_up(warps * kLanes, kThreadsPerBlock)));
    config.blockDim = dim3(kThreadsPerBlock);
    config.stream = handle();
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // Puts tables into scratch memory, and returns where each lies.
  template <class... T>
  std::tuple<const T*...> upload(const std::vector<T>&... tables) const {
    std::vector<uint64_t> words((words_of(tables) + ...));
    uint64_t* const on_device = allocate<uint64_t>(words.size());
    int64_t used = 0;
    const std::tuple<const T*...> places{pack(tables, words.data(), on_device, used)...};
    send(words, on_device);
    return places;
  }

 private:
  template <class T>
  static int64_t words_of(const std::vector<T>& table) {
    return divide_up(table.size() * sizeof(T), sizeof(uint64_t));
  }

  template <class T>
  static const T* pack(const std::vector<T>& table, uint64_t* words, const uint64_t* on_device,
                       int64_t& used) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= alignof(uint64_t));
    if (table.empty()) return nullptr;
    const int64_t at = used;
    used += words_of(table);
    memcpy(words + at, table.data(), table.size() * sizeof(T));
    return reinterpret_cast<const T*>(on_device + at);
  }

  void* allocate_bytes(int64_t bytes) const;
  void send(const std::vector<uint64_t>& words, uint64_t* to) const;

  const Executor executor_;
};

}  // namespace ko::cuda
