// Takes the calls that a binding makes for tensors on the CPU, and makes them on a simulated GPU.
//
// This library is opened before the core, so the bindings find these entry points first.
#include <sanitizer/asan_interface.h>

#include <memory>
#include <mutex>
#include <string>

#include "../../core/formats.h"
#include "stand_in.h"

namespace simulated {
namespace {

using ko::Buffer;
using ko::Span;

// Simulated device memory. It ends exactly where its allocation does, so the sanitizer sees any
// overrun. It is poisoned while the host's side of a call runs, which must not read it.
class Memory {
 public:
  explicit Memory(size_t bytes, size_t offset = 0)
      : block_(new char[offset + bytes]), offset_(offset), bytes_(bytes) {
    // Reads as NaN or -1, since a GPU's allocator does not zero memory.
    memset(data(), 0xFF, bytes);
  }

  char* data() const { return block_.get() + offset_; }
  std::string content() const { return {data(), bytes_}; }
  void hide() const { ASAN_POISON_MEMORY_REGION(block_.get(), offset_ + bytes_); }
  void reveal() const { ASAN_UNPOISON_MEMORY_REGION(data(), bytes_); }

 private:
  std::unique_ptr<char[]> block_;
  size_t offset_, bytes_;
};

void* allocate(void* context, int64_t bytes) {
  auto& scratch = *static_cast<std::vector<Memory>*>(context);
  if (static_cast<int64_t>(scratch.size()) == simulated_settings.allocations_allowed)
    return nullptr;
  simulated_settings.scratch_bytes += bytes;
  scratch.emplace_back(bytes).hide();
  return scratch.back().data();
}

using Call = std::function<const char*(const Buffer*, ko::Executor)>;

const char* run_on(const std::vector<Buffer>& buffers, const std::vector<Memory>& memory,
                   const Call& call, Order order) {
  Settings& settings = simulated_settings;
  settings.launches = settings.parcels = settings.threads = settings.scratch_bytes = 0;
  std::vector<Memory> scratch;
  Stream& stream = lent_stream();
  // With a stream of its own, a binding does not say which device it is.
  const ko::Executor executor =
      settings.uses_default_stream
          ? ko::Executor{&scratch, nullptr, allocate, nullptr, static_cast<int>(settings.device)}
          : ko::Executor{&scratch, nullptr, allocate, &stream};
  for (const Memory& each : memory) each.hide();
  const char* error = call(buffers.data(), executor);
  if (has_current_context() || stream.context->retained) fail("a context was not given back");
  for (const Memory& each : memory) each.reveal();
  for (const Memory& each : scratch) each.reveal();
  if (settings.drops_work) stream.work.clear();
  for (const auto& work : stream.work) work(order);
  stream.work.clear();
  return error;
}

size_t bytes_of(const Buffer& buffer) { return buffer.size * ko::size_of(buffer.dtype); }

// Each thread order is tested with its own alignment: all tensors aligned, none, or some.
size_t misalignment(Order order, size_t tensor) {
  return order == Order::kAscending ? 0 : order == Order::kDescending ? 1 : tensor % 3;
}

// The call may write the first `written` of `buffers`.
const char* simulate(const std::vector<Buffer>& buffers, size_t written, const Call& call) {
  static std::recursive_mutex lock;
  const std::lock_guard<std::recursive_mutex> guard(lock);
  if (simulated_settings.runs_in_place) return run_on(buffers, {}, call, Order::kShuffled);
  const char* error = nullptr;
  std::vector<std::string> results;
  for (const Order order : {Order::kShuffled, Order::kAscending, Order::kDescending}) {
    std::vector<Memory> memory;
    std::vector<Buffer> copies = buffers;
    for (Buffer& copy : copies) {
      const size_t offset = misalignment(order, memory.size()) * ko::size_of(copy.dtype);
      char* const data = memory.emplace_back(bytes_of(copy), offset).data();
      if (copy.size) memcpy(data, copy.data, bytes_of(copy));
      copy.data = data;
    }
    error = run_on(copies, memory, call, order);
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (order == Order::kShuffled) results.push_back(memory[i].content());
      if (memory[i].content() != results[i])
        fail("the bits depend on the order of threads or on alignment");
      if (i >= written && buffers[i].size &&
          memcmp(memory[i].data(), buffers[i].data, bytes_of(buffers[i]))) {
        fail("an input was changed");
      }
    }
    if (!simulated_settings.tries_all_orders) break;
  }
  for (size_t i = 0; i < written; ++i)
    results[i].copy(static_cast<char*>(buffers[i].data), std::string::npos);
  return error;
}

std::vector<Buffer> joined(Span<Buffer> first, Span<Buffer> second) {
  std::vector<Buffer> buffers(first.data, first.data + first.size);
  buffers.insert(buffers.end(), second.data, second.data + second.size);
  return buffers;
}

}  // namespace
}  // namespace simulated

const char* ko_measure(ko::Span<double> program, ko::Span<ko::Buffer> inputs, ko::Buffer result,
                       ko::Executor) {
  return simulated::simulate(simulated::joined({&result, 1}, inputs), 1,
                             [&](const ko::Buffer* all, ko::Executor executor) {
                               return simulated_settings.measure(program, {all + 1, inputs.size},
                                                                 all[0], executor);
                             });
}

const char* ko_update(const char* rule, ko::Span<double> program, ko::Span<ko::Buffer> state,
                      ko::Span<ko::Buffer> inputs, ko::Executor) {
  return simulated::simulate(simulated::joined(state, inputs), state.size,
                             [&](const ko::Buffer* all, ko::Executor executor) {
                               return simulated_settings.update(rule, program, {all, state.size},
                                                                {all + state.size, inputs.size},
                                                                executor);
                             });
}

void ko_check_ids(int64_t lookup, ko::Buffer problem, ko::Executor) {
  simulated::simulate({problem}, 0, [&](const ko::Buffer* all, ko::Executor executor) {
    return simulated_settings.check_ids(lookup, all[0], executor), nullptr;
  });
}
