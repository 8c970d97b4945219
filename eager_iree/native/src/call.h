// Splits a call's arguments into the key of its plan and what changes from call to call: the twin of
// `dispatch.scan.Invocation`. Two calls have the same key here only if they do there.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>

#include "key.h"
#include "number.h"

namespace eager_iree {

// What Python has said of one of an op's arguments.
struct Parameter {
  // Whether a number given for it is passed with each call, rather than being part of the plan.
  bool dynamic;
  // Python is not shown an argument that has this value, so its plan takes no number for it.
  std::optional<c10::IValue> default_value;
};

// The sorted numbers between which all numbers share a plan: `lowering.numbers.BOUNDARIES`.
std::vector<long double>& number_boundaries();

class Call {
 public:
  struct Operand {
    const c10::TensorImpl* tensor;
    // Null for a plain tensor.
    PyObject* storage;
  };

  Call(const void* op, std::span<const Parameter> parameters, std::span<const c10::IValue> arguments);

  // False if an argument is something that only Python can take, or none is one of our tensors.
  bool is_known() const { return known_ && device; }

  Key key;
  c10::SmallVector<Operand, 8> operands;
  // By argument. Only those of dynamic parameters are set.
  c10::SmallVector<Number, 8> numbers;
  // That of the first of our tensors.
  PyObject* device = nullptr;
  // Of the `iree` device that its results are on, or -1 if they are wrapped tensors.
  c10::DeviceIndex index = -1;
  bool has_plain = false;

 private:
  bool scan(const c10::IValue& value, Number* dynamic);
  bool scan_tensor(const c10::TensorImpl& tensor, Number* dynamic);
  bool scan_number(Number number, Number* dynamic);
  void scan_sharing();

  bool known_ = true;
};

}  // namespace eager_iree
