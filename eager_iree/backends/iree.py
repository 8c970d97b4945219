"""The IREE backend."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import config, interrupts
from ..compiler.build import Build
from ..core.device import Array, Capabilities, Kernel, Launcher, Loans
from ..core.spec import Number, Spec
from ..counters import counters
from ..kernels import table
from .adapter import AdaptedDevice, CallableKernel
from .base import ImportedModule, TensorMetaData, TorchMLIREagerBackend
from .drivers import open_driver

if TYPE_CHECKING:
    from ..runtime.hal import Driver


class IreeKernel:
    """The callable that `compile` returns. It is a `Kernel` too, which lets the core bind its scalars once."""

    def __init__(self, driver: "Driver", source: Spec, build: Build) -> None:
        self._driver, self.source, self._build = driver, source, build

    def ready(self) -> bool:
        return self._build.poll()

    def wait(self) -> None:
        self._build.wait()

    def bind(self, scalars: Sequence[Number]) -> Launcher:
        grids = functools.partial(table.grids, self.source, scalars, self._driver.target)
        return self._driver.launcher(self._build.module(), self._build.symbol, self.source, grids)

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

    `device` is a key of `IREE_DEVICE_MAP`, with an optional index, as in ``vulkan:1``.
    """

    def __init__(self, device: str | None = None) -> None:
        config.start_logging()
        self._driver = open_driver(config.default_device() if device is None else device)

    @property
    def device(self) -> str:
        return self._driver.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device!r})"

    def compile(self, imported_module: ImportedModule) -> Callable[..., Any]:
        table.check(imported_module.spec, self._driver.target)
        owner = f"{type(self).__module__}.{type(self).__qualname__}"
        build = Build(imported_module.spec, self._driver.target, owner, imported_module.name)
        imported_module.from_disk = build.from_disk
        return IreeKernel(self._driver, imported_module.spec, build)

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
        target = self.driver.target
        float64 = target.gpu is None or "f64" not in target.gpu.without
        self.capabilities = Capabilities(table.kinds(target), backend.device == "cpu", float64)

    def _compile(self, module: ImportedModule) -> Kernel:
        if type(self.backend).compile is EagerModeIREELinalgOnTensorsBackend.compile:
            function = self.backend.compile(module)
        else:
            function = interrupts.interruptible(lambda: self.backend.compile(module))
        return function if isinstance(function, IreeKernel) else CallableKernel(module.spec, function)

    def allocator(self, length: int, dtype: torch.dtype) -> Callable[[], Array]:
        return self.driver.allocator(length, dtype)

    def borrow(self, flat: torch.Tensor) -> Array | None:
        return self.driver.borrow(_bytes_of(flat), flat.dtype)

    def download(self, array: Array, start: int, stop: int) -> torch.Tensor:
        if not self.driver.owns(array):
            return super().download(array, start, stop)
        return self._bytes(array.view((stop - start,), torch.uint8, start))

    def overwrite(self, array: Array, start: int, data: torch.Tensor) -> None:
        if not self.driver.owns(array):
            return super().overwrite(array, start, data)
        with Loans(self) as loans:
            self.backend.copy_into(array.view((len(data),), torch.uint8, start), loans.array(data))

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
