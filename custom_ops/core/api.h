// The core's interface to the bindings: a measure call and an update call, each for all tensors of
// a step, and a check for out-of-range ids.
//
// A binding only collects buffers and lends its framework's threads. The program, a list of
// numbers, describes the buffers. The core checks the two against each other before it writes
// anything (see program.h).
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

// Runs the core's work on the framework's threads or stream. A thread pool of our own would compete
// with the framework's for the CPU.
struct Executor {
  void* context = nullptr;
  // Runs `task` for every index below `count`, in any order, and returns when all are done.
  void (*parallel_for)(void* context, int64_t count, Task task, void* argument) = nullptr;

  // Set only if the buffers are on a CUDA device. Returns scratch memory from the framework's
  // allocator, or null if there is none left. The memory is aligned to 16 bytes, and is valid for
  // the work that this call puts on `stream`.
  void* (*allocate)(void* context, int64_t bytes) = nullptr;
  void* stream = nullptr;
  int device = 0;  // needed only with a default stream, which belongs to no device by itself
};

}  // namespace ko

// ko_measure and ko_update return null on success. Otherwise they return an error message, which
// stays valid until this thread's next call.

// Writes each gradient's sum of squares into the first row of `result`, and the same sum times
// 2^-160 into the second. The second is finite exactly when all elements are. Given a "sums"
// program (see program.h), it writes the sums of a trace instead.
KO_EXPORT const char* ko_measure(ko::Span<double> program, ko::Span<ko::Buffer> inputs,
                                 ko::Buffer result, ko::Executor executor);

// Runs `rule` and the wrappers' actions on `state`, in place. The rule "lookup" is a pooled
// lookup, and `state` is where its results go (see lookup.h).
KO_EXPORT const char* ko_update(const char* rule, ko::Span<double> program,
                                ko::Span<ko::Buffer> state, ko::Span<ko::Buffer> inputs,
                                ko::Executor executor);

// Calls the function given to `ko_on_bad_id` if `problem` records bad input to a lookup. On a GPU
// it does not wait for `problem` to be computed, so a later call makes the report.
KO_EXPORT void ko_check_ids(int64_t lookup, ko::Buffer problem, ko::Executor executor);
