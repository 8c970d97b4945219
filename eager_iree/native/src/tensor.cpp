#include "tensor.h"

#include <ATen/core/Tensor.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "device.h"

namespace eager_iree {
namespace {

using c10::DispatchKey;
using ImplPointer = c10::intrusive_ptr<c10::TensorImpl>;

void drop_storage(void* storage) {
  if (!Py_IsInitialized()) return;
  HoldGil gil;
  Py_DECREF(static_cast<PyObject*>(storage));
}

// Gives a new tensor its Python object, without which it would reach Python as a plain tensor.
at::Tensor dress(ImplPointer impl) {
  impl->set_python_dispatch(true);
  at::Tensor tensor(std::move(impl));
  owned(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(package().tensor_type.ptr())));
  return tensor;
}

// Autograd detaches each output that it saves. For any other tensor with the Python key, that calls Python.
class DeviceTensorImpl : public c10::TensorImpl {
 public:
  using TensorImpl::TensorImpl;

  ImplPointer shallow_copy_and_detach(const c10::VariableVersion& version, bool allow_change) const override {
    return shallow_copy_and_detach(c10::VariableVersion(version), allow_change);
  }

  ImplPointer shallow_copy_and_detach(c10::VariableVersion&& version, bool allow_change) const override {
    if (c10::impl::TorchDispatchModeTLS::stack_len() || c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python)) {
      return TensorImpl::shallow_copy_and_detach(std::move(version), allow_change);
    }
    auto twin = c10::make_intrusive<DeviceTensorImpl>(VIEW, c10::Storage(storage_), key_set_, data_type_);
    copy_tensor_metadata(this, twin.get(), std::move(version), allow_change);
    HoldGil gil;
    package().counters.add(package().counters.ops, 1);
    return dress(std::move(twin)).unsafeReleaseIntrusivePtr();
  }
};

size_t size_of(PyObject* storage) { return PyLong_AsSize_t(package().storage.nbytes.get(storage)); }

}  // namespace

PyObject* storage_of(const c10::TensorImpl& tensor) {
  if (!tensor.has_storage()) return nullptr;
  const c10::DataPtr& pointer = tensor.unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return pointer.get_deleter() == &drop_storage ? static_cast<PyObject*>(pointer.get_context())
                                                : accelerator::held_storage(pointer);
}

PyObject* own_storage(const c10::TensorImpl& tensor) {
  if (!tensor.is_python_dispatch()) return tensor.is_cpu() ? nullptr : storage_of(tensor);
  PyObject* object = tensor.pyobj_slot()->load_pyobj();
  return object && py::type::handle_of(object).is(package().tensor_type) ? storage_of(tensor) : nullptr;
}

at::Tensor make_tensor(PyObject* storage, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset,
                       c10::ScalarType dtype) {
  c10::DataPtr pointer(nullptr, Py_NewRef(storage), &drop_storage, c10::Device(c10::kCPU));
  c10::Storage holder(c10::Storage::use_byte_size_t(), size_of(storage), std::move(pointer));
  holder.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
  auto impl = c10::make_intrusive<DeviceTensorImpl>(std::move(holder), c10::DispatchKeySet(DispatchKey::CPU),
                                                    c10::scalarTypeToTypeMeta(dtype));
  impl->set_sizes_and_strides(sizes, strides, offset);
  return dress(std::move(impl));
}

at::Tensor adopt_view(const c10::TensorImpl& view) {
  auto impl = c10::make_intrusive<DeviceTensorImpl>(c10::TensorImpl::VIEW, c10::Storage(view.unsafe_storage()),
                                                    view.key_set(), view.dtype());
  impl->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
  return dress(std::move(impl));
}

void refresh_size(const c10::TensorImpl& tensor, PyObject* storage) {
  const size_t bytes = span_bytes(tensor), reach = bytes ? tensor.storage_offset() * tensor.itemsize() + bytes : 0;
  tensor.unsafe_storage().unsafeGetStorageImpl()->set_nbytes(std::max(size_of(storage), reach));
}

void speed_up_attributes(PyObject* tensor_type) {
  reinterpret_cast<PyTypeObject*>(tensor_type)->tp_getattr = [](PyObject* tensor, char* name) {
    static PyObject* usual = PyUnicode_InternFromString("__torch_function__");
    if (!std::strcmp(name, "__torch_function__")) return PyObject_GetAttr(tensor, usual);
    const auto text = py::reinterpret_steal<py::object>(PyUnicode_FromString(name));
    return text ? PyObject_GetAttr(tensor, text.ptr()) : nullptr;
  };
}

bool is_plain(const c10::TensorImpl& tensor) {
  static const c10::DispatchKeySet usual{DispatchKey::CPU, DispatchKey::ADInplaceOrView, DispatchKey::AutogradCPU,
                                         DispatchKey::AutocastCPU};
  if ((tensor.key_set() | usual) != usual || !tensor.has_storage() || storage_of(tensor)) return false;
  const size_t bytes = span_bytes(tensor);
  const c10::Storage& storage = tensor.unsafe_storage();
  return !bytes || (storage.data() && tensor.storage_offset() * tensor.itemsize() + bytes <= storage.nbytes());
}

size_t span_bytes(const c10::TensorImpl& tensor) {
  if (!tensor.numel()) return 0;
  size_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) span += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  return span * tensor.itemsize();
}

}  // namespace eager_iree
