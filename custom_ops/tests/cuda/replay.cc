// Replays the calls that record.py wrote down, and compares with the reference path's results.
#include <algorithm>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>

#include "device.h"

namespace ko::testing {
namespace {

struct Tensor {
  Buffer shape;
  bool is_idle;                 // the kernels must not even read it
  std::string given, expected;  // `expected` is empty for an input
};

struct Call {
  std::string label, rule;  // no rule: a measurement, whose result is the only state
  std::vector<double> program;
  std::vector<Tensor> tensors;
  int64_t state_count;
};

class Recording {
 public:
  explicit Recording(const char* path) : file_(path, std::ios::binary) {
    file_.exceptions(std::ios::failbit);
  }

  bool has_more() { return file_.peek() != EOF; }

  Call next() {
    Call call{bytes(), bytes(), {}, {}, 0};
    const std::string program = bytes();
    call.program.resize(program.size() / sizeof(double));
    program.copy(reinterpret_cast<char*>(call.program.data()), program.size());
    call.state_count = integer();
    for (int64_t left = integer(); left; --left) {
      const Buffer shape{nullptr, integer(), integer(), static_cast<DType>(integer())};
      call.tensors.push_back({shape, integer() != 0, bytes(), bytes()});
    }
    return call;
  }

 private:
  int64_t integer() {
    int64_t value;
    file_.read(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  std::string bytes() {
    std::string text(integer(), '\0');
    file_.read(text.data(), text.size());
    return text;
  }

  std::ifstream file_;
};

// Each order of threads comes with its own placement: all aligned, none, or some.
int64_t misalignment(shim::Order order, size_t tensor) {
  return order == shim::Order::kAscending ? 0 : order == shim::Order::kDescending ? 1 : tensor % 3;
}

// Returns the bytes of all tensors after the call.
std::vector<std::string> run(const Call& call, shim::Order order, int64_t& most_launches) {
  std::vector<Memory> memory;
  std::vector<Buffer> buffers;
  for (const Tensor& tensor : call.tensors) {
    const int64_t offset = misalignment(order, memory.size()) * size_of(tensor.shape.dtype);
    buffers.push_back(tensor.shape);
    buffers.back().data = memory.emplace_back(tensor.given.size(), offset).data();
  }
  // All is still hidden, so the host's side of the call cannot read a value.
  Device device;
  const Span<double> program = span_of(call.program);
  const Span<Buffer> state{buffers.data(), call.state_count};
  const Span<Buffer> inputs{state.data + state.size, span_of(buffers).size - state.size};
  const char* error = call.rule.empty()
                          ? measure(program, inputs, buffers[0], device.executor())
                          : update(call.rule.c_str(), program, state, inputs, device.executor());
  if (error) throw std::runtime_error(error);

  for (size_t i = 0; i < memory.size(); ++i) {
    memory[i].reveal();
    call.tensors[i].given.copy(memory[i].data(), std::string::npos);
    if (call.tensors[i].is_idle) memory[i].hide();
  }
  most_launches = std::max(most_launches, device.run(order).launches);
  std::vector<std::string> results;
  for (size_t i = 0; i < memory.size(); ++i) {
    memory[i].reveal();
    results.emplace_back(memory[i].data(), call.tensors[i].given.size());
  }
  return results;
}

template <class T>
T element(const std::string& bytes, int64_t i) {
  T value;
  memcpy(&value, bytes.data() + i * sizeof(T), sizeof(T));
  return value;
}

double value(const std::string& bytes, DType dtype, int64_t i) {
  switch (dtype) {
    case DType::kInt8: return element<int8_t>(bytes, i);
    case DType::kInt16: return element<int16_t>(bytes, i);
    case DType::kInt32: return element<int32_t>(bytes, i);
    case DType::kInt64: return element<int64_t>(bytes, i);
    case DType::kFloat16: return from_float16(element<uint16_t>(bytes, i));
    case DType::kBfloat16: return from_bfloat16(element<uint16_t>(bytes, i));
    case DType::kFloat32: return element<float>(bytes, i);
    default: return element<double>(bytes, i);
  }
}

double typical_magnitude(const Tensor& tensor) {
  double total = 0;
  for (int64_t i = 0; i < tensor.shape.size; ++i) {
    const double x = value(tensor.expected, tensor.shape.dtype, i);
    if (std::isfinite(x)) total += std::fabs(x);
  }
  return total / tensor.shape.size;
}

// The paths order their arithmetic differently. In a small format, that now and then tips a value
// over to the next code. Wrong rounding or noise would do so for half of them.
void compare(const Tensor& tensor, const std::string& got, bool is_measurement, size_t index) {
  const DType dtype = tensor.shape.dtype;
  const double rtol = !is_float(dtype) ? 0 : dtype == DType::kFloat64 ? 1e-12 : 1e-5;
  const double floor = is_measurement ? 1e-33 : typical_magnitude(tensor);
  int64_t tips_allowed = size_of(dtype) <= 2 ? 1 + tensor.shape.size / 500 : 0;
  for (int64_t i = 0; i < tensor.shape.size; ++i) {
    const double a = value(got, dtype, i), b = value(tensor.expected, dtype, i);
    if (a == b || (a != a && b != b)) continue;
    if (std::isfinite(b) && std::fabs(a - b) <= rtol * (std::fabs(b) + floor)) continue;
    if (tips_allowed-- > 0) {
      const DType code = size_of(dtype) == 1 ? DType::kInt8 : DType::kInt16;
      if (std::fabs(value(got, code, i) - value(tensor.expected, code, i)) == 1) continue;
    }
    char text[160];
    snprintf(text, sizeof(text), "element %ld of tensor %zu is %.17g, not %.17g", i, index, a, b);
    throw std::runtime_error(text);
  }
}

void check(const Call& call, int64_t& most_launches) {
  const std::vector<std::string> results = run(call, shim::Order::kAscending, most_launches);
  for (size_t i = 0; i < results.size(); ++i) {
    if (static_cast<int64_t>(i) < call.state_count) {
      compare(call.tensors[i], results[i], call.rule.empty(), i);
    } else if (results[i] != call.tensors[i].given) {
      throw std::runtime_error("an input was changed");
    }
  }
  for (const shim::Order order : {shim::Order::kDescending, shim::Order::kShuffled}) {
    if (run(call, order, most_launches) != results) {
      throw std::runtime_error("the bits depend on the order of threads or on alignment");
    }
  }
}

}  // namespace
}  // namespace ko::testing

int main(int count, char** arguments) {
  if (count != 2) return fprintf(stderr, "usage: replay RECORDING\n"), 2;
  int64_t calls = 0, failures = 0, most_launches = 0;
  for (ko::testing::Recording recording(arguments[1]); recording.has_more(); ++calls) {
    const ko::testing::Call call = recording.next();
    try {
      ko::testing::check(call, most_launches);
    } catch (const std::runtime_error& error) {
      printf("FAILED %s: %s\n", call.label.c_str(), error.what());
      ++failures;
    }
  }
  printf("%ld of %ld calls match the reference path in 3 thread orders, in at most %ld launches\n",
         calls - failures, calls, most_launches);
  return failures || !calls;
}
