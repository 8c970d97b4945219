#include "dispatch.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "call.h"
#include "transfer.h"

namespace eager_iree {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

constexpr size_t kMaxPlans = 8192;

// PyTorch turns these off around `__torch_dispatch__`: they have had their turn.
constexpr DispatchKeySet kAbovePython =
    DispatchKeySet(DispatchKeySet::FULL) ^
    (DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Python) | DispatchKeySet(DispatchKey::Python));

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
    Miss miss{this, {}};
    if (!c10::impl::TorchDispatchModeTLS::stack_len() && repeat(op, *stack, miss)) return;
    struct Restore {
      const Miss* outer;
      ~Restore() { pending = outer; }
    } restore{std::exchange(pending, &miss)};
    to_python_.callBoxed(op, keys, stack);
  }

  Call scan(std::span<const c10::IValue> arguments) const { return Call(this, parameters_, arguments); }
  const c10::OperatorName& name() const { return name_; }

 private:
  bool repeat(const c10::OperatorHandle& op, Stack& stack, Miss& miss) const {
    const auto arguments = std::span(stack).last(parameters_.size());
    c10::impl::ExcludeDispatchKeyGuard below(kAbovePython);
    HoldGil gil;
    if (route_ == Route::kView) return view(op, stack, arguments[0]);
    const Call call = scan(arguments);
    if (!call.is_known()) return false;
    if (route_ == Route::kRead) return read(stack, *call.operands[0].tensor);
    if (route_ != Route::kPlanned) return expand(op, stack, call);
    if (const std::shared_ptr<Plan>* found = plans().find(call.key)) {
      const std::shared_ptr<Plan> plan = *found;
      return plan->run(call, stack, arguments.size());
    }
    miss.arguments.assign(arguments.begin(), arguments.end());
    return false;
  }

  // PyTorch's own kernel works the view out. It touches no memory.
  bool view(const c10::OperatorHandle& op, Stack& stack, const c10::IValue& source) const {
    PyObject* storage = own_storage(*source.unsafeToTensorImpl());
    if (!storage) return false;
    refresh_size(*source.unsafeToTensorImpl(), storage);
    count_op();
    {
      c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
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

}  // namespace

void intercept(const std::string& name, const std::string& overload, Route route, const std::vector<bool>& dynamic) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name.c_str(), overload.c_str());
  if (op.hasKernelForDispatchKey(DispatchKey::Python)) return;
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>(op, route, dynamic));
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(dispatcher.registerImpl(op.operator_name(), DispatchKey::Python, std::move(kernel),
                                                   std::nullopt, nullptr, "registered by eager_iree"));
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
