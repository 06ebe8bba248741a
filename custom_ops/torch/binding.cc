// The torch extension, on the stable ABI: one build serves torch 2.10 and later.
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

// The buffers of a tensor list. A strided tensor is stood in for by a contiguous copy.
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

void check(const char* error) {
  if (error) throw std::invalid_argument(error);
}

Tensor measure(std::vector<double> program, std::vector<Tensor> inputs, int64_t count,
               bool in_float64) {
  const Tensor result = torch::stable::new_empty(
      inputs.at(0), {2, count}, in_float64 ? ScalarType::Double : ScalarType::Float);
  check(ko_measure(ko::span_of(program), Buffers(inputs).span(), buffer_of(result),
                   {nullptr, parallel_for}));
  return result;
}

void update(std::string rule, std::vector<double> program, std::vector<Tensor> state,
            std::vector<Tensor> inputs) {
  Buffers written(state);
  check(ko_update(rule.c_str(), ko::span_of(program), written.span(), Buffers(inputs).span(),
                  {nullptr, parallel_for}));
  written.write_back();
}

}  // namespace

STABLE_TORCH_LIBRARY(keras_opt, library) {
  library.def("measure(float[] program, Tensor[] inputs, int count, bool in_float64) -> Tensor");
  library.def("update(str rule, float[] program, Tensor(a!)[] state, Tensor[] inputs) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(keras_opt, CPU, library) {
  library.impl("measure", TORCH_BOX(&measure));
  library.impl("update", TORCH_BOX(&update));
}
