"""The core's `Device` over a backend's five methods."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from .. import interrupts, locks
from ..compat import torch as internals
from ..config import LOWERINGS, log
from ..core import dtypes
from ..core.device import Array, Capabilities, Invoker, Kernel, Launcher, Lowering, Runner
from ..core.program import Dense, Invoke, Program
from ..core.source import AtenSource
from ..core.spec import Number, Spec
from ..core.storage import usable
from ..counters import counters
from ..kernels import table
from ..runtime.runner import ProgramRunner
from .base import ImportedModule, TorchMLIREagerBackend
from .host_views import element_type
from .modules import check_shapes

NAME_ATTRIBUTE = "torch.debug_module_name"


class CallableKernel:
    """What a backend's `compile` returned, as a `Kernel`."""

    def __init__(self, source: Spec, function: Callable[..., Array]) -> None:
        self.source, self._function = source, function

    def ready(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def bind(self, scalars: Sequence[Number]) -> Launcher:
        def launch(arrays: Sequence[Array]) -> Sequence[Array]:
            results = self._function(*map(usable, arrays), *scalars)
            return results if isinstance(results, list | tuple) else [results]

        return launch


class CallableModule:
    """What a backend's `compile` returned for an upstream module, as an `UpstreamKernel`."""

    def __init__(self, device: "AdaptedDevice", source: AtenSource, function: Callable[..., Array], name: str) -> None:
        self._device, self.source, self._function, self._name = device, source, function, name

    def ready(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def invoker(self, step: Invoke) -> Invoker:
        device = self._device
        types: list[Any] = [(x.shape if type(x) is Dense else (), x.dtype) for x in step.operands]

        def invoke(operands: Sequence[Array]) -> Sequence[Array]:
            with internals.unobserved():
                results = self._function(*[device.dense(array, *kind) for array, kind in zip(operands, types)])
                results = results if isinstance(results, list | tuple) else [results]
                check_shapes(step, [device.backend.get_torch_metadata(x, {}).size for x in results], self._name)
                return [device.keep(array) for array in results]

        return invoke


def parsed(source: AtenSource, name: str) -> Any:
    """A `torch_mlir.ir.Module` for a backend's `compile`. It is named as torch-mlir's own tools expect."""
    from torch_mlir import ir

    from ..compat.torch_mlir import shared_context

    module = ir.Module.parse(source.text, shared_context())
    module.operation.attributes[NAME_ATTRIBUTE] = ir.StringAttr.get(name, module.context)
    return module


def source_of(module: Any) -> tuple[AtenSource, str]:
    """The inverse of `parsed`, for a module that may have been changed since. The name is no part of the source,
    so that ops with equal modules share a kernel."""
    attributes = module.operation.attributes
    if NAME_ATTRIBUTE not in attributes:
        return AtenSource(str(module)), "a module"
    named = attributes[NAME_ATTRIBUTE]
    del attributes[NAME_ATTRIBUTE]
    source = AtenSource(str(module))
    attributes[NAME_ATTRIBUTE] = named
    return source, named.value


def lowering_of(backend: TorchMLIREagerBackend) -> Lowering:
    if backend.lowering not in LOWERINGS:
        raise ValueError(f"lowering must be {' or '.join(map(repr, LOWERINGS))}, not {backend.lowering!r}")
    return cast(Lowering, backend.lowering)


def _reinterpreted(array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array | None:
    """The same memory in another shape or type, for the two kinds of array that are known to allow it."""
    wanted = element_type(dtypes.NAMES[dtype])
    if isinstance(array, np.ndarray):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return data[: math.prod(shape) * dtype.itemsize].view(wanted).reshape(shape)
    if "iree.runtime" in sys.modules and type(array) is sys.modules["iree.runtime"].DeviceArray:
        from ..compat import iree_runtime

        iree_runtime.disable_leak_checker()  # Plans keep such arrays until the process ends.
        return iree_runtime.reinterpreted(array, shape, wanted)
    return None


class AdaptedDevice:
    """It moves whole arrays, since the five methods reach no part of one.

    On the upstream lowering it never writes an array in place, since a module's result may be its argument.
    """

    replays = False

    def __init__(self, backend: TorchMLIREagerBackend) -> None:
        self.backend = backend
        self.memory: object = self
        lowering = lowering_of(backend)
        self.capabilities = Capabilities(table.kinds(None) if lowering == "tuned" else frozenset(), lowering=lowering)
        self.kernels: dict[Spec | AtenSource, Kernel] = {}

    def load(self, program: Program) -> Runner:
        runner = ProgramRunner(program, self, self._kernel)
        runner.ready()
        return runner

    def _kernel(self, source: Spec | AtenSource, name: str) -> Kernel:
        with locks.core:
            if source not in self.kernels:
                if isinstance(source, AtenSource):
                    kernel = self._compile_module(source, name)
                    from_disk = getattr(kernel, "from_disk", False)
                else:
                    module = ImportedModule(source, name)
                    kernel, from_disk = self._compile(module), module.from_disk
                self.kernels[source] = kernel
                counters.disk_hits += from_disk
                counters.compiles += not from_disk
                if not from_disk:
                    log.info("compiling for %s, as no cached kernel is:\n%s", name, source)
            return self.kernels[source]

    def _compile(self, module: ImportedModule) -> Kernel:
        return CallableKernel(module.spec, interrupts.interruptible(lambda: self.backend.compile(module)))

    def _compile_module(self, source: AtenSource, name: str) -> Kernel:
        module = parsed(source, name)
        return CallableModule(self, source, interrupts.interruptible(lambda: self.backend.compile(module)), name)

    def dense(self, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
        """An array's bytes as an upstream module's argument. An array of an unknown kind passes through the host."""
        found = self.backend.get_torch_metadata(array, {})
        if shape == (None,):
            shape = (math.prod(found.size) * found.dtype.itemsize // dtype.itemsize,)
        if (found.size, found.dtype) == (shape, dtype):
            return array
        shared = _reinterpreted(array, shape, dtype)
        if shared is None:
            return self.upload(self._bytes(array)[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape))
        return shared

    def keep(self, array: Array) -> Array:
        """An upstream module's result, as the data of a storage."""
        return array

    def allocator(self, length: int, dtype: torch.dtype) -> Callable[[], Array]:
        def allocate() -> Array:
            with internals.unobserved():
                return self.backend.transfer_from_torch_to_device(torch.zeros(length, dtype=dtype, device="cpu"))

        return allocate

    def upload(self, flat: torch.Tensor) -> Array:
        counters.bytes_to_device += flat.nbytes
        return self.backend.transfer_from_torch_to_device(flat)

    def borrow(self, flat: torch.Tensor) -> Array | None:
        return None

    def _bytes(self, array: Array) -> torch.Tensor:
        values = self.backend.transfer_from_device_to_torch(array)
        counters.bytes_to_host += values.nbytes
        return values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)

    def download(self, array: Array, start: int, stop: int) -> torch.Tensor:
        return self._bytes(array)[start:stop].clone()

    def overwrite(self, array: Array, start: int, data: torch.Tensor) -> Array:
        whole = self._bytes(array)
        whole[start : start + len(data)] = data
        changed = self.upload(whole.view(self.backend.get_torch_metadata(array, {}).dtype))
        if self.capabilities.lowering == "upstream":
            return changed
        self.backend.copy_into(array, changed)
        return array

    def is_set(self, flag: Array) -> bool:
        with internals.unobserved():
            return bool(self.download(flag, 0, 4).any())

    def shaped(self, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array | None:
        return None

    def host_memory(self, array: Array) -> np.ndarray | None:
        return None

    def synchronize(self) -> None:
        pass
