#include "transfer.h"

#include <cstring>

#include "pool.h"
#include "region.h"

namespace eager_iree {

bool is_direct(PyObject* device) {
  static PyObject* name = PyUnicode_InternFromString("replays");
  return owned(PyObject_GetAttr(device, name)).ptr() == Py_True;
}

py::object upload(const c10::TensorImpl& plain, PyObject* device) {
  const Package& python = package();
  const size_t nbytes = span_bytes(plain);
  py::object block = pool().take(nbytes, /*for_host=*/true);
  if (!block) return {};
  if (nbytes) std::memcpy(block_in(block.ptr())->address, plain.data(), nbytes);
  py::object storage = python.storage.make(py::int_(nbytes).ptr(), device);
  python.storage.fill(storage.ptr(), block.ptr());
  python.counters.add(python.counters.bytes_to_device, nbytes);
  return storage;
}

bool download(const c10::TensorImpl& tensor, void* into) {
  const Package& python = package();
  PyObject* storage = storage_of(tensor);
  if (!storage || !is_direct(python.storage.device.get(storage))) return false;
  if (python.storage.exported.get(storage) != Py_None) return false;
  if (python.settings.error.get(python.settings.current()) != Py_None) return false;
  if (python.needs_python() || !open_region().run()) return false;
  const auto capsule = py::reinterpret_borrow<py::object>(python.storage.block.get(storage));
  const Block* block = block_in(capsule.ptr());
  if (!block) return false;
  wait_for_launches(block->last_use);
  const size_t nbytes = span_bytes(tensor);
  if (nbytes) std::memcpy(into, block->address + tensor.storage_offset() * tensor.itemsize(), nbytes);
  python.counters.add(python.counters.bytes_to_host, nbytes);
  return true;
}

}  // namespace eager_iree
