// Copies between plain tensors and the CPU device's memory.
#pragma once

#include "tensor.h"

namespace eager_iree {

// Whether the core may move a device's data itself. It may not if a backend has its own way of doing that.
bool is_direct(PyObject* device);

// A `Storage` with the stretch of memory that a plain tensor covers; null if there is no room.
py::object upload(const c10::TensorImpl& plain, PyObject* device);

// Copies out the stretch that one of our tensors covers, once all earlier work on it is done. False if only Python
// can do that work.
bool download(const c10::TensorImpl& tensor, void* into);

}  // namespace eager_iree
