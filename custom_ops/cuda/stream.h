// The host's side of a call: scratch memory, uploads and launches, all on the framework's stream.
// Nothing here waits for the device or reads from it, so a call can be captured in a CUDA graph.
#pragma once

#include <cstring>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "../core/api.h"
#include "arguments.h"

namespace ko::cuda {

// Selects one of the compiled kernels that share a name. keras_opt/_kernels/native/cuda_source.py
// builds the same key.
struct Variant {
  std::string rule;  // empty for the kernels that all rules share
  std::vector<double> numbers;

  void add(Span<double> code) { numbers.insert(numbers.end(), code.data, code.data + code.size); }

  bool operator<(const Variant& other) const {
    return std::tie(rule, numbers) < std::tie(other.rule, other.numbers);
  }
};

// What one tensor needs done: `units` tiles or rows, of `cost` values each.
struct Work {
  int64_t units, cost;
};

// Gives each tensor warps in proportion to its work. Returns the first warp of each tensor,
// followed by the total. The total is at most `most_warps` plus one per tensor, which bounds the
// cost of a launch that finds nothing to do. The result does not depend on the device.
std::vector<int> deal(const std::vector<Work>& tensors, int64_t least_values_per_warp,
                      int most_warps);

// Launches are queued until `submit`, so a call that lacks memory or a kernel changes nothing. All
// methods throw std::runtime_error.
class Stream {
 public:
  explicit Stream(const Executor& executor) : executor_(executor) {}

  template <class T>
  T* allocate(int64_t count) const {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  template <class Arguments>
  void launch(const char* kernel, int64_t warps, const Arguments& arguments,
              const Variant& variant = {}) {
    static_assert(std::is_trivially_copyable_v<Arguments> &&
                  sizeof(Arguments) <= kMostArgumentBytes);
    const char* const bytes = reinterpret_cast<const char*>(&arguments);
    if (warps) launches_.push_back({kernel, variant, warps, {bytes, bytes + sizeof(Arguments)}});
  }

  // Copies host arrays into scratch memory, and returns the device address of each.
  template <class... T>
  std::tuple<const T*...> upload(const std::vector<T>&... tables) {
    std::vector<uint64_t> words((words_of(tables) + ...));
    uint64_t* const on_device = allocate<uint64_t>(words.size());
    int64_t used = 0;
    const std::tuple<const T*...> places{pack(tables, words.data(), on_device, used)...};
    send(words, on_device);
    return places;
  }

  void submit();

 private:
  struct Launch {
    const char* kernel;
    Variant variant;
    int64_t warps;
    std::vector<char> arguments;
  };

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
  void send(const std::vector<uint64_t>& words, uint64_t* to);

  const Executor executor_;
  std::vector<Launch> launches_;
};

}  // namespace ko::cuda
