// Tells Python of bad input that a lookup in a compiled JAX step has met.
//
// A Python callback in the step would keep it out of JAX's compilation cache, and a conditional
// around one would make the host wait for the GPU. So a device copies each lookup's `Problem` to
// pinned memory, and later calls look at what has arrived.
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

// `lookup` is Python's number for it. `failure` is null, or says why nothing could be checked.
using Report = void (*)(int64_t lookup, int32_t check, int32_t value, const char* failure);
std::atomic<Report> report{nullptr};

// The problems of one lookup's latest calls: more than a stream holds before the host must wait.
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
    guard.unlock();  // allocating may wait for this GPU, and that for another's thread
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

// Of all lookups, or of `only` that one. Python is called with no lock held, as it takes its own.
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
  } catch (const std::exception& error) {  // an error from the step would lose the donated weights
    report(lookup, 0, 0, error.what());
  }
  ko::report_arrivals(&lookup);
}

KO_EXPORT void ko_on_bad_id(ko::Report report) { ko::report = report; }

KO_EXPORT void ko_report_bad_ids() { ko::report_arrivals(nullptr); }
