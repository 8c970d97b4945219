#include "call.h"

#include <ATen/Context.h>

#include <bit>
#include <cmath>

#include "device.h"
#include "program.h"
#include "tensor.h"

namespace eager_iree {
namespace {

// Each item of a key starts with one of these.
enum Tag : int64_t {
  kNone,
  kOurs,
  kOnDevice,
  kPlain,
  kList,
  kText,
  kDevice,
  kDefault,
  kStatic,
  kDynamic = kStatic + 3
};

constexpr size_t kFewOperands = 16;

int64_t class_of(Number number) {
  if (number.kind == Number::kFloat && std::isnan(number.real)) return -1;
  if (number.kind == Number::kFloat && number.real == 0 && std::signbit(number.real)) return -2;
  const long double value = number.kind == Number::kFloat ? number.real : static_cast<long double>(number.integer);
  const auto& boundaries = number_boundaries();
  const auto above = std::ranges::lower_bound(boundaries, value);
  return 2 * (above - boundaries.begin()) + (above != boundaries.end() && *above == value);
}

// `lowering.call.Ambient`.
int64_t ambient_settings() {
  const at::Context& context = at::globalContext();
  int64_t word = static_cast<int64_t>(c10::get_default_dtype_as_scalartype()) << 5 | context.userEnabledMkldnn();
  word |= (thread_count() > 1) << 4;
  if (context.deterministicAlgorithms()) {
    word |= 2 | context.deterministicAlgorithmsWarnOnly() << 2 | context.deterministicFillUninitializedMemory() << 3;
  }
  return word;
}

}  // namespace

std::vector<long double>& number_boundaries() {
  static auto* boundaries = new std::vector<long double>;
  return *boundaries;
}

Call::Call(const void* op, std::span<const Parameter> parameters, std::span<const c10::IValue> arguments)
    : key{word_of(op), ambient_settings()}, numbers(arguments.size()) {
  for (size_t i = 0; known_ && i < arguments.size(); ++i) {
    const auto& [dynamic, default_value] = parameters[i];
    if (dynamic && default_value && !arguments[i].isTensor() && *default_value == arguments[i]) key.push_back(kDefault);
    known_ = scan(arguments[i], dynamic ? &numbers[i] : nullptr);
  }
  if (known_) scan_sharing();
}

bool Call::scan(const c10::IValue& value, Number* dynamic) {
  if (value.isTensor() && value.toTensor().defined()) return scan_tensor(*value.unsafeToTensorImpl(), dynamic);
  if (value.isInt()) return scan_number(Number::of_int(value.toInt()), dynamic);
  if (value.isDouble()) return scan_number(Number::of_float(value.toDouble()), dynamic);
  if (value.isBool()) return scan_number(Number::of_int(value.toBool(), Number::kBool), dynamic);
  if (value.isNone() || value.isTensor()) {
    key.push_back(kNone);
  } else if (value.isList()) {
    const auto items = value.toListRef();
    key.append({kList, static_cast<int64_t>(items.size())});
    return std::ranges::all_of(items, [this](const c10::IValue& item) { return scan(item, nullptr); });
  } else if (value.isString()) {
    const std::string_view text = value.toStringView();
    key.append({kText, static_cast<int64_t>(text.size())});
    key.append(text.begin(), text.end());
  } else if (value.isDevice()) {
    key.append({kDevice, static_cast<int64_t>(value.toDevice().type()), value.toDevice().index()});
    if (value.toDevice().type() == accelerator::kType) {
      index = accelerator::checked_index(value.toDevice().index());
      device = accelerator::device_at(index);
      key.push_back(word_of(device));
    }
  } else {
    return false;
  }
  return true;
}

bool Call::scan_tensor(const c10::TensorImpl& tensor, Number* dynamic) {
  const c10::ScalarType dtype = tensor.dtype().toScalarType();
  if (tensor.is_wrapped_number()) {
    if (!is_plain(tensor)) return false;
    if (dtype == c10::kDouble) return scan_number(Number::of_float(*tensor.data_dtype_initialized<double>()), dynamic);
    if (dtype == c10::kLong) return scan_number(Number::of_int(*tensor.data_dtype_initialized<int64_t>()), dynamic);
    return dtype == c10::kBool &&
           scan_number(Number::of_int(*tensor.data_dtype_initialized<bool>(), Number::kBool), dynamic);
  }
  PyObject* storage = own_storage(tensor);
  if (storage) {
    if (tensor.is_conj() || tensor.is_neg()) return false;
    // Python keeps what the host shares in step with the device.
    if (package().storage.exported.get(storage) != Py_None) return false;
    PyObject* own_device = package().storage.device.get(storage);
    device = device ? device : own_device;
    if (!tensor.is_cpu()) index = tensor.device().index();
    key.append({tensor.is_cpu() ? kOurs : kOnDevice, word_of(own_device)});
  } else if (is_plain(tensor)) {
    has_plain = true;
    key.push_back(kPlain);
  } else {
    return false;
  }
  key.push_back(static_cast<int64_t>(dtype) << 32 | tensor.dim());
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
  operands.push_back({&tensor, storage});
  return true;
}

bool Call::scan_number(Number number, Number* dynamic) {
  if (dynamic) {
    *dynamic = number;
    key.append({int64_t{kDynamic} + number.kind, class_of(number)});
  } else {
    const bool is_float = number.kind == Number::kFloat;
    key.append({int64_t{kStatic} + number.kind, is_float ? std::bit_cast<int64_t>(number.real) : number.integer});
  }
  return true;
}

// For each operand whose storage an earlier one has: which, and how far after that one it starts.
void Call::scan_sharing() {
  std::unordered_map<PyObject*, size_t> firsts;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].storage) continue;
    size_t base = 0;
    if (operands.size() > kFewOperands) base = firsts.try_emplace(operands[i].storage, i).first->second;
    while (operands[base].storage != operands[i].storage) ++base;
    if (base == i) continue;
    const int64_t delta = operands[i].tensor->storage_offset() - operands[base].tensor->storage_offset();
    key.append({static_cast<int64_t>(i), static_cast<int64_t>(base), delta});
  }
}

}  // namespace eager_iree
