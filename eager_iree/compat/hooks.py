"""The functions of PyTorch and Python that we wrap, since they offer no hook. Most of their names are private."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

Function = Callable[..., Any]


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls back once a module has been imported. Importing the tracers ourselves would take seconds."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.waiting:
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, found), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                for callback in self.waiting.pop(module.__name__, ()):
                    callback()

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


_after_import = _AfterImport()


class Site(NamedTuple):
    """An attribute of a module, or of a class in it. A change takes effect when the module is imported."""

    module: str
    path: str

    def _place(self) -> tuple[Any, str]:
        *owners, name = self.path.split(".")
        return functools.reduce(getattr, owners, sys.modules[self.module]), name

    def current(self) -> Any:
        return getattr(*self._place())

    def replace(self, change: Callable[[Any], Any]) -> None:
        def apply() -> None:
            setattr(*self._place(), change(self.current()))

        if self.module in sys.modules:
            return apply()
        _after_import.waiting.setdefault(self.module, []).append(apply)
        if _after_import not in sys.meta_path:
            sys.meta_path.insert(0, _after_import)

    def wrap(self, decorator: Callable[[Function], Function], static: bool = False) -> None:
        def change(usual: Function) -> Any:
            wrapper = functools.wraps(usual)(decorator(usual))
            return staticmethod(wrapper) if static else wrapper

        self.replace(change)


AS_SUBCLASS = Site("torch", "Tensor.as_subclass")
MAKE_SUBCLASS = Site("torch", "Tensor._make_subclass")
NEW_TENSOR = Site("torch", "Tensor.__new__")
NEW_PARAMETER = Site("torch.nn", "Parameter.__new__")
# Not `forward`, which TorchScript compiles from its source.
CALL_ENCODER = Site("torch.nn", "TransformerEncoder._call_impl")

# They read their arguments' memory.
READERS = Site("torch", "set_rng_state"), Site("torch.random", "set_rng_state")
TRANSFORMED_READERS = Site("torch", "Tensor.tolist"), Site("torch", "Tensor.numpy")
SCRIPT_WRITERS = tuple(
    Site("torch._C", path)
    for path in (
        "ScriptModule.save",
        "ScriptModule.save_to_buffer",
        "ScriptModule._save_for_mobile",
        "ScriptModule._save_to_buffer_for_mobile",
        "ScriptFunction.save",
        "ScriptFunction.save_to_buffer",
        "ScriptModuleSerializer.serialize",
        "ScriptModuleSerializer.write_files",
        "_pickle_save",
        "_save_jit_module",
        "_save_jit_module_to_bytes",
        "_save_parameters",
    )
)
# They show the values of small constants.
SCRIPT_PRINTERS = tuple(Site("torch._C", f"{kind}.__repr__") for kind in ("Graph", "Node", "Value"))
# Each takes a module, and then its inputs.
EXPORT_ONNX = Site("torch.onnx._internal.torchscript_exporter.utils", "_export")
EXPORT_PROGRAM = Site("torch.export._trace", "_export")

TYPES_THAT_FX_RECORDS = Site("torch.fx.experimental.proxy_tensor", "HANDLED_TYPES")
IS_FOREIGN_TO_FAKES = Site("torch._subclasses.fake_tensor", "_check_for_subclass_arg")
MAKE_FAKE = Site("torch._subclasses.fake_tensor", "FakeTensorConverter.from_real_tensor")
DESCRIBE_FOR_DYNAMO = Site("torch._dynamo.variables.builder", "VariableBuilder.__call__")
COMPILE_FRAME = Site("torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__")
CALL_OPERATOR = Site("torch._ops", "HigherOrderOperator.__call__")

FORK_PROCESS = Site("multiprocessing.popen_fork", "Popen._launch")
START_PROCESS = Site("multiprocessing.process", "BaseProcess.start")
PREPARE_SPAWN = Site("multiprocessing.spawn", "get_preparation_data")
LAUNCH_RANK = Site(
    "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler", "SubprocessHandler._popen"
)
LOADERS = Site("torch", "load"), Site("torch.serialization", "load")


def loads_data(process: Any) -> bool:
    """Whether it is a `DataLoader`'s worker."""
    return process._target is torch.utils.data._utils.worker._worker_loop


def run_frame_uncompiled() -> object:
    """What `COMPILE_FRAME` returns so that this one call runs as Python. It counts as compiled for `fullgraph`."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    # PyTorch 2.11 keeps no such count.
    if count := getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None):
        before = count(-1)
        count(before + 1 if before >= 0 else before)
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def is_compiling_operator() -> bool:
    """True while `torch.cond` or its like has called Dynamo."""
    from torch._higher_order_ops.utils import _in_hop_compile

    return _in_hop_compile()


def operator_definition(operator: Any) -> Function | None:
    """A higher-order operator in terms of Python and ordinary ops."""
    return operator.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
