#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ko::cuda {
namespace {

Driver open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("NVIDIA's driver, libcuda.so.1, was not found");
  const auto find = [&](const char* name) {
    if (void* function = dlsym(library, name)) return function;
    throw std::runtime_error(std::string("NVIDIA's driver lacks ") + name);
  };
  Driver opened;
#define KO_FIND(name, ...) opened.name = reinterpret_cast<decltype(opened.name)>(find(#name));
  KO_DRIVER_FUNCTIONS(KO_FIND)
#undef KO_FIND
  return opened;
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check(int status) {
  if (status == 0) return;
  const char* name = nullptr;
  driver().cuGetErrorName(status, &name);
  throw std::runtime_error("the driver reports " +
                           (name ? name : "error " + std::to_string(status)));
}

// torch's default stream is null and so names no context, and a new thread has no current context.
// Use the device's primary context then, as torch does.
StreamContext::StreamContext(Handle stream, int device_of_default_stream) {
  Handle context;
  if (reinterpret_cast<uintptr_t>(stream) > kLastDefaultStream) {
    check(driver().cuStreamGetCtx(stream, &context));
  } else {
    check(driver().cuDevicePrimaryCtxRetain(&context, device_of_default_stream));
    retained_device_ = device_of_default_stream;
  }
  check(driver().cuCtxPushCurrent_v2(context));
}

StreamContext::~StreamContext() {
  Handle context;
  driver().cuCtxPopCurrent_v2(&context);
  if (retained_device_ >= 0) driver().cuDevicePrimaryCtxRelease_v2(retained_device_);
}

int StreamContext::device() const {
  int device;
  check(driver().cuCtxGetDevice(&device));
  return device;
}

}  // namespace ko::cuda
