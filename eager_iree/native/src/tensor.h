// The tensors that stand for device memory.
//
// They are what `torch.Tensor._make_wrapper_subclass` makes: they report the CPU, carry PyTorch's Python key, and have
// no data pointer. So code in PyTorch that would read a CPU tensor's memory takes its path for subclasses, or raises.
// Their sizes, strides and offset are PyTorch's own, and their PyTorch storage holds the package's `Storage`.
#pragma once

#include <c10/core/TensorImpl.h>

#include <vector>

#include "python.h"

namespace at {
class Tensor;
}

namespace eager_iree {

// PyTorch turns these off around `__torch_dispatch__`: they have had their turn.
constexpr c10::DispatchKeySet kAbovePython =
    c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
    (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python) |
     c10::DispatchKeySet(c10::DispatchKey::Python));

struct Layout {
  std::vector<int64_t> sizes, strides;
  c10::ScalarType dtype;
  py::object nbytes;
};

// The `Storage` of one of our tensors, or else null.
PyObject* storage_of(const c10::TensorImpl& tensor);
// The same, but null too for a subclass of our class, which may have ops of its own.
PyObject* own_storage(const c10::TensorImpl& tensor);

at::Tensor make_tensor(PyObject* storage, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset,
                       c10::ScalarType dtype);
// One of our tensors for what one of PyTorch's view kernels has made of one.
at::Tensor adopt_view(const c10::TensorImpl& view);
// Tells PyTorch's storage how large ours has become, for the checks of its view kernels.
void refresh_size(const c10::TensorImpl& tensor, PyObject* storage);

// PyTorch asks each argument of a subclass for `__torch_function__`, and would make that string anew each time.
void speed_up_attributes(PyObject* tensor_type);

// Whether it is a strided CPU tensor whose values are simply what its memory holds.
bool is_plain(const c10::TensorImpl& tensor);
// The bytes from a tensor's first element to its last.
size_t span_bytes(const c10::TensorImpl& tensor);

}  // namespace eager_iree
