#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "device.h"
#include "tensor.h"

// Their own header would double the time of a build.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);
TORCH_PYTHON_API c10::IValue toIValue(py::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
}  // namespace torch::jit

namespace eager_iree::accelerator {
namespace {

// On the stack, dtypes, layouts and memory formats are integers.
py::object python_value(const c10::Argument& parameter, const c10::IValue& value) {
  if (!value.isInt()) return torch::jit::toPyObject(value);
  c10::TypePtr type = parameter.real_type();
  if (const auto* optional = type->castRaw<c10::OptionalType>()) type = optional->getElementType();
  auto borrowed = [](auto* object) { return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(object)); };
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType:
      return borrowed(torch::getTHPDtype(value.toScalarType()));
    case c10::TypeKind::LayoutType:
      return borrowed(torch::getTHPLayout(value.toLayout()));
    case c10::TypeKind::MemoryFormatType:
      return borrowed(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
    default:
      return py::int_(value.toInt());
  }
}

}  // namespace

// It passes the arguments as `__torch_dispatch__` gets them: without the keywords and the last positional ones that
// have their default values.
void call_python(py::handle function, const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) {
  const auto& parameters = op.schema().arguments();
  const std::vector<c10::IValue> given = torch::jit::pop(stack, parameters.size());
  auto is_default = [&](size_t i) {
    return parameters[i].default_value() && *parameters[i].default_value() == given[i];
  };
  HoldGil gil;
  py::dict kwargs;
  size_t positional = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    if (is_default(i)) continue;
    if (parameters[i].kwarg_only()) {
      kwargs[parameters[i].name().c_str()] = python_value(parameters[i], given[i]);
    } else {
      positional = i + 1;
    }
  }
  py::tuple args(positional);
  for (size_t i = 0; i < positional; ++i) args[i] = python_value(parameters[i], given[i]);

  // Autograd and the like have had their turn, but the wrapped tensors that Python works on need their own keys.
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = (keys.excluded_ | kAbovePython) - c10::python_ks;
  c10::impl::ForceDispatchKeyGuard below(keys);
  const py::object results = function(args, kwargs);
  const auto& returns = op.schema().returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    const py::object result = returns.size() == 1 ? results : results[py::int_(i)];
    stack.push_back(torch::jit::toIValue(result, returns[i].real_type(), std::nullopt));
  }
}

void bind(py::module_& module) {
  using Sizes = std::vector<int64_t>;
  module.def("register_device_type",
             [](py::object way_of, py::object allocate, py::object grow, py::object synchronize) {
               callbacks() = {way_of, allocate, grow, synchronize};
               register_hooks();
               register_allocator();
               register_kernels();
             });
  module.def("add_device", [](py::object device) { return int{add_device(device)}; });
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("place_of", [](const at::Tensor& tensor) {
    const Place place = place_of(tensor.storage().data_ptr());
    return py::make_tuple(py::handle(place.storage), place.start);
  });
  module.def("new_device_tensor",
             [](py::handle storage, Sizes sizes, Sizes strides, int64_t offset, py::handle dtype, int index) {
               return make_tensor(storage.ptr(), sizes, strides, offset,
                                  reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type, index);
             });
  module.def("show", [](const at::Tensor& tensor, c10::Storage storage, Sizes sizes, Sizes strides, int64_t offset) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  });
}

}  // namespace eager_iree::accelerator
