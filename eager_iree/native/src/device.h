// PyTorch's device type `iree`. `accelerator/__init__.py` describes its design.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/TensorImpl.h>

#include <vector>

#include "python.h"

namespace at {
class Tensor;
struct Generator;
}  // namespace at
namespace c10 {
class OperatorHandle;
struct IValue;
}  // namespace c10

namespace eager_iree::accelerator {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 127;

// What Python has given. It is never destroyed, and the GIL guards it.
struct Callbacks {
  py::object way_of, allocate, grow, synchronize;
};
Callbacks& callbacks();

// device_hooks.cpp: the devices, their one stream and their generators.
void register_hooks();
c10::DeviceIndex add_device(py::object device);
// The package's `Device` with this index, or the thread's current one for -1. Raises if there is none.
PyObject* device_at(c10::DeviceIndex index);
c10::DeviceIndex checked_index(c10::DeviceIndex index);
const at::Generator& default_generator(c10::DeviceIndex index);

// device_memory.cpp: PyTorch's storages, each of which holds one of the package's.
void register_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
// Null unless the pointer is one that this file made.
PyObject* held_storage(const c10::DataPtr& pointer);
struct Place {
  PyObject* storage;
  size_t start;
  c10::DeviceIndex index;
};
// What an address points into. PyTorch makes tensors from bare addresses when it pickles or slices a storage.
Place place_of(const c10::DataPtr& pointer);
Place place_of(const void* address);
void resize(const c10::Storage& storage, size_t nbytes);
at::Tensor make_tensor(PyObject* storage, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset,
                       c10::ScalarType dtype, c10::DeviceIndex index);

// device_ops.cpp: the kernels.
// How an op runs, which Python is asked on its first call.
enum class Way {
  // By its plan, or else by a Python function.
  kPlanned,
  // By PyTorch's CPU kernel, which touches no memory.
  kCpuKernel,
  // As PyTorch defines it for all devices, in terms of other ops.
  kDefinition,
};
void register_kernels();

// device_module.cpp: what Python can ask, and calls into Python.
void bind(py::module_& module);
// Replaces the op's arguments on the stack with the results of `function(args, kwargs)`.
void call_python(py::handle function, const c10::OperatorHandle& op, std::vector<c10::IValue>& stack);

}  // namespace eager_iree::accelerator
