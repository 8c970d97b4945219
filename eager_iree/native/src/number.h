// One of a program's values: an operand's offset, or a number that a call passes.
#pragma once

#include <cstdint>
#include <optional>

#include "python.h"

namespace eager_iree {

struct Number {
  enum Kind : uint8_t { kBool, kInt, kFloat };
  Kind kind = kInt;
  union {
    int64_t integer = 0;
    double real;
  };

  static Number of_int(int64_t value, Kind kind = kInt) {
    Number number;
    number.kind = kind;
    number.integer = value;
    return number;
  }
  static Number of_float(double value) {
    Number number;
    number.kind = kFloat;
    number.real = value;
    return number;
  }
  // Nothing, for an integer beyond 64 bits.
  static std::optional<Number> of_python(PyObject* value) {
    if (PyFloat_Check(value)) return of_float(PyFloat_AS_DOUBLE(value));
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return std::nullopt;
    return of_int(integer, PyBool_Check(value) ? kBool : kInt);
  }

  double as_double() const { return kind == kFloat ? real : static_cast<double>(integer); }
  py::object to_python() const {
    if (kind == kFloat) return py::float_(real);
    return kind == kBool ? py::object(py::bool_(integer != 0)) : py::int_(integer);
  }
};

}  // namespace eager_iree
