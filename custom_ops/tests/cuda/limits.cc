// What no recording can show: tables too large to write down, and an allocator that runs dry.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "device.h"

namespace ko::testing {
namespace {

void expect(bool holds, const char* behaviour) {
  printf("%s %s\n", holds ? "ok    " : "FAILED", behaviour);
  if (!holds) exit(1);
}

// Address space for a table, in which any access faults except to the last row's page.
class HollowTable {
 public:
  HollowTable(int64_t rows, int64_t width) : rows_(rows), width_(width) {
    void* start = mmap(nullptr, bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    data_ = static_cast<float*>(start);
    if (start == MAP_FAILED ||
        mprotect(data_ + rows * width - kOpen, kOpen * sizeof(float), PROT_READ | PROT_WRITE)) {
      perror("cannot reserve a table");
      exit(1);
    }
  }
  HollowTable(const HollowTable&) = delete;
  ~HollowTable() { munmap(data_, bytes()); }

  Buffer buffer() const { return {data_, rows_ * width_, rows_, DType::kFloat32}; }
  float last() const { return data_[rows_ * width_ - 1]; }

 private:
  static constexpr int64_t kOpen = 1 << 14;  // values; a whole number of pages on any system
  size_t bytes() const { return rows_ * width_ * sizeof(float); }

  const int64_t rows_, width_;
  float* data_;
};

template <class T>
Buffer buffer_of(std::vector<T>& values, int64_t rows, DType dtype) {
  return {values.data(), static_cast<int64_t>(values.size()), rows, dtype};
}

struct Outcome {
  std::string error;
  float weight, accumulator;
  int64_t threads, scratch_bytes;
};

// One step of ema_in_place with its sweep not due: a gradient of ones, twice, for the last row.
Outcome step_last_row(int64_t rows, int64_t width, size_t allocations_allowed = SIZE_MAX) {
  const HollowTable weights(rows, width), accumulators(rows, 1);
  std::vector<int64_t> steps{1}, ids{rows - 1, rows - 1};
  std::vector<float> rate{0.5}, factor{1}, values(2 * width, 1);
  const std::vector<double> program{6, 0, 1, 0, 10, 0, 0.5, INFINITY, 0, 0, 0, 1, 1, 0, 1, 0, 0, 2};
  const std::vector<Buffer> state{weights.buffer(), accumulators.buffer()};
  const std::vector<Buffer> inputs{
      buffer_of(steps, 1, DType::kInt64), buffer_of(rate, 1, DType::kFloat32),
      buffer_of(factor, 1, DType::kFloat32), buffer_of(values, 2, DType::kFloat32),
      buffer_of(ids, 2, DType::kInt64)};
  Device device;
  device.allocations_allowed = allocations_allowed;
  const char* error =
      update("ema_in_place", span_of(program), span_of(state), span_of(inputs), device.executor());
  const int64_t threads = device.run(shim::Order::kShuffled).threads;
  return {error ? error : "", weights.last(), accumulators.last(), threads, device.bytes_used};
}

// The threads of a pass whose only wrapper, a blend, is idle.
int64_t idle_pass(int64_t rows) {
  const HollowTable weights(rows, 64), copy(rows, 64);
  std::vector<int64_t> steps{1};
  std::vector<float> zero{0};
  const std::vector<double> program{0, INFINITY, 0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0};
  const std::vector<Buffer> state{weights.buffer(), copy.buffer()};
  std::vector<Buffer> inputs(6, buffer_of(zero, 1, DType::kFloat32));
  inputs[0] = buffer_of(steps, 1, DType::kInt64);
  Device device;
  if (update("keep", span_of(program), span_of(state), span_of(inputs), device.executor()))
    return 0;
  return device.run(shim::Order::kAscending).threads;
}

void check_limits() {
  const Outcome small = step_last_row(1 << 14, 2), huge = step_last_row(int64_t{1} << 33, 2);
  expect(huge.error.empty() && huge.accumulator == 4 && huge.weight == -0.5f,
         "the last of 2^33 rows is updated, and the table is not swept");
  expect(huge.threads == small.threads && huge.scratch_bytes == small.scratch_bytes,
         "2^33 rows take the threads and scratch memory that 2^14 do");

  const int64_t threads = idle_pass(int64_t{1} << 28);
  expect(threads > 0 && threads == idle_pass(1 << 21),
         "an idle wrapper costs the same threads for 2^34 values as for 2^27");

  size_t allowed = 0;
  bool is_clean = true;
  for (Outcome outcome; !(outcome = step_last_row(1 << 14, 2, allowed)).error.empty(); ++allowed) {
    is_clean &= outcome.error.find("no room") != std::string::npos && outcome.weight == 0 &&
                outcome.accumulator == 0;
    if (!is_clean) break;
  }
  expect(allowed > 0 && is_clean, "each allocation that fails is reported, with the table intact");
}

}  // namespace
}  // namespace ko::testing

int main() { ko::testing::check_limits(); }
