#include "python.h"

#include <structmember.h>

namespace eager_iree {

Field::Field(py::handle type, const char* name) {
  py::object descriptor = type.attr(name);
  if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) throw py::type_error(std::string(name) + " is not a slot");
  offset_ = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
}

py::object StorageClass::make(PyObject* size, PyObject* on_device) const {
  auto* cls = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::object storage = owned(cls->tp_alloc(cls, 0));
  nbytes.set(storage.ptr(), size);
  device.set(storage.ptr(), on_device);
  version.set(storage.ptr(), py::int_(0).ptr());
  for (const Field* field : {&data, &block, &exported}) field->set(storage.ptr(), Py_None);
  return storage;
}

void StorageClass::fill(PyObject* storage, PyObject* with_block) const {
  block.set(storage, with_block);
  data.set(storage, Py_None);
}

void StorageClass::note_write(PyObject* storage) const {
  if (version.get(storage) != Py_None) version.add(storage, 1);
}

PyObject* SettingsClass::current() const {
  PyObject* thread = PyThreadState_GetDict();
  if (PyObject* found = PyDict_GetItem(thread, getter.ptr())) return found;
  py::object settings = getter();
  if (PyDict_SetItem(thread, getter.ptr(), settings.ptr())) throw py::error_already_set();
  return settings.ptr();
}

bool Package::needs_python() const {
  return PyObject_Size(backlog.ptr()) || PyList_GET_SIZE(timers.ptr()) || PyList_GET_SIZE(listeners.ptr()) ||
         PyDict_GetItem(profiler_globals.ptr(), profiler_flag.ptr()) == Py_True;
}

Package& package() {
  static auto* instance = new Package;
  return *instance;
}

}  // namespace eager_iree
