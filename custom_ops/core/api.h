// What a binding sees of the core: two calls, each for all tensors of a step, and a check of ids.
//
// A binding only collects buffers and lends its framework's threads. What the buffers mean is in
// the program, which the core checks against them before it writes anything (see program.h).
#pragma once

#include "buffer.h"

#define KO_EXPORT extern "C" __attribute__((visibility("default")))

namespace ko {

template <class T>
struct Span {
  const T* data = nullptr;
  int64_t size = 0;
};

template <class Container>
auto span_of(const Container& items) {
  return Span<typename Container::value_type>{items.data(), static_cast<int64_t>(items.size())};
}

using Task = void (*)(void* argument, int64_t index);

// The core owns no threads: a second pool would fight the framework's for the cores.
struct Executor {
  void* context = nullptr;
  // Runs `task` for every index below `count`, in any order, and returns when all are done.
  void (*parallel_for)(void* context, int64_t count, Task task, void* argument) = nullptr;

  // Set if the buffers are on a CUDA device: scratch memory from the framework's allocator, valid
  // for the work that this call puts on `stream`. It is aligned to 16 bytes, or null if there
  // is none left.
  void* (*allocate)(void* context, int64_t bytes) = nullptr;
  void* stream = nullptr;
  int device = 0;  // needed only with a default stream, which belongs to no device by itself
};

}  // namespace ko

// Both return null, or a message that stays valid until this thread's next call.

// Writes each gradient's sum of squares into the first row of `result`, and the same sum shrunk
// by 2^-160 into the second. The second is finite exactly when all elements are. With another
// program it writes the sums of a trace.
KO_EXPORT const char* ko_measure(ko::Span<double> program, ko::Span<ko::Buffer> inputs,
                                 ko::Buffer result, ko::Executor executor);

// Runs `rule` and the wrappers' actions on `state`, in place. The rule "lookup" is a pooled
// lookup, and `state` is where its results go (see lookup.h).
KO_EXPORT const char* ko_update(const char* rule, ko::Span<double> program,
                                ko::Span<ko::Buffer> state, ko::Span<ko::Buffer> inputs,
                                ko::Executor executor);

// Calls the function given to `ko_on_bad_id` if a lookup has met a `problem`. On a device it does
// not wait to learn that: a later call reports it.
KO_EXPORT void ko_check_ids(int64_t lookup, ko::Buffer problem, ko::Executor executor);
