// A libvulkan.so.1 that passes calls on to the real loader, and makes its device (llvmpipe) look like a graphics card:
// it has a card's heaps and limits, and divides as a card does.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace {

constexpr VkMemoryPropertyFlags on_card = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags visible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags cached = visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;

bool is_card(const char* name) {
  const char* choice = getenv("STAND_IN_CARD");
  return choice && !strcmp(choice, name);
}

VkPhysicalDeviceMemoryProperties memory() {
  const char* mebibytes = getenv("STAND_IN_MEMORY_MIB");
  const VkMemoryHeap card{VkDeviceSize(mebibytes ? atol(mebibytes) : 8192) << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT};
  const VkMemoryHeap host{VkDeviceSize(16) << 30, 0}, window{246 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT};
  if (is_card("integrated") || is_card("portable"))
    return {3, {{on_card, 0}, {on_card | visible, 0}, {on_card | cached, 0}}, 1, {card}};
  if (is_card("resizable-bar"))
    return {5, {{0, 1}, {on_card, 0}, {visible, 1}, {cached, 1}, {on_card | visible, 0}}, 2, {card, host}};
  return {5, {{0, 1}, {on_card, 0}, {visible, 1}, {cached, 1}, {on_card | visible, 2}}, 3, {card, host, window}};
}

void* real(const char* name) {
  static void* loader = dlopen(getenv("STAND_IN_VULKAN_LOADER"), RTLD_NOW | RTLD_LOCAL);
  return dlsym(loader, name);
}

#define REAL(name) reinterpret_cast<PFN_##name>(real(#name))

struct Allocation {
  uint32_t heap;
  VkDeviceSize bytes;
};

std::mutex lock;
auto& allocations = *new std::map<VkDeviceMemory, Allocation>;
VkDeviceSize used[VK_MAX_MEMORY_HEAPS];
// Of several devices, the first is too old for IREE.
VkPhysicalDevice outdated;

// Rewrites each `a / b` as `a * (1 / b)`.
std::vector<uint32_t> with_reciprocals(const uint32_t* code, size_t count) {
  enum : uint32_t { bound = 3, header = 5, type_float = 22, constant = 43, multiply = 133, divide = 136 };
  std::vector<uint32_t> result(code, code + header);
  std::map<uint32_t, uint32_t> ones;
  auto add = [&](uint32_t op, std::vector<uint32_t> words) {
    result.push_back((words.size() + 1) << 16 | op);
    result.insert(result.end(), words.begin(), words.end());
  };
  for (const uint32_t* at = code + header; at < code + count; at += *at >> 16) {
    uint32_t op = *at & 0xFFFF, type = op == divide || op == type_float ? at[1] : 0;
    if (op == divide && ones.count(type)) {
      uint32_t reciprocal = result[bound]++;
      add(divide, {type, reciprocal, ones[type], at[4]});
      add(multiply, {type, at[2], at[3], reciprocal});
      continue;
    }
    result.insert(result.end(), at, at + (*at >> 16));
    if (op == type_float && at[2] == 32) add(constant, {type, ones[type] = result[bound]++, 0x3F800000});
    if (op == type_float && at[2] == 64) add(constant, {type, ones[type] = result[bound]++, 0, 0x3FF00000});
  }
  return result;
}

PFN_vkVoidFunction own_or(const char* name, PFN_vkVoidFunction theirs) {
  static void* self = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* own = theirs ? dlsym(self, name) : nullptr;
  return own ? reinterpret_cast<PFN_vkVoidFunction>(own) : theirs;
}

}  // namespace

extern "C" {

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  return own_or(name, REAL(vkGetInstanceProcAddr)(instance, name));
}

PFN_vkVoidFunction vkGetDeviceProcAddr(VkDevice device, const char* name) {
  return own_or(name, REAL(vkGetDeviceProcAddr)(device, name));
}

// A driver such as MoltenVK is hidden from those who do not ask for it.
VkResult vkCreateInstance(const VkInstanceCreateInfo* info, const VkAllocationCallbacks* host, VkInstance* instance) {
  if (is_card("portable") && !(info->flags & VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR))
    return VK_ERROR_INCOMPATIBLE_DRIVER;
  return REAL(vkCreateInstance)(info, host, instance);
}

void vkDestroyInstance(VkInstance instance, const VkAllocationCallbacks* host) {
  REAL(vkDestroyInstance)(instance, host);
}

VkResult vkEnumeratePhysicalDevices(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  VkResult result = REAL(vkEnumeratePhysicalDevices)(instance, count, devices);
  if (devices) outdated = *count > 1 || result == VK_INCOMPLETE ? devices[0] : nullptr;
  return result;
}

void vkGetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, features);
}

void vkGetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2* found) {
  REAL(vkGetPhysicalDeviceProperties2)(device, found);
  if (device == outdated) found->properties.apiVersion = VK_API_VERSION_1_2;
  VkPhysicalDeviceLimits& limits = found->properties.limits;
  limits.maxPerStageDescriptorStorageBuffers = limits.maxDescriptorSetStorageBuffers = 1 << 20;
  limits.maxPerStageResources = 1 << 20;
  limits.minStorageBufferOffsetAlignment = 256;
}

void vkGetPhysicalDeviceMemoryProperties(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties* found) {
  *found = memory();
}

void vkGetPhysicalDeviceMemoryProperties2(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties2* found) {
  found->memoryProperties = memory();
}

void vkGetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
  REAL(vkGetBufferMemoryRequirements)(device, buffer, needs);
  needs->memoryTypeBits = (1u << memory().memoryTypeCount) - 1;
}

// llvmpipe's one type of memory serves for all.
VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks* host,
                          VkDeviceMemory* made) {
  std::lock_guard<std::mutex> held(lock);
  uint32_t heap = memory().memoryTypes[info->memoryTypeIndex].heapIndex;
  if (info->allocationSize > memory().memoryHeaps[heap].size - used[heap]) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  VkMemoryAllocateInfo request = *info;
  request.memoryTypeIndex = 0;
  VkResult result = REAL(vkAllocateMemory)(device, &request, host, made);
  if (result != VK_SUCCESS) return result;
  allocations[*made] = {heap, info->allocationSize};
  used[heap] += info->allocationSize;
  return result;
}

void vkFreeMemory(VkDevice device, VkDeviceMemory freed, const VkAllocationCallbacks* host) {
  std::lock_guard<std::mutex> held(lock);
  used[allocations[freed].heap] -= allocations[freed].bytes;
  allocations.erase(freed);
  REAL(vkFreeMemory)(device, freed, host);
}

VkResult vkCreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo* info, const VkAllocationCallbacks* host,
                              VkShaderModule* module) {
  std::vector<uint32_t> code = with_reciprocals(info->pCode, info->codeSize / sizeof(uint32_t));
  VkShaderModuleCreateInfo request = *info;
  request.pCode = code.data();
  request.codeSize = code.size() * sizeof(uint32_t);
  return REAL(vkCreateShaderModule)(device, &request, host, module);
}

}  // extern "C"
