"""The IREE backend."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import config
from ..compiler.build import Build
from ..core.spec import Number, Spec
from ..kernels import table
from .drivers import open_device
from .base import ImportedModule, TensorMetaData, TorchMLIREagerBackend

if TYPE_CHECKING:
    from ..runtime.array import Array
    from ..runtime.hal import Driver, Launcher


class Kernel:
    """The callable that `compile` returns. The core calls `bind` once, and the launcher many times."""

    def __init__(self, device: "Driver", spec: Spec, build: Build, adopt: Callable[[Any], "Array"]) -> None:
        self._device, self.spec, self._build, self._adopt = device, spec, build, adopt

    def ready(self) -> bool:
        return self._build.done

    def bind(self, scalars: Sequence[Number]) -> "Launcher":
        """Waits for the compiler if need be."""
        grids = functools.partial(table.grids, self.spec, scalars, self._device.target)
        return self._device.launcher(self._build.module(), self._build.symbol, self.spec, grids)

    def __call__(self, *arguments: Any) -> list["Array"]:
        count = len(self.spec.bindings)
        arrays = [self._adopt(array) for array in arguments[:count]]
        self.bind(arguments[count:])(arrays)
        return [arrays[i] for i in self.spec.written]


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
        self._device = open_device(config.default_device() if device is None else device)

    @property
    def device(self) -> str:
        return self._device.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device!r})"

    def compile(self, imported_module: ImportedModule) -> Callable[..., Any]:
        table.check(imported_module.spec, self._device.target)
        owner = f"{type(self).__module__}.{type(self).__qualname__}"
        build = Build(imported_module.spec, self._device.target, owner, imported_module.name)
        imported_module.from_disk = build.from_disk
        return Kernel(self._device, imported_module.spec, build, self._adopt)

    def get_torch_metadata(self, tensor: Any, kwargs: dict[str, Any]) -> TensorMetaData:
        array = self._adopt(tensor)
        return TensorMetaData(size=array.size, dtype=array.element, requires_grad=kwargs.get("requires_grad", False))

    def transfer_from_torch_to_device(self, tensor: torch.Tensor) -> Any:
        return self._upload(_bytes_of(tensor), tuple(tensor.shape), tensor.dtype)

    def transfer_from_device_to_torch(self, tensor: Any) -> torch.Tensor:
        array = self._adopt(tensor)
        result = torch.empty(array.size, dtype=array.element, device="cpu")
        if array.nbytes:
            self._device.download(array, _bytes_of(result))
        return result

    def copy_into(self, dst: Any, src: Any) -> None:
        source = self._adopt(src)
        if self._adopt(dst) is not dst or dst.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {src!r} into {dst!r}: it must be this backend's, and of equal size")
        self._device.copy(dst, source)

    def _upload(self, data: np.ndarray, size: tuple[int, ...], dtype: torch.dtype) -> "Array":
        array = self._device.allocator(len(data) // dtype.itemsize, dtype)()
        array.size = size
        if len(data):
            self._device.upload(array, data)
        return array

    def _adopt(self, array: Any) -> "Array":
        """One of our arrays as it is, and a copy of any other DeviceArray."""
        if getattr(array, "owner", None) is self._device:
            return array
        host = np.asarray(array.to_host(), order="C")
        return self._upload(host.reshape(-1).view(np.uint8), host.shape, getattr(torch, host.dtype.name))

    def _allocator(self, count: int, dtype: torch.dtype) -> Callable[[], Any]:
        return self._device.allocator(count, dtype)

    def _borrow(self, tensor: torch.Tensor) -> Any:
        return self._device.borrow(_bytes_of(tensor), tensor.dtype)

    def _view(self, array: Any, size: tuple[int, ...], dtype: torch.dtype, start: int) -> Any:
        return array.view(size, dtype, start) if self._adopt(array) is array else None

    def _read_bytes(self, array: Any, count: int) -> bytes | None:
        data = np.empty(count, np.uint8)
        self._device.download(self._adopt(array), data)
        return data.tobytes()

    def _has_attention_kernel(self) -> bool:
        return "attention" in table.kinds(self._device.target)

    def _shares_memory_with(self, other: TorchMLIREagerBackend) -> bool:
        return type(other) is type(self) and other._device is self._device


_shared: dict[str, EagerModeIREELinalgOnTensorsBackend] = {}


def resolve_backend(device: "str | torch.device | TorchMLIREagerBackend | None") -> TorchMLIREagerBackend:
    """The backend that a `device` argument stands for. A name always gives the same one."""
    if isinstance(device, TorchMLIREagerBackend):
        return device
    if device is not None and not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a name or a TorchMLIREagerBackend instance, not {device!r}")
    name = open_device(config.default_device() if device is None else str(device)).name
    return _shared.get(name) or _shared.setdefault(name, EagerModeIREELinalgOnTensorsBackend(name))
