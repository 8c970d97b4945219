// Repeats a `dispatch.plans.KernelPlan`.
#pragma once

#include <memory>
#include <vector>

#include "program.h"
#include "tensor.h"

namespace c10 {
struct IValue;
}

namespace eager_iree {

class Call;

struct Plan {
  // One thing that the op returns.
  struct Return {
    enum Kind { kUndefined, kResult, kResults, kArgument };
    Kind kind;
    // How many results a list has, or the argument's position.
    size_t number;
  };

  // When the op joins the open region. With `fuse`, all but the first do. Without it, a conversion of bytes does
  // (kAlways), and a product does if it reads the conversion that waits there (kIfFed).
  enum Joining { kNever, kWithFuse, kIfFed, kAlways };

  // Replaces the call's arguments on the stack with what the op returns. False if it has done nothing, because
  // Python must see the call itself.
  bool run(const Call& call, std::vector<c10::IValue>& stack, size_t arguments);

  py::object python_plan;
  std::vector<Layout> results;
  std::vector<Return> returns;
  // The positions of the arguments that the program takes as its numbers.
  std::vector<size_t> numbers;
  Joining joining;
  // Null until Python has run it; and for good, where the device is not one that the core can drive.
  std::shared_ptr<const Program> program;
};

}  // namespace eager_iree
