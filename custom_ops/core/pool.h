// Ways for a binding to turn its framework's thread pool into an Executor.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "api.h"

namespace ko {

// Hands the indices of one parallel_for to whichever thread asks next.
class SharedWork {
 public:
  SharedWork(int64_t count, Task task, void* argument)
      : count_(count), task_(task), argument_(argument) {}

  void drain() {
    for (int64_t index; (index = next_.fetch_add(1)) < count_; done_.fetch_add(1)) {
      task_(argument_, index);
    }
  }

  // Called after drain(), so at most one short task per thread is left.
  void wait() const {
    while (done_.load() < count_) std::this_thread::yield();
  }

 private:
  const int64_t count_;
  const Task task_;
  void* const argument_;
  std::atomic<int64_t> next_{0}, done_{0};
};

// For a pool that can only queue closures. The caller may itself be one of the pool's threads, so a
// queued closure might not start until the caller returns. To avoid a deadlock, the caller runs
// tasks too, and waits only for the tasks to finish, not for the closures.
template <class Pool>
Executor queueing_executor(Pool& pool) {
  return {&pool, [](void* context, int64_t count, Task task, void* argument) {
            Pool& pool = *static_cast<Pool*>(context);
            const auto work = std::make_shared<SharedWork>(count, task, argument);
            const int64_t helpers = std::min<int64_t>(pool.threads(), count) - 1;
            for (int64_t i = 0; i < helpers; ++i) pool.schedule([work] { work->drain(); });
            work->drain();
            work->wait();
          }};
}

}  // namespace ko
