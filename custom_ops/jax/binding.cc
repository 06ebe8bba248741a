// The XLA FFI handlers, for the CPU and for CUDA.
#include <string>
#include <string_view>
#include <vector>

#include "../core/pool.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

ko::DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::PRED: return ko::DType::kBool;
    case ffi::DataType::S8: return ko::DType::kInt8;
    case ffi::DataType::S16: return ko::DType::kInt16;
    case ffi::DataType::S32: return ko::DType::kInt32;
    case ffi::DataType::S64: return ko::DType::kInt64;
    case ffi::DataType::F16: return ko::DType::kFloat16;
    case ffi::DataType::BF16: return ko::DType::kBfloat16;
    case ffi::DataType::F32: return ko::DType::kFloat32;
    case ffi::DataType::F64: return ko::DType::kFloat64;
    default: return ko::DType::kUnsupported;
  }
}

ko::Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(), static_cast<int64_t>(buffer.element_count()),
          shape.size() ? shape[0] : 1, dtype_of(buffer.element_type())};
}

std::vector<ko::Buffer> buffers_of(const ffi::RemainingArgs& arguments) {
  std::vector<ko::Buffer> buffers(arguments.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    // An argument that is not a buffer leaves an empty Buffer here, which the core refuses.
    if (auto buffer = arguments.get<ffi::AnyBuffer>(i)) buffers[i] = buffer_of(*buffer);
  }
  return buffers;
}

struct Pool {
  ffi::ThreadPool pool;

  int64_t threads() const { return pool.num_threads(); }
  template <class Closure>
  void schedule(Closure closure) {
    pool.Schedule(std::move(closure));
  }
};

ko::Span<double> span_of(ffi::Span<const double> program) {
  return {program.begin(), static_cast<int64_t>(program.size())};
}

ffi::Error status_of(const char* error) {
  return error ? ffi::Error::InvalidArgument(error) : ffi::Error::Success();
}

// XLA frees the scratch memory when the handler returns. That is safe, because it reuses the memory
// only for work that comes later on the stream.
ko::Executor cuda_executor(void* stream, ffi::ScratchAllocator& scratch) {
  const auto allocate = [](void* context, int64_t bytes) {
    return static_cast<ffi::ScratchAllocator*>(context)->Allocate(bytes, 16).value_or(nullptr);
  };
  return {&scratch, nullptr, allocate, stream};
}

ffi::Error measure(ko::Executor executor, ffi::Span<const double> program,
                   ffi::RemainingArgs inputs, ffi::Result<ffi::AnyBuffer> result) {
  return status_of(
      ko_measure(span_of(program), ko::span_of(buffers_of(inputs)), buffer_of(*result), executor));
}

// The first arguments are the state, and each shares its memory with one result.
ffi::Error update(ko::Executor executor, std::string_view rule, ffi::Span<const double> program,
                  ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  const std::vector<ko::Buffer> buffers = buffers_of(arguments);
  const int64_t count = results.size(), inputs = buffers.size() - count;
  if (inputs < 0) return status_of("keras_opt: there are more results than arguments.");
  for (int64_t i = 0; i < count; ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result || (buffers[i].size && (*result)->untyped_data() != buffers[i].data)) {
      return status_of("keras_opt: a result does not alias its argument.");
    }
  }
  return status_of(ko_update(std::string(rule).c_str(), span_of(program), {buffers.data(), count},
                             {buffers.data() + count, inputs}, executor));
}

ffi::Error look_up(ko::Executor executor, ffi::Span<const double> program,
                   ffi::RemainingArgs inputs, ffi::RemainingRets results) {
  std::vector<ko::Buffer> buffers(results.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (auto result = results.get<ffi::AnyBuffer>(i)) buffers[i] = buffer_of(**result);
  }
  return status_of(ko_update("lookup", span_of(program), ko::span_of(buffers),
                             ko::span_of(buffers_of(inputs)), executor));
}

ffi::Error look_up_on_cpu(ffi::ThreadPool threads, ffi::Span<const double> program,
                          ffi::RemainingArgs inputs, ffi::RemainingRets results) {
  Pool pool{threads};
  return look_up(ko::queueing_executor(pool), program, inputs, results);
}

ffi::Error look_up_on_cuda(void* stream, ffi::ScratchAllocator scratch,
                           ffi::Span<const double> program, ffi::RemainingArgs inputs,
                           ffi::RemainingRets results) {
  return look_up(cuda_executor(stream, scratch), program, inputs, results);
}

ffi::Error measure_on_cpu(ffi::ThreadPool threads, ffi::Span<const double> program,
                          ffi::RemainingArgs inputs, ffi::Result<ffi::AnyBuffer> result) {
  Pool pool{threads};
  return measure(ko::queueing_executor(pool), program, inputs, result);
}

ffi::Error update_on_cpu(ffi::ThreadPool threads, std::string_view rule,
                         ffi::Span<const double> program, ffi::RemainingArgs arguments,
                         ffi::RemainingRets results) {
  Pool pool{threads};
  return update(ko::queueing_executor(pool), rule, program, arguments, results);
}

ffi::Error measure_on_cuda(void* stream, ffi::ScratchAllocator scratch,
                           ffi::Span<const double> program, ffi::RemainingArgs inputs,
                           ffi::Result<ffi::AnyBuffer> result) {
  return measure(cuda_executor(stream, scratch), program, inputs, result);
}

ffi::Error update_on_cuda(void* stream, ffi::ScratchAllocator scratch, std::string_view rule,
                          ffi::Span<const double> program, ffi::RemainingArgs arguments,
                          ffi::RemainingRets results) {
  return update(cuda_executor(stream, scratch), rule, program, arguments, results);
}

// The results alias the other arguments. The model consumes them, so that XLA does not remove the
// call as dead code.
ffi::Error check_ids_on_cpu(int64_t lookup, ffi::AnyBuffer problem, ffi::RemainingArgs,
                            ffi::RemainingRets) {
  ko_check_ids(lookup, buffer_of(problem), {});
  return ffi::Error::Success();
}

ffi::Error check_ids_on_cuda(void* stream, ffi::ScratchAllocator scratch, int64_t lookup,
                             ffi::AnyBuffer problem, ffi::RemainingArgs, ffi::RemainingRets) {
  ko_check_ids(lookup, buffer_of(problem), cuda_executor(stream, scratch));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_measure, measure_on_cpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<ffi::Span<const double>>("program")
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_update, update_on_cpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<std::string_view>("rule")
                                  .Attr<ffi::Span<const double>>("program")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_look_up, look_up_on_cpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<ffi::Span<const double>>("program")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    keras_opt_check_ids, check_ids_on_cpu,
    ffi::Ffi::Bind().Attr<int64_t>("lookup").Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets());

// Not marked as compatible with XLA's command buffers, which would replay a call after its scratch
// memory was freed.
XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_measure_cuda, measure_on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .Attr<ffi::Span<const double>>("program")
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_update_cuda, update_on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .Attr<std::string_view>("rule")
                                  .Attr<ffi::Span<const double>>("program")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_look_up_cuda, look_up_on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .Attr<ffi::Span<const double>>("program")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(keras_opt_check_ids_cuda, check_ids_on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .Attr<int64_t>("lookup")
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets());

#pragma GCC visibility pop
