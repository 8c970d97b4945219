#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"
#include "pool.h"

namespace eager_iree::accelerator {
namespace {

// A storage may have no memory yet, so its address is only a name: libraries compare addresses to find tied weights.
// No address is given out twice, and none is valid on the host.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 60, kAddressStep = 512;

struct Usage {
  c10::CachingAllocator::Stat count, bytes;
};
std::array<Usage, kMaxDevices> usage;

// What a PyTorch storage owns. All of them are in one list, newest first, which the GIL guards.
struct Holding {
  py::object storage;
  uintptr_t address;
  size_t nbytes;
  c10::DeviceIndex index;
  Holding *newer, *older;
};
Holding* newest = nullptr;

void let_go(void* context) {
  if (!Py_IsInitialized()) return;
  HoldGil gil;
  auto* holding = static_cast<Holding*>(context);
  (holding->newer ? holding->newer->older : newest) = holding->older;
  if (holding->older) holding->older->newer = holding->newer;
  usage[holding->index].count.decrease(1);
  usage[holding->index].bytes.decrease(holding->nbytes);
  delete holding;
}

c10::DataPtr hold(PyObject* storage, size_t nbytes, c10::DeviceIndex index) {
  static uintptr_t next_address = kFirstAddress;
  const uintptr_t address = std::exchange(next_address, next_address + (nbytes / kAddressStep + 1) * kAddressStep);
  newest = new Holding{py::reinterpret_borrow<py::object>(storage), address, nbytes, index, nullptr, newest};
  if (newest->older) newest->older->newer = newest;
  usage[index].count.increase(1);
  usage[index].bytes.increase(nbytes);
  return {nbytes ? reinterpret_cast<void*>(address) : nullptr, newest, &let_go, c10::Device(kType, index)};
}

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    HoldGil gil;
    const c10::DeviceIndex index = checked_index(-1);
    return hold(callbacks().allocate(py::handle(device_at(index)), nbytes).ptr(), nbytes, index);
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the memory of an iree device cannot be copied by its address");
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    HoldGil gil;
    callbacks().synchronize();
    pool().trim(0);
  }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    HoldGil gil;
    const Usage& used = usage[checked_index(index)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = stats.segment[0] = used.count;
    stats.allocated_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] = stats.reserved_bytes[0] = used.bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    reset(index, &c10::CachingAllocator::Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex index) override { reset(index, &c10::CachingAllocator::Stat::reset_peak); }

  static void reset(c10::DeviceIndex index, void (c10::CachingAllocator::Stat::*how)()) {
    HoldGil gil;
    Usage& used = usage[checked_index(index)];
    (used.count.*how)();
    (used.bytes.*how)();
  }
};

DeviceAllocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

// Transfers are no quicker from it. It is ordinary memory that `is_pinned` knows.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* address = c10::alloc_cpu(std::max<size_t>(nbytes, 1));
    std::lock_guard lock(mutex);
    sizes[static_cast<const char*>(address)] = std::max<size_t>(nbytes, 1);
    return {address, address, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* into, const void* from, size_t nbytes) const override { std::memcpy(into, from, nbytes); }

  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }
  static void release(void* address) {
    std::lock_guard lock(instance().mutex);
    instance().sizes.erase(static_cast<const char*>(address));
    c10::free_cpu(address);
  }

  std::mutex mutex;
  std::map<const char*, size_t> sizes;
};

}  // namespace

void register_allocator() {
  c10::SetAllocator(kType, device_allocator());
  auto unlock = [] { PinnedAllocator::instance().mutex.unlock(); };
  // A DataLoader forks its workers while another one's thread pins batches.
  pthread_atfork([] { PinnedAllocator::instance().mutex.lock(); }, unlock, unlock);
}

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* address) {
  PinnedAllocator& pinned = PinnedAllocator::instance();
  std::lock_guard lock(pinned.mutex);
  auto block = pinned.sizes.upper_bound(static_cast<const char*>(address));
  if (block == pinned.sizes.begin()) return false;
  --block;
  return address < block->first + block->second;
}

PyObject* held_storage(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == &let_go ? static_cast<Holding*>(pointer.get_context())->storage.ptr() : nullptr;
}

Place place_of(const c10::DataPtr& pointer) {
  PyObject* storage = held_storage(pointer);
  return storage ? Place{storage, 0, pointer.device().index()} : place_of(pointer.get());
}

Place place_of(const void* address) {
  HoldGil gil;
  for (const Holding* holding = newest; holding; holding = holding->older) {
    const size_t start = reinterpret_cast<uintptr_t>(address) - holding->address;
    if (start <= holding->nbytes) return {holding->storage.ptr(), start, holding->index};
  }
  TORCH_CHECK(false, "the address ", address, " is not in the memory of an iree device");
}

// Our storage never shrinks, so a tensor that has lost its memory still cannot reach another's.
void resize(const c10::Storage& storage, size_t nbytes) {
  HoldGil gil;
  PyObject* held = held_storage(storage.data_ptr());
  TORCH_CHECK(held && storage.resizable(), "Trying to resize storage that is not resizable");
  callbacks().grow(py::handle(held), nbytes);
  const c10::DeviceIndex index = storage.device().index();
  const auto kept = py::reinterpret_borrow<py::object>(held);
  storage.set_data_ptr_noswap({nullptr, storage.device()});
  storage.set_data_ptr_noswap(hold(held, nbytes, index));
  storage.set_nbytes(nbytes);
}

at::Tensor make_tensor(PyObject* storage, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset,
                       c10::ScalarType dtype, c10::DeviceIndex index) {
  const size_t nbytes = PyLong_AsSize_t(package().storage.nbytes.get(storage));
  c10::Storage holder(c10::Storage::use_byte_size_t(), nbytes, hold(storage, nbytes, index), device_allocator(),
                      /*resizable=*/true);
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      std::move(holder), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  impl->set_sizes_and_strides(sizes, strides, offset);
  return at::Tensor(std::move(impl));
}

}  // namespace eager_iree::accelerator
