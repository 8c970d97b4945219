// A libcuda.so.1 with two GPUs, whose memory is the host's and whose kernels are interpreted. It has the calls that
// IREE's driver makes. Work is done when it is queued, so streams and events have nothing to wait for.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "ptx.h"

extern "C" {
ptx::Counts stand_in_counts;
}

namespace {

enum Result {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  no_device = 100,
  invalid_device = 101,
  invalid_context = 201,
  invalid_ptx = 218,
  not_found = 500,
  launch_failed = 719,
  not_supported = 801,
};

struct Card {
  const char* name;
  int major, minor, processors;
  unsigned shared_bytes;
};

const Card& card() {
  static const Card h100{"Simulated H100", 9, 0, 132, 227 << 10}, t4{"Simulated T4", 7, 5, 40, 64 << 10};
  const char* choice = getenv("STAND_IN_CARD");
  return choice && !strcmp(choice, "t4") ? t4 : h100;
}

size_t capacity() {
  const char* mebibytes = getenv("STAND_IN_MEMORY_MIB");
  return size_t(mebibytes ? atol(mebibytes) : 4096) << 20;
}

std::recursive_mutex lock;
// IREE's threads may outlive static objects.
ptx::Allocations& allocations = *new ptx::Allocations;
// As on a GPU, a kernel's fault fails every later call.
Result fault = success;
thread_local void* contexts[64];
thread_local int context_count;

Result require_context(const char* call) {
  if (context_count && contexts[context_count - 1]) return success;
  fprintf(stderr, "CUDA stand-in: %s was called with no current context\n", call);
  ++stand_in_counts.misuses;
  return invalid_context;
}

#define ENTER()                                     \
  std::lock_guard<std::recursive_mutex> held(lock); \
  if (Result result = require_context(__func__)) return result

Result allocate(void** pointer, size_t bytes) {
  if (!bytes) return invalid_value;
  if (posix_memalign(pointer, 256, bytes)) return out_of_memory;
  if (bytes <= 16 << 20) memset(*pointer, 0xFF, bytes);
  allocations[ptx::Bits(*pointer)] = bytes;
  return success;
}

Result release(void* pointer) {
  if (!allocations.erase(ptx::Bits(pointer))) return invalid_value;
  free(pointer);
  return success;
}

template <class T>
Result fill(T* target, T value, size_t count) {
  for (size_t i = 0; i < count; ++i) target[i] = value;
  return fault;
}

Result handle(void** made) { return *made = &lock, success; }
Result nothing_to_do() { return success; }
Result unsupported() { return not_supported; }

}  // namespace

extern "C" {

Result cuInit(unsigned) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? no_device : success;
}

Result cuGetErrorName(Result error, const char** name) {
  switch (error) {
    case invalid_value:
      return *name = "CUDA_ERROR_INVALID_VALUE", success;
    case out_of_memory:
      return *name = "CUDA_ERROR_OUT_OF_MEMORY", success;
    case no_device:
      return *name = "CUDA_ERROR_NO_DEVICE", success;
    case invalid_context:
      return *name = "CUDA_ERROR_INVALID_CONTEXT", success;
    case invalid_ptx:
      return *name = "CUDA_ERROR_INVALID_PTX", success;
    case launch_failed:
      return *name = "CUDA_ERROR_LAUNCH_FAILED", success;
    case not_supported:
      return *name = "CUDA_ERROR_NOT_SUPPORTED", success;
    default:
      return *name = "CUDA_ERROR_UNKNOWN", success;
  }
}

Result cuGetErrorString(Result, const char** text) { return *text = "from the stand-in", success; }
Result cuDriverGetVersion(int* version) { return *version = 12080, success; }
Result cuDeviceGetCount(int* count) { return *count = 2, success; }
Result cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < 2 ? success : invalid_device; }
Result cuDeviceGetName(char* name, int length, int) { return snprintf(name, length, "%s", card().name), success; }
Result cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, device + 1, 16), success; }

// The numbers are those of CUdevice_attribute. Any other asks about a feature, which is present.
Result cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> values = {{1, 1024},
                                     {2, 1024},
                                     {3, 1024},
                                     {4, 64},
                                     {8, 48 << 10},
                                     {10, 32},
                                     {16, card().processors},
                                     {75, card().major},
                                     {76, card().minor},
                                     {97, card().shared_bytes}};
  return *value = values.count(attribute) ? values.at(attribute) : 1, success;
}

Result cuDevicePrimaryCtxRetain(void** context, int device) {
  static char primary[2];
  return *context = &primary[device], success;
}

Result cuCtxPushCurrent(void* context) { return contexts[context_count++] = context, success; }

Result cuCtxPopCurrent(void** context) {
  if (!context_count) return invalid_context;
  --context_count;
  if (context) *context = contexts[context_count];
  return success;
}

Result cuCtxPushCurrent_v2(void* context) { return cuCtxPushCurrent(context); }
Result cuCtxPopCurrent_v2(void** context) { return cuCtxPopCurrent(context); }
Result cuCtxSetCurrent(void* context) { return cuCtxPopCurrent(nullptr), cuCtxPushCurrent(context); }

Result cuEventCreate(void** event, unsigned) {
  ENTER();
  return handle(event);
}

Result cuStreamCreate(void** stream, unsigned) {
  ENTER();
  return handle(stream);
}

Result cuMemPoolCreate(void** pool, const void*) { return handle(pool); }
Result cuEventQuery(void*) { return fault; }
Result cuEventSynchronize(void*) { return fault; }
Result cuStreamSynchronize(void*) { return fault; }
Result cuLaunchHostFunc(void*, void (*function)(void*), void* data) { return function(data), success; }

Result cuMemAlloc(void** pointer, size_t bytes) {
  ENTER();
  if (bytes > capacity() - stand_in_counts.bytes_in_use) return out_of_memory;
  Result result = allocate(pointer, bytes);
  if (!result) stand_in_counts.bytes_in_use += bytes;
  return result;
}

Result cuMemFree(void* pointer) {
  ENTER();
  if (allocations.count(ptx::Bits(pointer))) stand_in_counts.bytes_in_use -= allocations[ptx::Bits(pointer)];
  return release(pointer);
}

Result cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  ENTER();
  return allocate(pointer, bytes);
}

Result cuMemFreeHost(void* pointer) {
  ENTER();
  return release(pointer);
}

Result cuMemAllocManaged(void** pointer, size_t bytes, unsigned) { return cuMemAlloc(pointer, bytes); }
Result cuMemAllocFromPoolAsync(void** pointer, size_t bytes, void*, void*) { return cuMemAlloc(pointer, bytes); }
Result cuMemFreeAsync(void* pointer, void*) { return cuMemFree(pointer); }
Result cuMemHostGetDevicePointer(void** device, void* host, unsigned) { return *device = host, success; }
Result cuMemsetD8Async(uint8_t* target, uint8_t value, size_t count, void*) { return fill(target, value, count); }
Result cuMemsetD16Async(uint16_t* target, uint16_t value, size_t count, void*) { return fill(target, value, count); }
Result cuMemsetD32Async(uint32_t* target, uint32_t value, size_t count, void*) { return fill(target, value, count); }

Result cuMemcpyAsync(void* target, const void* source, size_t bytes, void*) {
  ENTER();
  return memcpy(target, source, bytes), fault;
}

Result cuMemcpyHtoDAsync(void* target, const void* source, size_t bytes, void* stream) {
  return cuMemcpyAsync(target, source, bytes, stream);
}

Result cuModuleLoadDataEx(ptx::Module** module, const char* text, unsigned, void*, void*) {
  ENTER();
  try {
    const char* target = strstr(text, ".target sm_");
    if (!target || atoi(target + strlen(".target sm_")) > 10 * card().major + card().minor)
      throw ptx::Fault("the module is not for this GPU or an earlier one");
    return *module = new ptx::Module(ptx::parse(text)), success;
  } catch (const std::exception& error) {
    fprintf(stderr, "CUDA stand-in: %s\n", error.what());
    return invalid_ptx;
  }
}

Result cuModuleUnload(ptx::Module* module) {
  ENTER();
  return delete module, success;
}

Result cuModuleGetFunction(ptx::Kernel** kernel, ptx::Module* module, const char* name) {
  return module->count(name) ? (*kernel = &module->at(name), success) : not_found;
}

// IREE sets only the most dynamic shared memory that a launch may ask for.
Result cuFuncSetAttribute(ptx::Kernel* kernel, int, unsigned bytes) {
  return bytes > card().shared_bytes ? invalid_value : (kernel->allowed_shared_bytes = bytes, success);
}

Result cuLaunchKernel(ptx::Kernel* kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                      unsigned shared_bytes, void*, void** parameters, void**) {
  ENTER();
  if (fault) return fault;
  if (!gx || !gy || !gz || gy > 65535 || gz > 65535 || bx * by * bz > 1024) return invalid_value;
  if (shared_bytes > kernel->allowed_shared_bytes) return invalid_value;
  try {
    ptx::run(*kernel, {{gx, gy, gz}, {bx, by, bz}, shared_bytes, parameters}, allocations, stand_in_counts);
  } catch (const std::exception& error) {
    fprintf(stderr, "CUDA stand-in: %s\n", error.what());
    fault = launch_failed;
  }
  return success;
}

Result cuGetProcAddress(const char* name, void** function, int, uint64_t) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if ((*function = dlsym(self, name))) return success;
  *function = reinterpret_cast<void*>(unsupported);
  for (const char* idle :
       {"cuDevicePrimaryCtxRelease", "cuEventDestroy", "cuEventRecord", "cuMemPoolDestroy", "cuMemPoolSetAttribute",
        "cuMemPoolTrimTo", "cuMemPrefetchAsync", "cuStreamDestroy", "cuStreamWaitEvent"})
    if (!strcmp(name, idle)) *function = reinterpret_cast<void*>(nothing_to_do);
  return success;
}

}  // extern "C"
