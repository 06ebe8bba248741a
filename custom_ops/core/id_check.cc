// Tells Python of an id that a compiled JAX step had to drop.
//
// A Python callback in the step would keep it out of JAX's compilation cache, and a conditional
// around one would make the host wait for the GPU. So a device copies each lookup's lowest and
// highest id to pinned memory, and later calls look at what has arrived.
#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "../cuda/driver.h"
#include "api.h"
#include "formats.h"

namespace ko {
namespace {

// `problem` is null, or says why the ids of `table` could not be checked.
using Report = void (*)(const char* table, int64_t rows, int64_t id, const char* problem);
std::atomic<Report> report{nullptr};

struct Table {
  std::string name;
  int64_t rows;
  DType ids;

  bool operator<(const Table& other) const {
    return std::tie(name, rows, ids) < std::tie(other.name, other.rows, other.ids);
  }

  // Zero if neither is bad.
  int64_t bad_id_among(const void* extremes) const {
    const int64_t lowest = integer_at(extremes, ids, 0), highest = integer_at(extremes, ids, 1);
    return lowest < 0 ? lowest : highest >= rows ? highest : 0;
  }
};

// The extremes of one table's latest lookups: more than a stream holds before the host must wait.
struct Inbox {
  static constexpr int kPlaces = 256;
  using Extremes = int64_t[2];

  Extremes* places = nullptr;
  int next = 0;
};

std::mutex lock;
std::map<Table, Inbox> inboxes;

void send(const Table& table, const Buffer& extremes, const Executor& executor) {
  const cuda::StreamContext context(executor.stream, executor.device);
  std::unique_lock<std::mutex> guard(lock);
  Inbox& inbox = inboxes[table];
  if (!inbox.places) {
    guard.unlock();  // allocating may wait for this GPU, and that for another's thread
    constexpr size_t kBytes = Inbox::kPlaces * sizeof(Inbox::Extremes);
    void* memory;
    cuda::check(cuda::driver().cuMemHostAlloc(&memory, kBytes, cuda::kPinnedForAllDevices));
    guard.lock();
    if (!inbox.places) inbox.places = static_cast<Inbox::Extremes*>(memset(memory, 0, kBytes));
  }
  inbox.next = (inbox.next + 1) % Inbox::kPlaces;
  cuda::check(cuda::driver().cuMemcpyDtoHAsync_v2(inbox.places[inbox.next],
                                                  reinterpret_cast<uintptr_t>(extremes.data),
                                                  2 * size_of(table.ids), executor.stream));
}

// Of all tables, or of `only` that one. Python is called with no lock held, as it takes its own.
void report_arrivals(const Table* only) {
  std::vector<std::pair<Table, int64_t>> found;
  {
    const std::lock_guard<std::mutex> guard(lock);
    const auto [begin, end] =
        only ? inboxes.equal_range(*only) : std::pair{inboxes.begin(), inboxes.end()};
    for (auto each = begin; each != end; ++each) {
      const auto& [table, inbox] = *each;
      for (int i = 0; inbox.places && i < Inbox::kPlaces; ++i) {
        const int64_t id = table.bad_id_among(inbox.places[i]);
        if (id == 0) continue;
        found.emplace_back(table, id);
        memset(inbox.places[i], 0, sizeof(Inbox::Extremes));
      }
    }
  }
  for (const auto& [table, id] : found) report.load()(table.name.c_str(), table.rows, id, nullptr);
}

}  // namespace
}  // namespace ko

void ko_check_ids(const char* name, int64_t rows, ko::Buffer extremes, ko::Executor executor) {
  const ko::Report report = ko::report;
  if (!report || extremes.size != 2 || !ko::is_index(extremes.dtype)) return;
  const ko::Table table{name, rows, extremes.dtype};
  if (!executor.allocate) {
    if (const int64_t id = table.bad_id_among(extremes.data)) report(name, rows, id, nullptr);
    return;
  }
  try {
    ko::send(table, extremes, executor);
  } catch (const std::exception& error) {  // an error from the step would lose the donated weights
    report(name, rows, 0, error.what());
  }
  ko::report_arrivals(&table);
}

KO_EXPORT void ko_on_bad_id(ko::Report report) { ko::report = report; }

KO_EXPORT void ko_report_bad_ids() { ko::report_arrivals(nullptr); }
