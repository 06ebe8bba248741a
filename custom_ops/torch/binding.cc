// The torch extension, on the stable ABI: one build serves torch 2.10 and later.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "../core/pool.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

ko::DType dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Bool: return ko::DType::kBool;
    case ScalarType::Char: return ko::DType::kInt8;
    case ScalarType::Short: return ko::DType::kInt16;
    case ScalarType::Int: return ko::DType::kInt32;
    case ScalarType::Long: return ko::DType::kInt64;
    case ScalarType::Half: return ko::DType::kFloat16;
    case ScalarType::BFloat16: return ko::DType::kBfloat16;
    case ScalarType::Float: return ko::DType::kFloat32;
    case ScalarType::Double: return ko::DType::kFloat64;
    default: return ko::DType::kUnsupported;
  }
}

ko::Buffer buffer_of(const Tensor& tensor) {
  return {tensor.data_ptr(), tensor.numel(), tensor.dim() ? tensor.size(0) : 1, dtype_of(tensor)};
}

// The buffers of a tensor list. A non-contiguous tensor is replaced by a contiguous copy.
class Buffers {
 public:
  explicit Buffers(const std::vector<Tensor>& tensors) {
    buffers_.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      if (tensor.is_contiguous()) {
        buffers_.push_back(buffer_of(tensor));
      } else {
        stand_ins_.push_back({tensor, torch::stable::contiguous(tensor)});
        buffers_.push_back(buffer_of(stand_ins_.back().second));
      }
    }
  }

  ko::Span<ko::Buffer> span() const { return ko::span_of(buffers_); }

  void write_back() {
    for (auto& [original, stand_in] : stand_ins_) torch::stable::copy_(original, stand_in);
  }

 private:
  std::vector<ko::Buffer> buffers_;
  std::vector<std::pair<Tensor, Tensor>> stand_ins_;
};

void parallel_for(void*, int64_t count, ko::Task task, void* argument) {
  ko::SharedWork work(count, task, argument);
  const int64_t threads = std::min<int64_t>(torch::stable::get_num_threads(), count);
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) { work.drain(); });
}

// A `Place` (OnCpu or OnCuda) says where a call runs. It is made from one of the call's tensors.
struct OnCpu {
  explicit OnCpu(const Tensor&) {}
  static bool holds(const Tensor& tensor) { return tensor.is_cpu(); }
  ko::Executor executor() { return {nullptr, parallel_for}; }
};

constexpr char kMixedDevices[] =
    "keras_opt: the tensors of a step are on different devices. Put the variables, their "
    "gradients and the optimizer on one, or give each device an optimizer of its own.";

// Looked up rather than linked, so that this library also loads with a torch that has no CUDA.
void* current_cuda_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    const char* name = "aoti_torch_get_current_cuda_stream";
    return reinterpret_cast<Getter>(dlsym(library ? library : RTLD_DEFAULT, name));
  }();
  void* stream = nullptr;
  if (!get || get(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("keras_opt: torch did not give its current CUDA stream.");
  }
  return stream;
}

class OnCuda {
 public:
  explicit OnCuda(const Tensor& like) : like_(like), device_(device_of(like)), guard_(device_) {}

  bool holds(const Tensor& tensor) const {
    return tensor.is_cuda() && tensor.get_device_index() == device_;
  }

  ko::Executor executor() {
    return {this, nullptr, allocate, current_cuda_stream(device_), device_};
  }

 private:
  static int32_t device_of(const Tensor& tensor) {
    if (!tensor.is_cuda()) throw std::invalid_argument(kMixedDevices);
    return tensor.get_device_index();
  }

  // The scratch tensors are freed while the kernels may still run. That is safe, because torch
  // reuses their memory only for work that comes later on the same stream.
  static void* allocate(void* context, int64_t bytes) {
    OnCuda& self = *static_cast<OnCuda*>(context);
    try {
      self.scratch_.push_back(torch::stable::new_empty(self.like_, {bytes}, ScalarType::Byte));
      return self.scratch_.back().data_ptr();
    } catch (const std::exception&) {
      return nullptr;  // the core reports it
    }
  }

  const Tensor like_;
  const int32_t device_;
  const torch::stable::accelerator::DeviceGuard guard_;
  std::vector<Tensor> scratch_;
};

template <class Place>
void require_at(const Place& place, const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    if (!place.holds(tensor)) throw std::invalid_argument(kMixedDevices);
  }
}

void check(const char* error) {
  if (error) throw std::invalid_argument(error);
}

template <class Place>
Tensor measure(std::vector<double> program, std::vector<Tensor> inputs, int64_t count,
               bool in_float64) {
  Place place(inputs.at(0));
  require_at(place, inputs);
  const Tensor result = torch::stable::new_empty(
      inputs[0], {2, count}, in_float64 ? ScalarType::Double : ScalarType::Float);
  check(ko_measure(ko::span_of(program), Buffers(inputs).span(), buffer_of(result),
                   place.executor()));
  return result;
}

// The rule's name is passed as a list of character codes, because the stable ABI leaks each string
// that it unboxes.
template <class Place>
void update(std::vector<int64_t> name, std::vector<double> program, std::vector<Tensor> state,
            std::vector<Tensor> inputs) {
  const std::string rule(name.begin(), name.end());
  Place place(inputs.empty() ? state.at(0) : inputs[0]);
  require_at(place, state);
  require_at(place, inputs);
  Buffers written(state);
  check(ko_update(rule.c_str(), ko::span_of(program), written.span(), Buffers(inputs).span(),
                  place.executor()));
  written.write_back();
}

}  // namespace

STABLE_TORCH_LIBRARY(keras_opt, library) {
  library.def("measure(float[] program, Tensor[] inputs, int count, bool in_float64) -> Tensor");
  library.def("update(int[] rule, float[] program, Tensor(a!)[] state, Tensor[] inputs) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(keras_opt, CPU, library) {
  library.impl("measure", TORCH_BOX(&measure<OnCpu>));
  library.impl("update", TORCH_BOX(&update<OnCpu>));
}

STABLE_TORCH_LIBRARY_IMPL(keras_opt, CUDA, library) {
  library.impl("measure", TORCH_BOX(&measure<OnCuda>));
  library.impl("update", TORCH_BOX(&update<OnCuda>));
}
