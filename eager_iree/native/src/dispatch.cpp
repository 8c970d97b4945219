#include "dispatch.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "call.h"
#include "transfer.h"

namespace eager_iree {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

constexpr size_t kMaxPlans = 8192;

Table<std::shared_ptr<Plan>>& plans() {
  static auto* table = new Table<std::shared_ptr<Plan>>;
  return *table;
}

class Interceptor;

// The call that this thread has passed to Python. Its arguments are kept only if a plan could be filed for it.
struct Miss {
  const Interceptor* op;
  std::vector<c10::IValue> arguments;
};
thread_local const Miss* pending = nullptr;

class Interceptor : public c10::OperatorKernel {
 public:
  Interceptor(const c10::OperatorHandle& op, Route route, const std::vector<bool>& dynamic)
      : name_(op.operator_name()), route_(route), to_python_(op.getComputedKernelForDispatchKey(DispatchKey::Python)) {
    for (const c10::Argument& argument : op.schema().arguments()) {
      parameters_.push_back({dynamic.at(parameters_.size()), argument.default_value()});
    }
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    run(op, stack, [&] { to_python_.callBoxed(op, keys, stack); });
  }

  void run(const c10::OperatorHandle& op, Stack* stack, c10::function_ref<void()> in_python) const {
    Miss miss{this, {}};
    if (!c10::impl::TorchDispatchModeTLS::stack_len() && repeat(op, *stack, miss)) return;
    struct Restore {
      const Miss* outer;
      ~Restore() { pending = outer; }
    } restore{std::exchange(pending, &miss)};
    in_python();
  }

  Call scan(std::span<const c10::IValue> arguments) const { return Call(this, parameters_, arguments); }
  const c10::OperatorName& name() const { return name_; }

  // Runs the call if it has a plan, or is a read.
  bool repeat_plan(Stack& stack) const {
    HoldGil gil;
    const Call call = scan(std::span(stack).last(parameters_.size()));
    return call.is_known() && repeat_known(stack, call);
  }

 private:
  bool repeat(const c10::OperatorHandle& op, Stack& stack, Miss& miss) const {
    const auto arguments = std::span(stack).last(parameters_.size());
    HoldGil gil;
    if (route_ == Route::kView) return view(op, stack, arguments[0]);
    const Call call = scan(arguments);
    if (!call.is_known()) return false;
    if (route_ != Route::kPlanned && route_ != Route::kRead) return expand(op, stack, call);
    if (repeat_known(stack, call)) return true;
    miss.arguments.assign(arguments.begin(), arguments.end());
    return false;
  }

  bool repeat_known(Stack& stack, const Call& call) const {
    if (route_ == Route::kRead) return read(stack, *call.operands[0].tensor);
    const std::shared_ptr<Plan>* found = plans().find(call.key);
    return found && std::shared_ptr(*found)->run(call, stack, parameters_.size());
  }

  // PyTorch's own kernel works the view out. It touches no memory.
  bool view(const c10::OperatorHandle& op, Stack& stack, const c10::IValue& source) const {
    PyObject* storage = own_storage(*source.unsafeToTensorImpl());
    if (!storage) return false;
    refresh_size(*source.unsafeToTensorImpl(), storage);
    count_op();
    {
      c10::impl::ExcludeDispatchKeyGuard plain(kAbovePython | c10::python_ks);
      op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    }
    c10::IValue& result = stack.back();
    if (result.isTensor()) {
      result = adopt_view(*result.unsafeToTensorImpl());
    } else {
      c10::List<at::Tensor> views;
      for (const c10::IValue& item : result.toListRef()) views.push_back(adopt_view(*item.unsafeToTensorImpl()));
      result = std::move(views);
    }
    return true;
  }

  bool read(Stack& stack, const c10::TensorImpl& tensor) const {
    auto as = [&]<class Element, class Wide>() {
      Element element;
      if (tensor.numel() != 1 || !download(tensor, &element)) return false;
      count_op();
      package().counters.add(package().counters.host_reads, 1);
      stack.back() = static_cast<Wide>(element);
      return true;
    };
    switch (tensor.dtype().toScalarType()) {
      case c10::kFloat:
        return as.operator()<float, double>();
      case c10::kDouble:
        return as.operator()<double, double>();
      case c10::kLong:
        return as.operator()<int64_t, int64_t>();
      case c10::kInt:
        return as.operator()<int32_t, int64_t>();
      case c10::kBool:
        return as.operator()<uint8_t, bool>();
      default:
        return false;
    }
  }

  bool expand(const c10::OperatorHandle& op, Stack& stack, const Call& call) const {
    c10::impl::ExcludeDispatchKeyGuard below(kAbovePython);
    if (route_ != Route::kExplicit) {
      count_op();
      c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
      if (route_ == Route::kImplicitAliasing) keys.excluded_ = keys.excluded_.remove(DispatchKey::ADInplaceOrView);
      c10::impl::ForceDispatchKeyGuard tracking(keys);
      op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack);
      return true;
    }
    // Its ops on plain tensors alone would not come to the device.
    if (call.has_plain) return false;
    count_op();
    const c10::AliasInfo* alias = op.schema().arguments()[0].alias_info();
    const c10::IValue written = alias && alias->isWrite() ? stack[stack.size() - parameters_.size()] : c10::IValue();
    op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, stack);
    // PyTorch leaves it to the kernels of `_foreach_` ops to mark their tensors as modified.
    for (const c10::IValue& item : written.isList() ? written.toListRef() : c10::ArrayRef<c10::IValue>()) {
      if (!item.toTensor().is_inference()) item.unsafeToTensorImpl()->bump_version();
    }
    return true;
  }

  static void count_op() { package().counters.add(package().counters.ops, 1); }

  c10::OperatorName name_;
  Route route_;
  std::vector<Parameter> parameters_;
  // PyTorch's own way to `__torch_dispatch__`, for modes, other subclasses, and whatever is not known here.
  c10::SafeKernelFunction to_python_;
};

// A tensor with the Python key first meets a boxed kernel, above autograd. From there, a call that autograd would only
// pass on goes straight to its plan, and so is boxed once rather than twice.
class AutogradBypass : public c10::OperatorKernel {
 public:
  AutogradBypass(const c10::OperatorHandle& op, const Interceptor& interceptor)
      : interceptor_(interceptor), usual_(op.getComputedKernelForDispatchKey(DispatchKey::PythonTLSSnapshot)) {}

  // Whether all that autograd does for such a call is to raise the version of what it writes and returns.
  static bool suits(const c10::OperatorHandle& op) {
    const c10::FunctionSchema& schema = op.schema();
    const size_t written = std::ranges::count_if(schema.arguments(), [](const c10::Argument& argument) {
      return argument.alias_info() && argument.alias_info()->isWrite();
    });
    auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
    return (!written || written == schema.returns().size()) && !has(DispatchKey::CompositeImplicitAutograd) &&
           !has(DispatchKey::AutogradCPU) && !has(DispatchKey::PythonTLSSnapshot);
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    constexpr DispatchKeySet kIdle({DispatchKey::CPU, DispatchKey::BackendSelect, DispatchKey::Python,
                                    DispatchKey::ADInplaceOrView, DispatchKey::AutogradCPU,
                                    DispatchKey::PythonTLSSnapshot});
    const c10::FunctionSchema& schema = op.schema();
    const bool is_idle = (keys | kIdle) == kIdle && keys.has(DispatchKey::Python) &&
                         !c10::impl::TorchDispatchModeTLS::stack_len() &&
                         std::ranges::none_of(std::span(*stack).last(schema.arguments().size()), is_differentiated);
    if (!is_idle || !interceptor_.repeat_plan(*stack)) return usual_.callBoxed(op, keys, stack);
    if (!keys.has(DispatchKey::ADInplaceOrView) || schema.returns().empty() || !schema.returns()[0].alias_info())
      return;
    for (const c10::IValue& written : std::span(*stack).last(schema.returns().size())) {
      written.unsafeToTensorImpl()->bump_version();
    }
  }

 private:
  static bool is_differentiated(const c10::IValue& value) {
    if (value.isTensorList() || value.isOptionalTensorList())
      return std::ranges::any_of(value.toListRef(), is_differentiated);
    if (!value.isTensor() || !value.unsafeToTensorImpl()->autograd_meta()) return false;
    const at::Tensor& tensor = value.toTensor();
    return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(/*level=*/0).defined();
  }

  const Interceptor& interceptor_;
  c10::SafeKernelFunction usual_;
};

template <class Kernel>
void register_for_good(const c10::OperatorHandle& op, DispatchKey key, std::unique_ptr<Kernel> kernel) {
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt, nullptr,
      "registered by eager_iree"));
}

std::unordered_map<c10::OperatorName, const Interceptor*>& interceptors() {
  static auto* table = new std::unordered_map<c10::OperatorName, const Interceptor*>;
  return *table;
}

}  // namespace

const c10::OperatorKernel* interceptor_of(const c10::OperatorHandle& op) { return interceptors()[op.operator_name()]; }

void repeat_or(const c10::OperatorKernel* interceptor, const c10::OperatorHandle& op, Stack& stack,
               c10::function_ref<void()> in_python) {
  interceptor ? static_cast<const Interceptor*>(interceptor)->run(op, &stack, in_python) : in_python();
}

void intercept(const std::string& name, const std::string& overload, Route route, const std::vector<bool>& dynamic) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  if (op.hasKernelForDispatchKey(DispatchKey::Python)) return;
  auto interceptor = std::make_unique<Interceptor>(op, route, dynamic);
  interceptors()[op.operator_name()] = interceptor.get();
  const Interceptor& registered = *interceptor;
  register_for_good(op, DispatchKey::Python, std::move(interceptor));
  if ((route == Route::kPlanned || route == Route::kRead) && AutogradBypass::suits(op)) {
    register_for_good(op, DispatchKey::PythonTLSSnapshot, std::make_unique<AutogradBypass>(op, registered));
  }
}

void teach(const std::string& name, const std::string& overload, const std::vector<py::object>& storages, Plan plan) {
  if (!pending || pending->arguments.empty() || pending->op->name() != c10::OperatorName(name, overload)) return;
  // The key is made again, since Python may have resized an `out=` tensor.
  const Call call = pending->op->scan(pending->arguments);
  auto is_same = [](const Call::Operand& operand, const py::object& storage) {
    return storage.ptr() == (operand.storage ? operand.storage : Py_None);
  };
  if (!call.is_known() || !std::ranges::equal(call.operands, storages, is_same)) return;
  if (plans().size() >= kMaxPlans) forget_plans();
  auto filed = std::make_shared<Plan>(std::move(plan));
  filed.swap(plans()[call.key]);
}

// The old table goes last, since dropping its plans may run Python code.
void forget_plans() { std::exchange(plans(), {}); }

}  // namespace eager_iree
