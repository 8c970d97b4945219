#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>

#include <atomic>

#include "device.h"
#include "dispatch.h"
#include "region.h"
#include "transfer.h"

namespace eager_iree::accelerator {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

constexpr int64_t kSmallUpload = 1 << 16;

// `tensor.to(device)` or `tensor.cpu()` that changes nothing else, on the CPU device. False if it takes Python.
bool transfer(Stack& stack) {
  enum { kSelf, kDtype, kLayout, kDevice, kPinned, kNonBlocking, kFormat, kCount };
  const auto given = std::span(stack).last(kCount);
  const c10::TensorImpl& source = *given[kSelf].unsafeToTensorImpl();
  const c10::ScalarType dtype = source.dtype().toScalarType();
  auto keeps = [&](int position, auto value) {
    return given[position].isNone() || given[position].toInt() == static_cast<int64_t>(value);
  };
  if (given[kDevice].isNone() || given[kDevice].toDevice().is_cpu() == source.is_cpu()) return false;
  if (!keeps(kDtype, dtype) || !keeps(kLayout, c10::kStrided) || !keeps(kFormat, c10::MemoryFormat::Preserve) ||
      (!given[kPinned].isNone() && given[kPinned].toBool()))
    return false;
  if (source.is_python_dispatch() || source.is_conj() || source.is_neg() || !source.is_non_overlapping_and_dense())
    return false;
  HoldGil gil;
  at::Tensor copy;
  if (source.is_cpu()) {
    const c10::DeviceIndex index = checked_index(given[kDevice].toDevice().index());
    // Python bounds the memory that waiting work holds.
    const bool may_wait = package().needs_python() || (open_region().is_open() && source.numel() > kSmallUpload);
    if (may_wait || !is_plain(source) || !is_direct(device_at(index))) return false;
    const py::object storage = upload(source, device_at(index));
    if (!storage) return false;
    copy = make_tensor(storage.ptr(), source.sizes(), source.strides(), 0, dtype, index);
  } else {
    copy = at::Tensor(at::detail::empty_strided_cpu(source.sizes(), source.strides(), dtype));
    if (!download(source, copy.mutable_data_ptr())) return false;
  }
  torch::jit::drop(stack, kCount);
  stack.emplace_back(std::move(copy));
  return true;
}

// The kernel of one op.
class Kernel : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const Decision* decision = decision_ ? decision_.load() : decide(op);
    if (decision->way == Way::kCpuKernel) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    if (decision->way == Way::kDefinition) return op.callBoxedForDispatchKey(decision->definition, *stack);
    if (decision->is_transfer && transfer(*stack)) return;
    repeat_or(decision->interceptor, op, *stack, [&] { call_python(decision->function, op, *stack); });
  }

 private:
  struct Decision {
    Way way;
    py::object function;
    const c10::OperatorKernel* interceptor;
    DispatchKey definition;
    bool is_transfer;
  };

  const Decision* decide(const c10::OperatorHandle& op) {
    HoldGil gil;
    const c10::OperatorName& name = op.operator_name();
    const py::tuple answer = callbacks().way_of(name.name, name.overload_name);
    const DispatchKey definition = op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd)
                                       ? DispatchKey::CompositeExplicitAutograd
                                       : DispatchKey::CompositeExplicitAutogradNonFunctional;
    return decision_ = new Decision{Way(answer[0].cast<int>()), answer[1], interceptor_of(op), definition,
                                    name == c10::OperatorName("aten::_to_copy", "")};
  }

  std::atomic<const Decision*> decision_ = nullptr;
};

// For the ops that have no kernel of ours, as those that a library defines later.
void any_other(const c10::OperatorHandle& op, Stack* stack) {
  HoldGil gil;
  const py::tuple answer = callbacks().way_of(op.operator_name().name, op.operator_name().overload_name);
  call_python(answer[1], op, *stack);
}

// Autograd expands an op only if it has no kernel for the device, and PyTorch's views need none.
bool needs_kernel(const c10::OperatorHandle& op) {
  if (!op.hasSchema()) return false;
  const std::string& name = op.operator_name().name;
  if (name.starts_with("c10d::")) return op.hasKernelForDispatchKey(DispatchKey::CPU);
  if (!name.starts_with("aten::") && !name.starts_with("_c10d_functional::") && !name.starts_with("eager_iree::"))
    return false;
  if (op.hasKernelForDispatchKey(DispatchKey::CPU)) return true;
  const auto& returns = op.schema().returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return !is_view && (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
                      op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional));
}

// Nearly every view comes down to one of these three, whose CPU kernels are called without boxing.
c10::KernelFunction kernel_for(const c10::OperatorName& name) {
  using c10::KernelFunction;
  auto is = [&](const char* wanted) { return name == c10::OperatorName(wanted, ""); };
  if (is("aten::as_strided"))
    return KernelFunction::makeFromUnboxedFunction(TORCH_FN(at::native::as_strided_tensorimpl));
  if (is("aten::view")) return KernelFunction::makeFromUnboxedFunction(TORCH_FN(at::native::view));
  if (is("aten::_reshape_alias")) return KernelFunction::makeFromUnboxedFunction(TORCH_FN(at::native::_reshape_alias));
  return KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>());
}

// PyTorch then calls the CPU's fused attention op, for which we have kernels, wherever it would on the CPU.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  return at::_ops::_fused_sdp_choice::redispatch(DispatchKeySet(DispatchKey::CPU), query, key, value, mask, dropout,
                                                 causal, scale, grouped);
}

// The collectives have kernels for every device type, and PyTorch warns when those are replaced.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void register_kernels() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto* kept = new std::vector<c10::RegistrationHandleRAII>;
  const std::string origin = "registered by eager_iree";
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!needs_kernel(*dispatcher.findOp(name))) continue;
    kept->push_back(
        dispatcher.registerImpl(name, DispatchKey::PrivateUse1, kernel_for(name), std::nullopt, nullptr, origin));
  }
  kept->push_back(dispatcher.registerFallback(DispatchKey::PrivateUse1,
                                              c10::KernelFunction::makeFromBoxedFunction<&any_other>(), origin));
  kept->push_back(
      dispatcher.registerFallback(DispatchKey::AutocastPrivateUse1, c10::KernelFunction::makeFallthrough(), origin));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

}  // namespace eager_iree::accelerator
