// The Python objects that the core shares with the package.
//
// The GIL is the core's only lock: it guards the plans, the open region, the pool and appending to the ring.
// It is released while a thread runs or waits for long kernels.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace eager_iree {

namespace py = pybind11;

class HoldGil {
 public:
  HoldGil() : state_(PyGILState_Ensure()) {}
  ~HoldGil() { PyGILState_Release(state_); }
  HoldGil(const HoldGil&) = delete;

 private:
  PyGILState_STATE state_;
};

template <class Function>
void without_gil(Function&& function) {
  PyThreadState* state = PyEval_SaveThread();
  try {
    function();
  } catch (...) {
    PyEval_RestoreThread(state);
    throw;
  }
  PyEval_RestoreThread(state);
}

// Takes over a new reference, and throws Python's error if there is none.
inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// One of the `__slots__` of a Python class. Using it runs no Python code, so no other thread or handler can run.
class Field {
 public:
  Field() = default;
  Field(py::handle type, const char* name);

  PyObject* get(PyObject* object) const { return *place(object); }
  void set(PyObject* object, PyObject* value) const { Py_XSETREF(*place(object), Py_NewRef(value)); }
  void add(PyObject* object, int64_t amount) const {
    set(object, owned(PyLong_FromLongLong(PyLong_AsLongLong(get(object)) + amount)).ptr());
  }

 private:
  PyObject** place(PyObject* object) const {
    return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset_);
  }
  Py_ssize_t offset_ = 0;
};

// `core.storage.Storage`.
struct StorageClass {
  py::object type;
  Field nbytes, data, block, device, version, exported;

  // A storage whose op has yet to run.
  py::object make(PyObject* size, PyObject* on_device) const;
  void fill(PyObject* storage, PyObject* with_block) const;
  void note_write(PyObject* storage) const;
};

// `counters.counters`.
struct Counters {
  py::object object;
  Field ops, launches, host_reads, bytes_to_device, bytes_to_host;

  void add(const Field& field, int64_t amount) const { field.add(object.ptr(), amount); }
};

// `config.Settings`, of which each thread has one.
struct SettingsClass {
  py::object getter;
  Field strict, fuse, error;

  PyObject* current() const;
};

struct Package {
  StorageClass storage;
  Counters counters;
  SettingsClass settings;
  py::object tensor_type, backlog, timers, listeners, profiler_globals, profiler_flag;

  // Whether work waits for a compiler, or something wants to see each launch. Python must then run the programs.
  bool needs_python() const;
};

// Filled in once, and never destroyed: tensors may outlive the module.
Package& package();

}  // namespace eager_iree
