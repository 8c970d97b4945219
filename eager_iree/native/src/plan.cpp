#include "plan.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include "call.h"
#include "device.h"
#include "region.h"
#include "transfer.h"

namespace eager_iree {
namespace {

// Defers the job, or runs it after all that was deferred. False if that takes Python.
bool start(const Plan& plan, const Job& job) {
  const Package& python = package();
  if (python.settings.error.get(job.origin.thread) != Py_None) return false;
  OpenRegion& region = open_region();
  const bool fuses = plan.joining != Plan::kNever && python.settings.fuse.get(job.origin.thread) == Py_True;
  if (fuses || plan.joining == Plan::kAlways) {
    OpenRegion::Verdict verdict = region.add(job);
    if (verdict == OpenRegion::Verdict::kStartsAnother && region.run()) verdict = region.add(job);
    return verdict == OpenRegion::Verdict::kJoined;
  }
  if (plan.joining == Plan::kIfFed && region.is_open()) {
    const OpenRegion::Verdict verdict = region.add(job);
    if (verdict != OpenRegion::Verdict::kStartsAnother) return verdict == OpenRegion::Verdict::kJoined;
  }
  const std::shared_ptr<const Program> program = plan.program;
  return program && !python.needs_python() && region.run() &&
         program->run(job.storages, job.values, Program::Turn::kShared);
}

void start_in_python(Plan& plan, const Job& job) {
  py::list storages;
  for (const py::object& storage : job.storages) storages.append(storage);
  py::tuple values(job.values.size());
  for (size_t i = 0; i < job.values.size(); ++i) values[i] = job.values[i].to_python();
  // As around `__torch_dispatch__`.
  c10::impl::ExcludeDispatchKeyGuard below(kAbovePython);
  py::object program = plan.python_plan.attr("start")(storages, values);
  if (!program.is_none()) plan.program = program.cast<std::shared_ptr<Program>>();
}

}  // namespace

int thread_count() { return at::get_num_threads(); }

bool Plan::run(const Call& call, std::vector<c10::IValue>& stack, size_t arguments) {
  const Package& python = package();
  // Python bounds the memory that waiting work holds.
  if (call.has_plain && python.needs_python()) return false;
  Job job{python_plan.ptr(), call.operands.size(), {}, {}, Origin::of(python.settings.current())};
  for (const auto& [tensor, storage] : call.operands) {
    job.storages.push_back(storage ? py::reinterpret_borrow<py::object>(storage) : upload(*tensor, call.device));
    if (!job.storages.back()) return false;
    job.values.push_back(Number::of_int(storage ? tensor->storage_offset() : 0));
  }
  for (const Layout& layout : results) job.storages.push_back(python.storage.make(layout.nbytes.ptr(), call.device));
  for (size_t position : numbers) job.values.push_back(call.numbers[position]);
  python.counters.add(python.counters.ops, 1);
  if (!start(*this, job)) start_in_python(*this, job);

  size_t made = 0;
  auto next_result = [&] {
    const Layout& layout = results[made];
    PyObject* storage = job.storages[job.operands + made++].ptr();
    return call.index < 0
               ? make_tensor(storage, layout.sizes, layout.strides, 0, layout.dtype)
               : accelerator::make_tensor(storage, layout.sizes, layout.strides, 0, layout.dtype, call.index);
  };
  c10::SmallVector<c10::IValue, 4> returned;
  for (const auto& [kind, number] : returns) {
    if (kind == Return::kArgument) {
      returned.push_back(stack[stack.size() - arguments + number]);
    } else if (kind == Return::kResults) {
      c10::List<at::Tensor> list;
      while (list.size() < number) list.push_back(next_result());
      returned.emplace_back(std::move(list));
    } else {
      returned.emplace_back(kind == Return::kResult ? next_result() : at::Tensor());
    }
  }
  stack.resize(stack.size() - arguments);
  for (c10::IValue& value : returned) stack.push_back(std::move(value));
  return true;
}

}  // namespace eager_iree
