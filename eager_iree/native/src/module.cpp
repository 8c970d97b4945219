// What Python can ask of the core. `native/interface.py` describes it.

#include <ATen/EmptyTensor.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "call.h"
#include "device.h"
#include "dispatch.h"
#include "pool.h"
#include "region.h"
#include "transfer.h"

namespace eager_iree {
namespace {

using Sizes = std::vector<int64_t>;

c10::ScalarType dtype_of(py::handle dtype) { return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type; }

const c10::TensorImpl& impl_of(py::handle tensor) {
  if (!THPVariable_Check(tensor.ptr())) throw py::type_error("a tensor is needed");
  return *THPVariable_Unpack(tensor.ptr()).unsafeGetTensorImpl();
}

py::object to_python(const at::TensorBase& tensor) { return owned(THPVariable_Wrap(tensor)); }

Storages storages_of(py::handle sequence) {
  Storages storages;
  for (py::handle storage : sequence) storages.push_back(py::reinterpret_borrow<py::object>(storage));
  return storages;
}

std::optional<Values> values_of(py::handle sequence) {
  Values values;
  for (py::handle value : sequence) {
    const std::optional<Number> number = Number::of_python(value.ptr());
    if (!number) return std::nullopt;
    values.push_back(*number);
  }
  return values;
}

void connect(py::object storage, py::object counters, py::object settings_type, py::object settings,
             py::object tensor_type, py::object backlog, py::object timers, py::object listeners, py::object profiler,
             py::object path_type, py::list boundaries) {
  const py::handle stats = py::type::handle_of(counters);
  package() = {
      .storage = {storage,
                  {storage, "nbytes"},
                  {storage, "_data"},
                  {storage, "block"},
                  {storage, "device"},
                  {storage, "version"},
                  {storage, "exported"}},
      .counters = {counters,
                   {stats, "ops"},
                   {stats, "launches"},
                   {stats, "host_reads"},
                   {stats, "bytes_to_device"},
                   {stats, "bytes_to_host"}},
      .settings = {settings, {settings_type, "strict"}, {settings_type, "fuse"}, {settings_type, "error"}},
      .tensor_type = tensor_type,
      .backlog = backlog,
      .timers = timers,
      .listeners = listeners,
      .profiler_globals = profiler[py::int_(0)],
      .profiler_flag = profiler[py::int_(1)],
  };
  open_region().configure(path_type);
  speed_up_attributes(tensor_type.ptr());
  for (py::handle boundary : boundaries) {
    // In two parts, since a double cannot hold the limits of the 64-bit integers.
    const py::float_ near(py::reinterpret_borrow<py::object>(boundary));
    const double rest = py::isinstance<py::int_>(boundary) ? (boundary - py::int_(near)).cast<double>() : 0;
    number_boundaries().push_back(static_cast<long double>(near.cast<double>()) + rest);
  }
}

void bind_memory(py::module_& module) {
  module.def("configure_pool",
             [](size_t large, size_t larger_classes, size_t slack_bytes, size_t max_idle, double slack) {
               pool().limits = {large, larger_classes, slack_bytes, max_idle, slack};
             });
  module.def("take_block", [](size_t nbytes, bool for_host) {
    py::object block = pool().take(nbytes, for_host);
    return block ? block : py::none();
  });
  module.def("foreign_block", foreign_block);
  module.def("block_extent", [](py::capsule capsule) {
    const Block* block = block_in(capsule.ptr());
    return std::pair(reinterpret_cast<uintptr_t>(block->address), block->size);
  });
  module.def("pool_bytes", [] { return std::pair(pool().used(), pool().idle()); });
}

Program::Launch launch_of(uintptr_t kernel, uint32_t tiles, uint32_t threads, double microseconds,
                          std::vector<uint32_t> slots, std::string_view bytes,
                          const std::vector<std::tuple<uint32_t, uint32_t, int>>& patches) {
  Program::Launch launch{
      {reinterpret_cast<abi::Kernel>(kernel), tiles, threads}, microseconds, std::move(slots), {}, {}};
  launch.words.resize(bytes.size() / sizeof(uint64_t));
  std::memcpy(launch.words.data(), bytes.data(), bytes.size());
  for (auto [position, value, kind] : patches) launch.patches.push_back({position, value, Program::Patch::Kind(kind)});
  return launch;
}

void bind_programs(py::module_& module) {
  module.attr("ABI_VERSION") = abi::kVersion;
  module.def("configure_ring", [](size_t scratch_bytes, uintptr_t pause) {
    ring().configure(scratch_bytes, reinterpret_cast<Ring::Pause>(pause));
  });
  module.def("synchronize", [] { wait_for_launches(ring().written()); });
  module.def("awake_workers", [] { return ring().awake_workers(); });
  py::class_<Program::Launch>(module, "Launch", py::module_local())
      .def(py::init(&launch_of))
      .def("issue", [](const Program::Launch& launch, py::list blocks) {
        issue(launch, storages_of(blocks), {}, Program::Turn::kShared);
      });
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init([](uint32_t operands, uint32_t results, uint32_t slots, std::vector<uint32_t> written,
                       int threads) { return Program{operands, results, slots, std::move(written), threads, {}}; }))
      .def("allocate",
           [](Program& self, uint32_t slot, size_t nbytes) { self.steps.push_back(Program::Allocate{slot, nbytes}); })
      .def("launch", [](Program& self, const Program::Launch& launch) { self.steps.push_back(launch); })
      .def("check", [](Program& self, uint32_t slot) { self.steps.push_back(Program::Check{slot}); })
      .def("release", [](Program& self, uint32_t slot) { self.steps.push_back(Program::Release{slot}); })
      .def("fits", &Program::fits)
      .def("run", [](const Program& self, py::handle storages, py::handle values) {
        const std::optional<Values> numbers = values_of(values);
        return numbers && self.run(storages_of(storages), *numbers, Program::Turn::kShared);
      });
}

void bind_regions(py::module_& module) {
  module.def("region_is_open", [] { return open_region().is_open(); });
  module.def("add_to_region",
             [](py::handle plan, size_t operands, py::handle storages, py::handle values, py::tuple origin) {
               std::optional<Values> numbers = values_of(values);
               if (!numbers) return false;
               const Job job{plan.ptr(),
                             operands,
                             storages_of(storages),
                             std::move(*numbers),
                             {origin[0].ptr(), origin[1].cast<bool>(), origin[2].cast<bool>()}};
               OpenRegion::Verdict verdict;
               while ((verdict = open_region().add(job)) == OpenRegion::Verdict::kUnknown) open_region().learn(job);
               return verdict == OpenRegion::Verdict::kJoined;
             });
  module.def("run_region", [] { return open_region().run(); });
  module.def("hand_over_region", [] { return open_region().hand_over(); });
  module.def("region_handed_over", [] { open_region().handed_over(); });
}

void bind_tensors(py::module_& module) {
  module.def("new_tensor", [](py::handle storage, Sizes sizes, Sizes strides, int64_t offset, py::handle dtype) {
    return to_python(make_tensor(storage.ptr(), sizes, strides, offset, dtype_of(dtype)));
  });
  module.def("storage_of", [](py::handle tensor) {
    PyObject* storage = storage_of(impl_of(tensor));
    return py::reinterpret_borrow<py::object>(storage ? storage : Py_None);
  });
  module.def("from_host", [](py::handle tensor, py::handle device) -> py::object {
    const c10::TensorImpl& plain = impl_of(tensor);
    // Python bounds the memory that waiting work holds.
    const bool may_wait = package().needs_python() || (open_region().is_open() && plain.numel() > 1 << 16);
    if (may_wait || !is_plain(plain) || !plain.is_non_overlapping_and_dense() || !is_direct(device.ptr()))
      return py::none();
    const py::object storage = upload(plain, device.ptr());
    if (!storage) return py::none();
    return to_python(make_tensor(storage.ptr(), plain.sizes(), plain.strides(), 0, plain.dtype().toScalarType()));
  });
  module.def("to_host", [](py::handle tensor) -> py::object {
    const c10::TensorImpl& ours = impl_of(tensor);
    if (ours.is_conj() || ours.is_neg() || !ours.is_non_overlapping_and_dense()) return py::none();
    const at::TensorBase plain =
        at::detail::empty_strided_cpu(ours.sizes(), ours.strides(), ours.dtype().toScalarType());
    return download(ours, plain.mutable_data_ptr()) ? to_python(plain) : py::none();
  });
}

void bind_dispatch(py::module_& module) {
  using Result = std::tuple<Sizes, Sizes, py::object, py::object>;
  module.def("connect", connect);
  module.def("intercept", [](const std::string& name, const std::string& overload, int route,
                             std::vector<bool> dynamic) { intercept(name, overload, Route(route), dynamic); });
  module.def("teach",
             [](const std::string& name, const std::string& overload, std::vector<py::object> storages,
                py::object python_plan, std::vector<Result> results, std::vector<std::pair<int, size_t>> returns,
                std::vector<size_t> numbers, int joining, std::shared_ptr<Program> program) {
               Plan plan{python_plan, {}, {}, std::move(numbers), Plan::Joining(joining), std::move(program)};
               for (auto& [sizes, strides, dtype, nbytes] : results)
                 plan.results.push_back({sizes, strides, dtype_of(dtype), nbytes});
               for (auto [kind, number] : returns) plan.returns.push_back({Plan::Return::Kind(kind), number});
               teach(name, overload, storages, std::move(plan));
             });
  module.def("forget_plans", forget_plans);
}

}  // namespace
}  // namespace eager_iree

PYBIND11_MODULE(eager_iree_core, module) {
  eager_iree::bind_memory(module);
  eager_iree::bind_programs(module);
  eager_iree::bind_regions(module);
  eager_iree::bind_tensors(module);
  eager_iree::bind_dispatch(module);
  eager_iree::accelerator::bind(module);
}
