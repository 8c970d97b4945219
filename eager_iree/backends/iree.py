"""The IREE backend."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from .. import config, interrupts, native
from ..compiler import bundled, installed
from ..compiler.build import Build
from ..compiler.flags import as_flags, with_flags
from ..core.device import Array, Capabilities, Kernel, Launcher, Loans, Runner
from ..core.program import Launch, Program
from ..core.source import AtenSource
from ..core.spec import Number, Spec
from ..counters import counters
from ..kernels import table
from ..runtime.runner import ProgramRunner
from . import recording
from .adapter import AdaptedDevice, CallableKernel, CallableModule, lowering_of, parsed, source_of
from .base import ImportedModule, TensorMetaData, TorchMLIREagerBackend
from .deferring import DeferringRunner
from .drivers import open_driver
from .modules import IreeModule
from .replaying import ReplayingRunner

if TYPE_CHECKING:
    from ..native.interface import NativeLaunch
    from ..runtime.cpu.native import NativeCpuDriver
    from ..runtime.hal import Driver


_FIVE_METHODS = TorchMLIREagerBackend.__abstractmethods__
# The owner, in the disk cache, of the kernels of the backend itself.
STOCK_OWNER = f"{__name__}.EagerModeIREELinalgOnTensorsBackend"


class IreeKernel:
    """The callable that `compile` returns. It is a `Kernel` too, which lets the core bind its scalars once."""

    def __init__(self, driver: "Driver", source: Spec, build: Build) -> None:
        self._driver, self.source, self._build = driver, source, build

    def ready(self) -> bool:
        return self._build.poll()

    def wait(self) -> None:
        self._build.wait()

    def bind(self, scalars: Sequence[Number]) -> Launcher:
        grids = functools.partial(table.grids, self.source, scalars, self._build.target)
        return self._driver.launcher(self._build.module(), self._build.symbol, self.source, grids)

    def is_built(self) -> bool:
        return self._build.succeeded

    def native(self, launch: Launch) -> tuple["NativeLaunch", bool]:
        """The launch as the native core repeats it, and whether it is large enough to depend on the thread count."""
        from ..runtime.cpu.driver import thread_count

        driver, threads = cast("NativeCpuDriver", self._driver), thread_count()
        (grid,) = table.grids(self.source, launch.scalars, self._build.target, threads)
        shared = grid if threads > 1 else table.grids(self.source, launch.scalars, self._build.target, 2)[0]
        module, symbol = self._build.module(), self._build.symbol
        return driver.native_launch(module, symbol, self.source, grid, launch.slots, launch.patches), shared.groups > 1

    @interrupts.held
    def __call__(self, *arguments: Any) -> list[Array]:
        count = len(self.source.bindings)
        arrays = [self._driver.adopt(array) for array in arguments[:count]]
        self.bind(arguments[count:])(arrays)
        return [arrays[i] for i in self.source.written]


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    start = flat.storage_offset() * flat.itemsize
    # `numpy()` would stop the tensor's own storage from ever being resized, so it is given a slice of it.
    window = flat.untyped_storage()[start : start + flat.nbytes]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(window).numpy()


class EagerModeIREELinalgOnTensorsBackend(TorchMLIREagerBackend):
    """Lowers kernels through torch-mlir's linalg-on-tensors pipeline, and runs them on an IREE device.

    `device` is a key of `IREE_DEVICE_MAP`, with an optional index, as in ``vulkan:1``. `lowering` is ``"tuned"``
    or ``"upstream"``; it defaults to the subclass's attribute, and then to `EAGER_IREE_LOWERING` unless the subclass
    has a `compile` of its own. `iree_flags` go to IREE's compiler, and one that it cannot use raises `CompileError`.
    """

    def __init__(
        self, device: str | None = None, lowering: str | None = None, iree_flags: Iterable[str] | str | None = None
    ) -> None:
        config.start_logging()
        if lowering is not None:
            self.lowering = lowering
        elif not self._has_own("lowering") and not self._has_own("compile"):
            self.lowering = config.default_lowering()
        if lowering_of(self) == "upstream":
            installed.need_compilers("the upstream lowering")
        self.iree_flags = as_flags(iree_flags)
        self._driver = open_driver(config.default_device() if device is None else device)
        self._target = with_flags(self._driver.target, self.iree_flags, self._driver.try_loading)
        # The target that ops are lowered for: one that is being recorded, a bundle's, or the device's own.
        self._planned = recording.disguise() or bundled.planned_target(self._target)

    def _has_own(self, name: str) -> bool:
        """Whether a subclass, or this instance, has replaced an attribute."""
        ours = EagerModeIREELinalgOnTensorsBackend.__mro__
        return name in vars(self) or any(name in vars(cls) for cls in type(self).__mro__ if cls not in ours)

    @property
    def device(self) -> str:
        return self._driver.name

    def __repr__(self) -> str:
        options = [f"lowering={self.lowering!r}"] * (self.lowering != "tuned")
        options += [f"iree_flags={list(self.iree_flags)!r}"] * bool(self.iree_flags)
        return f"{type(self).__name__}({', '.join([repr(self.device), *options])})"

    def _build(self, source: Spec | AtenSource, name: str) -> Build:
        return Build(source, self._target, f"{type(self).__module__}.{type(self).__qualname__}", name)

    def compile(self, imported_module: Any) -> Callable[..., Any]:
        if isinstance(imported_module, ImportedModule):
            return self._compile_kernel(imported_module)
        source, name = source_of(imported_module)
        return IreeModule(self._driver, source, self._build(source, name), name)

    def _compile_kernel(self, module: ImportedModule) -> IreeKernel:
        recording.check(module.spec, self._driver.target)
        build = self._build(module.spec, module.name)
        module.from_disk = build.from_disk
        return IreeKernel(self._driver, module.spec, build)

    def get_torch_metadata(self, tensor: Any, kwargs: dict[str, Any]) -> TensorMetaData:
        array = self._driver.adopt(tensor)
        return TensorMetaData(size=array.size, dtype=array.element, requires_grad=kwargs.get("requires_grad", False))

    def transfer_from_torch_to_device(self, tensor: torch.Tensor) -> Any:
        return self._driver.array_of(_bytes_of(tensor), tuple(tensor.shape), tensor.dtype)

    def transfer_from_device_to_torch(self, tensor: Any) -> torch.Tensor:
        array = self._driver.adopt(tensor)
        result = torch.empty(array.size, dtype=array.element, device="cpu")
        if array.nbytes:
            self._driver.download(array, _bytes_of(result))
        return result

    def copy_into(self, dst: Any, src: Any) -> None:
        source = self._driver.adopt(src)
        if not self._driver.owns(dst) or dst.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {src!r} into {dst!r}: it must be this backend's, and of equal size")
        self._driver.copy(dst, source)


class IreeDevice(AdaptedDevice):
    """The IREE backend's device. Compiles and transfers still pass through the five methods, which a subclass may
    override; allocation, borrowing and parts of arrays go to the driver."""

    backend: EagerModeIREELinalgOnTensorsBackend

    def __init__(self, backend: EagerModeIREELinalgOnTensorsBackend) -> None:
        super().__init__(backend)
        self.driver = backend._driver
        self.memory = type(backend), self.driver
        self.target, planned = backend._target, backend._planned
        gpu = planned.gpu
        float64 = gpu is None or "f64" not in gpu.without
        self.capabilities = Capabilities(
            table.kinds(planned), gpu is None, float64, lowering_of(backend), gpu, self.driver.reachable_bytes
        )
        self._is_stock = not any(map(backend._has_own, _FIVE_METHODS))
        self.replays = self._is_stock and gpu is None and native.core is not None

    def _call_compile(self, module: Any) -> Callable[..., Any]:
        if not self.backend._has_own("compile"):
            return self.backend.compile(module)
        return interrupts.interruptible(lambda: self.backend.compile(module))

    def _compile(self, module: ImportedModule) -> Kernel:
        if self.capabilities.lowering == "upstream":  # The core's own copies, which are no ops of the user's.
            return self.backend._compile_kernel(module)
        function = self._call_compile(module)
        return function if isinstance(function, IreeKernel) else CallableKernel(module.spec, function)

    def _compile_module(self, source: AtenSource, name: str) -> Kernel:
        if not self.backend._has_own("compile"):
            return IreeModule(self.driver, source, self.backend._build(source, name), name)
        function = self._call_compile(parsed(source, name))
        return function if isinstance(function, IreeModule) else CallableModule(self, source, function, name)

    def dense(self, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
        return self.driver.adopt(array).view(shape, dtype)

    def keep(self, array: Array) -> Array:
        """A copy, since storages are written in place, and the result may be an argument."""
        result = self.driver.adopt(array)
        own = self.allocator(result.nbytes, torch.uint8)()
        self.driver.copy(own, result)
        return own

    def load(self, program: Program) -> Runner:
        recording.note(self, program)
        runner: ProgramRunner
        if self.replays and ReplayingRunner.takes(program):
            runner = ReplayingRunner(program, self, self._kernel)
        elif (
            self.capabilities.defers_checks
            and self._is_stock
            and self.driver.target.is_gpu
            and DeferringRunner.takes(program)
        ):
            runner = DeferringRunner(program, self, self._kernel)
        else:
            return super().load(program)
        runner.ready()
        return runner

    def allocator(self, length: int, dtype: torch.dtype) -> Callable[[], Array]:
        return self.driver.allocator(length, dtype)

    def borrow(self, flat: torch.Tensor) -> Array | None:
        return self.driver.borrow(_bytes_of(flat), flat.dtype)

    def download(self, array: Array, start: int, stop: int) -> torch.Tensor:
        if not self.driver.owns(array):
            return super().download(array, start, stop)
        return self._bytes(array.view((stop - start,), torch.uint8, start))

    def overwrite(self, array: Array, start: int, data: torch.Tensor) -> Array:
        if not self.driver.owns(array):
            return super().overwrite(array, start, data)
        with Loans(self) as loans:
            self.backend.copy_into(array.view((len(data),), torch.uint8, start), loans.array(data))
        return array

    def is_set(self, flag: Array) -> bool:
        data = np.empty(4, np.uint8)
        self.driver.download(self.driver.adopt(flag), data)
        counters.bytes_to_host += len(data)
        return bool(data.any())

    def shaped(self, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array | None:
        return array.view(shape, dtype) if self.driver.owns(array) else None

    def host_memory(self, array: Array) -> np.ndarray | None:
        return array.block.host if self.capabilities.host_memory and self.driver.owns(array) else None

    def synchronize(self) -> None:
        self.driver.synchronize()
