// Stands in for libcuda.so.1. It aborts on a call that the real driver would refuse or misread.
//
// An "image" is the listing of a module's PTX, for machine.h.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "../../cuda/driver.h"
#include "stand_in.h"

simulated::Settings simulated_settings;

namespace simulated {
namespace {

enum Status {
  kSuccess = 0,
  kNoDevice = 100,
  kNoBinary = 209,
  kNotFound = 500,
  kLaunchFailed = 719
};

bool is_initialized;
Context contexts[3] = {{0, 0}, {1, 0}, {2, 0}};
Stream streams[3] = {{&contexts[0], {}}, {&contexts[1], {}}, {&contexts[2], {}}};
thread_local std::vector<Context*> current;

void require(bool holds, const char* problem) {
  if (!holds) fail(problem);
}

void require_device(int device) {
  require(is_initialized && device >= 0 && device < simulated_settings.devices, "no such device");
}

Stream& checked(void* stream) {
  require(stream == (simulated_settings.uses_default_stream ? nullptr : &lent_stream()),
          "work was put on another stream than the framework's");
  require(has_current_context() && current.back() == lent_stream().context,
          "the current context is not that of the stream's device");
  return lent_stream();
}

struct Loaded {
  const Kernel* kernel;
  bool is_on_device[3] = {};
};

}  // namespace

Stream& lent_stream() { return streams[simulated_settings.device]; }
bool has_current_context() { return !current.empty(); }

extern "C" {

int cuDriverGetVersion(int* version) {
  return *version = simulated_settings.driver_version, kSuccess;
}

int cuGetErrorName(int error, const char** name) {
  *name = error == kNoDevice   ? "CUDA_ERROR_NO_DEVICE"
          : error == kNoBinary ? "CUDA_ERROR_NO_BINARY_FOR_GPU"
          : error == kNotFound ? "CUDA_ERROR_NOT_FOUND"
                               : "CUDA_ERROR_LAUNCH_FAILED";
  return kSuccess;
}

int cuInit(unsigned flags) {
  require(flags == 0, "cuInit takes no flags");
  is_initialized = true;
  return simulated_settings.devices ? kSuccess : kNoDevice;
}

int cuDeviceGetCount(int* count) {
  return require_device(0), *count = simulated_settings.devices, kSuccess;
}
int cuDeviceGet(int* device, int number) { return require_device(*device = number), kSuccess; }

int cuDeviceGetName(char* name, int size, int device) {
  return require_device(device), snprintf(name, size, "Stand-in"), kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  require_device(device);
  require(attribute == 75 || attribute == 76, "an unknown attribute");
  const int architecture = simulated_settings.architectures[device];
  return *value = attribute == 75 ? architecture / 10 : architecture % 10, kSuccess;
}

int cuLibraryLoadData(void** library, const char* image, void*, void*, unsigned, void*, void*,
                      unsigned) {
  require_device(0);
  auto* const kernels = new std::vector<Kernel>(read_listing(image));
  return *library = kernels, kernels->empty() ? kNoBinary : kSuccess;
}

int cuLibraryGetKernel(Loaded** loaded, const std::vector<Kernel>* library, const char* name) {
  for (const Kernel& kernel : *library) {
    if (kernel.name == name) return *loaded = new Loaded{&kernel}, kSuccess;
  }
  return kNotFound;
}

int cuKernelGetFunction(void** function, Loaded* loaded) {
  require(has_current_context(), "no current context");
  return loaded->is_on_device[current.back()->device] = true, *function = loaded, kSuccess;
}

// Pretends that the framework is using the first two devices.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return require_device(device), *flags = 0, *is_active = device < 2, kSuccess;
}

int cuStreamGetCtx(Stream* stream, Context** context) {
  require(stream == &lent_stream(), "a default stream has no context of its own");
  return *context = stream->context, kSuccess;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return require_device(device), ++(*context = &contexts[device])->retained, kSuccess;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  return require(contexts[device].retained-- > 0, "a context was released too often"), kSuccess;
}

int cuCtxPushCurrent_v2(Context* context) { return current.push_back(context), kSuccess; }

int cuCtxPopCurrent_v2(Context** context) {
  require(has_current_context(), "no context to pop");
  return *context = current.back(), current.pop_back(), kSuccess;
}

int cuCtxGetDevice(int* device) {
  require(has_current_context(), "no current context");
  return *device = current.back()->device, kSuccess;
}

int cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  require(has_current_context() && flags == ko::cuda::kPinnedForAllDevices,
          "pinned for one device");
  return *memory = memset(malloc(bytes), 0xFF, bytes), kSuccess;
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  if (simulated_settings.launch_error || simulated_settings.copy_error) return kLaunchFailed;
  return checked(stream).work.push_back([=](Order) { memcpy(to, from, bytes); }), kSuccess;
}

int cuLaunchKernel(const Loaded* loaded, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  require(blocks > 0 && blocks < 1u << 31 && threads == 256, "a grid that the kernels do not take");
  require(blocks_y * blocks_z * threads_y * threads_z == 1 && shared_bytes == 0, "an odd launch");
  const auto* marks = reinterpret_cast<const uintptr_t*>(extra);
  require(!arguments && marks[0] == 1 && marks[2] == 2 && marks[4] == 0, "a malformed `extra`");
  const size_t bytes = *static_cast<const size_t*>(extra[3]);
  require(bytes == loaded->kernel->argument_bytes,
          "an argument has another size than its kernel's");
  require(bytes <= 4096, "the arguments exceed 4 kB");
  require(loaded->is_on_device[simulated_settings.device], "a launch had to load its kernel first");
  if (simulated_settings.launch_error) return kLaunchFailed;

  const char* first = static_cast<const char*>(extra[1]);
  checked(stream).work.push_back([=, copy = std::vector<char>(first, first + bytes)](Order order) {
    run(*loaded->kernel, copy.data(), blocks, threads, order);
  });
  ++simulated_settings.launches;
  simulated_settings.threads += int64_t{blocks} * threads;
  simulated_settings.parcels += loaded->kernel->name == "ko_unpack";
  if (loaded->kernel->name == "ko_move_entries") simulated_settings.sorting_blocks = blocks;
  return kSuccess;
}

}  // extern "C"
}  // namespace simulated
