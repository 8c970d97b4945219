#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>

#include "device.h"

namespace eager_iree::accelerator {
namespace {

// A seed, and how many numbers have been drawn since. `accelerator/random.py` turns the two into numbers.
class CounterGenerator : public c10::GeneratorImpl {
 public:
  explicit CounterGenerator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(kType, index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

 private:
  CounterGenerator* clone_impl() const override {
    auto* twin = new CounterGenerator(device_.index());
    twin->state_ = state_;
    return twin;
  }

  struct State {
    uint64_t seed, offset;
  } state_{c10::default_rng_seed_val, 0};
};

struct Entry {
  py::object device;
  at::Generator generator;
};
// PyTorch reads these without the GIL, so an entry is complete before the count includes it.
std::array<Entry*, kMaxDevices> entries;
std::atomic<c10::DeviceIndex> count = 0;
thread_local c10::DeviceIndex current = 0;

void synchronize() {
  HoldGil gil;
  callbacks().synchronize();
}

// All work runs in the order of its calls, so there is one stream, and nothing ever has to wait for an event.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return count; }
  c10::Device getDevice() const override { return {kType, current}; }
  void setDevice(c10::Device device) const override { current = checked_index(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current, checked_index(device.index()))};
  }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(); }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {kType, checked_index(device.index())});
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  bool queryStream(const c10::Stream&) const override { return synchronize(), true; }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag flag) const override {
    if (flag == c10::EventFlag::BACKEND_DEFAULT) synchronize();  // It is for timing.
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  void synchronizeEvent(void*) const override { synchronize(); }
  bool queryEvent(void*) const override { return synchronize(), true; }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return count; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(c10::DeviceIndex index) const override { current = checked_index(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current, checked_index(index));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<CounterGenerator>(checked_index(index));
  }
  at::Device getDeviceFromPtr(void* address) const override {
    return {kType, address ? place_of(address).index : current};
  }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override { resize(storage, nbytes); }
};

}  // namespace

Callbacks& callbacks() {
  static auto* instance = new Callbacks;
  return *instance;
}

void register_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::registerDeviceGuard(kType, new Guard);
}

c10::DeviceIndex add_device(py::object device) {
  const c10::DeviceIndex index = count;
  TORCH_CHECK(index < kMaxDevices, "PyTorch allows at most ", kMaxDevices, " devices of one type");
  entries[index] = new Entry{std::move(device), at::make_generator<CounterGenerator>(index)};
  ++count;
  return index;
}

c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  TORCH_CHECK(index < count, "there is no device iree:", int{index}, ", as eager_iree.device() has given out only ",
              int{count});
  return index < 0 ? current : index;
}

PyObject* device_at(c10::DeviceIndex index) { return entries[checked_index(index)]->device.ptr(); }

const at::Generator& default_generator(c10::DeviceIndex index) { return entries[checked_index(index)]->generator; }

}  // namespace eager_iree::accelerator
