// The kernels that stand before `__torch_dispatch__`, one for each op that Python has met.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

#include "plan.h"

namespace c10 {
struct OperatorKernel;
class OperatorHandle;
}  // namespace c10

namespace eager_iree {

// How Python has said that an op's calls go.
enum class Route {
  kPlanned,
  kView,
  // `item()`.
  kRead,
  // As PyTorch defines it in terms of other ops: for autograd; the same, with its views tracked; for all devices.
  kImplicit,
  kImplicitAliasing,
  kExplicit,
};

// `dynamic` says of each argument whether a number given for it is passed with each call.
void intercept(const std::string& name, const std::string& overload, Route route, const std::vector<bool>& dynamic);

// For the kernels of the `iree` device, which share the plans. Null if the op is not intercepted.
const c10::OperatorKernel* interceptor_of(const c10::OperatorHandle& op);
// Repeats a call if there is an interceptor that can. Python may teach it a plan during `in_python`.
void repeat_or(const c10::OperatorKernel* interceptor, const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
               c10::function_ref<void()> in_python);

// Files a plan under the key of the call that this thread has passed to Python, provided that it is a call of this
// op on these storages, with None for a plain operand.
void teach(const std::string& name, const std::string& overload, const std::vector<py::object>& storages, Plan plan);

void forget_plans();

}  // namespace eager_iree
