// Replays a `core.program.Program` whose kernels are loaded on the CPU.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>
#include <variant>
#include <vector>

#include "number.h"
#include "python.h"
#include "ring.h"

namespace eager_iree {

using Storages = c10::SmallVector<py::object, 8>;
using Values = c10::SmallVector<Number, 12>;

// The number of threads that PyTorch is set to use.
int thread_count();

struct Program {
  struct Patch {
    enum Kind { kOffset, kBool, kInt32, kInt64, kFloat32, kFloat64 };
    uint32_t position, value;
    Kind kind;
  };
  struct Allocate {
    uint32_t slot;
    size_t nbytes;
  };
  struct Launch {
    Dispatch dispatch;
    // A rough time on one core.
    double microseconds;
    std::vector<uint32_t> slots;
    std::vector<uint64_t> words;
    std::vector<Patch> patches;
  };
  struct Check {
    uint32_t slot;
  };
  struct Release {
    uint32_t slot;
  };

  // Other threads may run in the middle of a call that has yet to return. They must not in the middle of deferred
  // work, which their own launches may depend on.
  enum class Turn { kShared, kExclusive };

  // False if an operand has no block, memory runs out, a guard stops it or the number of threads has changed.
  // It has then changed nothing, and Python runs the program to find out what is wrong.
  bool run(std::span<const py::object> storages, std::span<const Number> values, Turn turn) const;

  bool fits() const { return !threads || threads == thread_count(); }

  uint32_t operands, results, slots;
  std::vector<uint32_t> written;
  // The number of threads that the launches are cut for, or zero if none is large enough to be cut.
  int threads;
  std::vector<std::variant<Allocate, Launch, Check, Release>> steps;
};

// `blocks` holds the capsules that the launch's slots number.
void issue(const Program::Launch& launch, std::span<const py::object> blocks, std::span<const Number> values,
           Program::Turn turn);

}  // namespace eager_iree
