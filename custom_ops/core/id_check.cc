// Reports bad input to Python when a lookup in a compiled JAX step finds some.
//
// A Python callback in the step would keep it out of JAX's compilation cache, and a conditional
// around one would make the host wait for the GPU. So the GPU copies each lookup's `Problem` to
// pinned memory, and later calls check the copies that have arrived.
#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "../cuda/driver.h"
#include "api.h"
#include "bags.h"

namespace ko {
namespace {

// `lookup` is the number that Python gave the lookup. `failure` is null, or says why the check
// could not run.
using Report = void (*)(int64_t lookup, int32_t check, int32_t value, const char* failure);
std::atomic<Report> report{nullptr};

// A ring buffer with the `Problem` of each recent call of one lookup. It has more places than a
// stream can queue calls before the host must wait.
struct Inbox {
  static constexpr int kPlaces = 256;

  Problem* places = nullptr;
  int next = 0;
};

std::mutex lock;
std::map<int64_t, Inbox> inboxes;

void send(int64_t lookup, const Buffer& problem, const Executor& executor) {
  const cuda::StreamContext context(executor.stream, executor.device);
  std::unique_lock<std::mutex> guard(lock);
  Inbox& inbox = inboxes[lookup];
  if (!inbox.places) {
    // Allocating may wait for this GPU, which may be waiting for another GPU's thread.
    guard.unlock();
    constexpr size_t kBytes = Inbox::kPlaces * sizeof(Problem);
    void* memory;
    cuda::check(cuda::driver().cuMemHostAlloc(&memory, kBytes, cuda::kPinnedForAllDevices));
    guard.lock();
    if (!inbox.places) inbox.places = static_cast<Problem*>(memset(memory, 0, kBytes));
  }
  inbox.next = (inbox.next + 1) % Inbox::kPlaces;
  cuda::check(cuda::driver().cuMemcpyDtoHAsync_v2(&inbox.places[inbox.next],
                                                  reinterpret_cast<uintptr_t>(problem.data),
                                                  sizeof(Problem), executor.stream));
}

// Reports the problems that have arrived, for the lookup `only` or, if that is null, for all.
// Python is called with no lock held, because it takes the GIL.
void report_arrivals(const int64_t* only) {
  std::vector<std::pair<int64_t, Problem>> found;
  {
    const std::lock_guard<std::mutex> guard(lock);
    const auto [begin, end] =
        only ? inboxes.equal_range(*only) : std::pair{inboxes.begin(), inboxes.end()};
    for (auto each = begin; each != end; ++each) {
      const auto& [lookup, inbox] = *each;
      for (int i = 0; inbox.places && i < Inbox::kPlaces; ++i) {
        if (!inbox.places[i].check) continue;
        found.emplace_back(lookup, inbox.places[i]);
        inbox.places[i] = {};
      }
    }
  }
  for (const auto& [lookup, each] : found) report.load()(lookup, each.check, each.value, nullptr);
}

}  // namespace
}  // namespace ko

void ko_check_ids(int64_t lookup, ko::Buffer problem, ko::Executor executor) {
  const ko::Report report = ko::report;
  if (!report || problem.size != 2 || problem.dtype != ko::DType::kInt32) return;
  if (!executor.allocate) {
    const auto [check, value] = *static_cast<const ko::Problem*>(problem.data);
    if (check) report(lookup, check, value, nullptr);
    return;
  }
  try {
    ko::send(lookup, problem, executor);
  } catch (const std::exception& error) {  // failing the step would lose the donated weights
    report(lookup, 0, 0, error.what());
  }
  ko::report_arrivals(&lookup);
}

KO_EXPORT void ko_on_bad_id(ko::Report report) { ko::report = report; }

KO_EXPORT void ko_report_bad_ids() { ko::report_arrivals(nullptr); }
