// The TensorFlow custom ops, for the CPU and for CUDA. ../tensorflow_xla compiles them under XLA.
#include <algorithm>
#include <string>
#include <vector>

#include "../core/pool.h"
#include "absl/synchronization/notification.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/platform/threadpool.h"
#include "xla/stream_executor/stream.h"

namespace {

namespace tf = tensorflow;

ko::DType dtype_of(tf::DataType type) {
  switch (type) {
    case tf::DT_BOOL: return ko::DType::kBool;
    case tf::DT_INT8: return ko::DType::kInt8;
    case tf::DT_INT16: return ko::DType::kInt16;
    case tf::DT_INT32: return ko::DType::kInt32;
    case tf::DT_INT64: return ko::DType::kInt64;
    case tf::DT_HALF: return ko::DType::kFloat16;
    case tf::DT_BFLOAT16: return ko::DType::kBfloat16;
    case tf::DT_FLOAT: return ko::DType::kFloat32;
    case tf::DT_DOUBLE: return ko::DType::kFloat64;
    default: return ko::DType::kUnsupported;
  }
}

ko::Buffer buffer_of(const tf::Tensor& tensor) {
  return {tensor.data(), tensor.NumElements(), tensor.dims() ? tensor.dim_size(0) : 1,
          dtype_of(tensor.dtype())};
}

std::vector<ko::Buffer> inputs_from(tf::OpKernelContext* context, int first) {
  std::vector<ko::Buffer> buffers;
  buffers.reserve(context->num_inputs() - first);
  for (int i = first; i < context->num_inputs(); ++i) {
    buffers.push_back(buffer_of(context->input(i)));
  }
  return buffers;
}

struct Pool {
  explicit Pool(tf::OpKernelContext* context)
      : cpu(context->device()->tensorflow_cpu_worker_threads()) {}

  int64_t threads() const { return cpu->num_threads; }
  template <class Closure>
  void schedule(Closure closure) {
    cpu->workers->Schedule(std::move(closure));
  }

  const tf::DeviceBase::CpuWorkerThreads* cpu;
};

absl::Status status_of(const char* error) {
  return error ? absl::InvalidArgumentError(error) : absl::OkStatus();
}

// Lends the core what the op's device has: threads, or a stream and scratch memory.
class Lender {
 public:
  explicit Lender(tf::OpKernelContext* context) : context_(context), pool_(context) {}

  ko::Executor executor() {
    if (!context_->device()->tensorflow_accelerator_device_info()) {
      return ko::queueing_executor(pool_);
    }
    void* stream = context_->op_device_context()->stream()->platform_specific_handle().stream;
    return {this, nullptr, allocate, stream};
  }

 private:
  // TensorFlow reuses memory in the order of its one compute stream, so the scratch may be
  // released as soon as the work is queued.
  static void* allocate(void* self, int64_t bytes) {
    Lender& lender = *static_cast<Lender*>(self);
    tf::Tensor& scratch = lender.scratch_.emplace_back();
    const tf::TensorShape shape({std::max<int64_t>(bytes, 1)});
    const bool has_room = lender.context_->allocate_temp(tf::DT_INT8, shape, &scratch).ok();
    return has_room ? scratch.data() : nullptr;
  }

  tf::OpKernelContext* context_;
  Pool pool_;
  std::vector<tf::Tensor> scratch_;
};

// On a GPU this returns once the copy is queued on the compute stream.
absl::Status copy(tf::OpKernelContext* context, const tf::Tensor& from, tf::Tensor* to) {
  if (from.NumElements() == 0) return absl::OkStatus();
  absl::Status status;
  absl::Notification is_done;
  context->device()->CopyTensorInSameDevice(&from, to, context->op_device_context(),
                                            [&](const absl::Status& outcome) {
                                              status = outcome;
                                              is_done.Notify();
                                            });
  is_done.WaitForNotification();
  return status;
}

absl::Status find_variable(tf::OpKernelContext* context, int input,
                           tf::core::RefCountPtr<tf::Var>& variable) {
  const auto& handle = context->input(input).flat<tf::ResourceHandle>();
  if (handle.size() != 1) return status_of("keras_opt: a variable's handle is not a scalar.");
  return tf::LookupResource(context, handle(0), &variable);
}

// The variables of a call, locked for writing until this goes out of scope.
class LockedState {
 public:
  absl::Status acquire(tf::OpKernelContext* context, int count) {
    variables_.resize(count);
    for (int i = 0; i < count; ++i) {
      TF_RETURN_IF_ERROR(find_variable(context, i, variables_[i]));
    }
    // Locking in the order of addresses, as TensorFlow's own ops do, rules out a deadlock.
    std::vector<tf::mutex*> mutexes;
    for (const auto& variable : variables_) mutexes.push_back(variable->mu());
    std::sort(mutexes.begin(), mutexes.end());
    if (std::adjacent_find(mutexes.begin(), mutexes.end()) != mutexes.end()) {
      return status_of("keras_opt: a variable is listed twice.");
    }
    locks_.reserve(count);
    for (tf::mutex* mutex : mutexes) locks_.emplace_back(*mutex);
    for (const auto& variable : variables_) TF_RETURN_IF_ERROR(take(context, *variable->tensor()));
    return absl::OkStatus();
  }

  ko::Span<ko::Buffer> span() const { return ko::span_of(buffers_); }

 private:
  // A read of a variable shares its buffer, so a shared buffer is copied before it is updated.
  absl::Status take(tf::OpKernelContext* context, tf::Tensor& tensor) {
    if (!tensor.IsInitialized()) return status_of("keras_opt: a variable is not initialized.");
    if (tensor.NumElements() && !tensor.RefCountIsOne()) {
      tf::Tensor own;
      TF_RETURN_IF_ERROR(context->allocate_temp(tensor.dtype(), tensor.shape(), &own));
      TF_RETURN_IF_ERROR(copy(context, tensor, &own));
      tensor = own;
    }
    buffers_.push_back(buffer_of(tensor));
    return absl::OkStatus();
  }

  std::vector<tf::core::RefCountPtr<tf::Var>> variables_;
  std::vector<tf::mutex_lock> locks_;
  std::vector<ko::Buffer> buffers_;
};

// The program comes as the bytes of its doubles, since a list of floats would hold only float32.
class ProgramOp : public tf::OpKernel {
 public:
  explicit ProgramOp(tf::OpKernelConstruction* context, int host_inputs = 0) : OpKernel(context) {
    std::string bytes;
    OP_REQUIRES_OK(context, context->GetAttr("program", &bytes));
    program_.resize(bytes.size() / sizeof(double));
    bytes.copy(reinterpret_cast<char*>(program_.data()), program_.size() * sizeof(double));
    // TensorFlow keeps many int32 tensors on the host, but copies them to the device unless a
    // kernel asks for host memory. Check that it does, because a GPU must never get a host pointer.
    if (context->device_type() == tf::DeviceType(tf::DEVICE_CPU)) return;
    for (int i = 0; i < num_inputs(); ++i) {
      OP_REQUIRES(context,
                  i < host_inputs || input_type(i) == tf::DT_RESOURCE ||
                      input_memory_types()[i] == tf::DEVICE_MEMORY,
                  status_of("keras_opt: an input of a GPU kernel is in host memory."));
    }
  }

 protected:
  ko::Span<double> program() const { return ko::span_of(program_); }

 private:
  std::vector<double> program_;
};

class MeasureOp : public ProgramOp {
 public:
  explicit MeasureOp(tf::OpKernelConstruction* context) : ProgramOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("count", &count_));
  }

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* result;
    OP_REQUIRES_OK(context, context->allocate_output(0, {2, count_}, &result));
    Lender lender(context);
    OP_REQUIRES_OK(context, status_of(ko_measure(program(), ko::span_of(inputs_from(context, 0)),
                                                 buffer_of(*result), lender.executor())));
  }

 private:
  int64_t count_;
};

class UpdateOp : public ProgramOp {
 public:
  explicit UpdateOp(tf::OpKernelConstruction* context) : ProgramOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("rule", &rule_));
    OP_REQUIRES_OK(context, context->GetAttr("N", &count_));
  }

  void Compute(tf::OpKernelContext* context) override {
    LockedState state;
    OP_REQUIRES_OK(context, state.acquire(context, count_));
    Lender lender(context);
    OP_REQUIRES_OK(context, status_of(ko_update(rule_.c_str(), program(), state.span(),
                                                ko::span_of(inputs_from(context, count_)),
                                                lender.executor())));
  }

 private:
  std::string rule_;
  int count_;
};

// The same update, but from input values to output values, for stateless steps and for XLA.
class UpdatedOp : public ProgramOp {
 public:
  explicit UpdatedOp(tf::OpKernelConstruction* context) : ProgramOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("rule", &rule_));
  }

  void Compute(tf::OpKernelContext* context) override {
    std::vector<ko::Buffer> state;
    for (int i = 0; i < num_outputs(); ++i) {
      const tf::Tensor& old = context->input(i);
      tf::Tensor* result;
      int forwarded = -1;
      OP_REQUIRES_OK(context, context->forward_input_or_allocate_output({i}, i, old.shape(),
                                                                        &result, &forwarded));
      if (forwarded < 0) OP_REQUIRES_OK(context, copy(context, old, result));
      state.push_back(buffer_of(*result));
    }
    Lender lender(context);
    OP_REQUIRES_OK(context, status_of(ko_update(rule_.c_str(), program(), ko::span_of(state),
                                                ko::span_of(inputs_from(context, num_outputs())),
                                                lender.executor())));
  }

 private:
  std::string rule_;
};

// The op takes the tables as variables, not as tensors. Once a variable has been gathered from,
// TensorFlow copies it on every read.
class LookupOp : public ProgramOp {
 public:
  explicit LookupOp(tf::OpKernelConstruction* context) : ProgramOp(context, 1) {
    OP_REQUIRES_OK(context, context->GetAttr("N", &count_));
  }

  void Compute(tf::OpKernelContext* context) override {
    const auto& sizes = context->input(0).flat<int32_t>();
    OP_REQUIRES(context, sizes.size() == num_outputs(),
                status_of("keras_opt: a lookup needs one size for each result."));
    std::vector<ko::Buffer> results;
    for (int i = 0; i < num_outputs(); ++i) {
      tf::Tensor* result;
      OP_REQUIRES(context, sizes(i) >= 0, status_of("keras_opt: a result is too large."));
      OP_REQUIRES_OK(context, context->allocate_output(i, {sizes(i)}, &result));
      results.push_back(buffer_of(*result));
    }
    std::vector<tf::Tensor> tables;  // holding these makes a concurrent update copy the table
    std::vector<ko::Buffer> inputs = inputs_from(context, 1);
    for (int i = 0; i < count_; ++i) {
      tf::core::RefCountPtr<tf::Var> variable;
      OP_REQUIRES_OK(context, find_variable(context, 1 + i, variable));
      const tf::tf_shared_lock lock(*variable->mu());
      inputs[i] = buffer_of(tables.emplace_back(*variable->tensor()));
    }
    Lender lender(context);
    OP_REQUIRES_OK(context, status_of(ko_update("lookup", program(), ko::span_of(results),
                                                ko::span_of(inputs), lender.executor())));
  }

 private:
  int count_;
};

}  // namespace

REGISTER_OP("KerasOptLookup")
    .Input("sizes: int32")
    .Input("tables: N * resource")
    .Input("inputs: T")
    .Output("results: S")
    .Attr("program: string")
    .Attr("N: int")
    .Attr("T: list(type)")
    .Attr("S: list(type)")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      const auto vector = context->Vector(context->UnknownDim());
      for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, vector);
      return absl::OkStatus();
    });

REGISTER_OP("KerasOptMeasure")
    .Input("inputs: T")
    .Output("result: dtype")
    .Attr("program: string")
    .Attr("count: int >= 0")
    .Attr("dtype: {float, double}")
    .Attr("T: list(type)")
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      int64_t count;
      TF_RETURN_IF_ERROR(context->GetAttr("count", &count));
      context->set_output(0, context->Matrix(2, count));
      return absl::OkStatus();
    });

REGISTER_OP("KerasOptUpdate")
    .Input("state: N * resource")
    .Input("inputs: T")
    .Attr("rule: string")
    .Attr("program: string")
    .Attr("N: int")
    .Attr("T: list(type)")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

REGISTER_OP("KerasOptUpdated")
    .Input("state: S")
    .Input("inputs: T")
    .Output("results: S")
    .Attr("rule: string")
    .Attr("program: string")
    .Attr("S: list(type)")
    .Attr("T: list(type)")
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->input(i));
      return absl::OkStatus();
    });

REGISTER_KERNEL_BUILDER(Name("KerasOptLookup").Device(tf::DEVICE_CPU), LookupOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptMeasure").Device(tf::DEVICE_CPU), MeasureOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptUpdate").Device(tf::DEVICE_CPU), UpdateOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptUpdated").Device(tf::DEVICE_CPU), UpdatedOp);

REGISTER_KERNEL_BUILDER(
    Name("KerasOptLookup").Device(tf::DEVICE_GPU).HostMemory("sizes").HostMemory("tables"),
    LookupOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptMeasure").Device(tf::DEVICE_GPU), MeasureOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptUpdate").Device(tf::DEVICE_GPU).HostMemory("state"),
                        UpdateOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptUpdated").Device(tf::DEVICE_GPU), UpdatedOp);
