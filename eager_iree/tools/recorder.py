"""A backend that runs its kernels on another, and keeps what a replay of the launches would need."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends.base import ImportedModule, TensorMetaData, TorchMLIREagerBackend
from ..core.spec import Number, Spec
from ..runtime.runner import kernel_for


class Launch(NamedTuple):
    """`storages` index `Recorder.initial`."""

    spec: Spec
    name: str
    storages: list[int]
    scalars: Sequence[Number]


def _bytes(array: torch.Tensor) -> torch.Tensor:
    return array.reshape(-1).view(torch.uint8)


class Recorder(TorchMLIREagerBackend):
    """Its arrays are plain tensors. `initial` holds the bytes of each before its first launch."""

    def __init__(self, backend: TorchMLIREagerBackend) -> None:
        self._backend = backend
        self.launches: list[Launch] = []
        self.initial: list[torch.Tensor] = []
        self._numbers: dict[int, tuple[int, torch.Tensor]] = {}

    def number_of(self, array: torch.Tensor) -> int:
        if id(array) not in self._numbers:
            self._numbers[id(array)] = len(self.initial), array
            self.initial.append(_bytes(array).clone())
        return self._numbers[id(array)][0]

    def forget(self) -> None:
        """The plan cache keeps a backend alive, and should not keep these."""
        self.launches, self.initial, self._numbers = [], [], {}

    def compile(self, imported_module: ImportedModule) -> Callable[..., Any]:
        backend, count = self._backend, len(imported_module.spec.bindings)
        inner = kernel_for(backend, imported_module.spec, imported_module.name)
        # A subclass of the IREE backend may have compiled something other than what it was given.
        spec = getattr(inner, "spec", imported_module.spec)

        def kernel(*arguments: Any) -> list[torch.Tensor]:
            arrays, scalars = arguments[:count], arguments[count:]
            self.launches.append(Launch(spec, imported_module.name, [self.number_of(x) for x in arrays], scalars))
            uploaded = {id(array): backend.transfer_from_torch_to_device(array) for array in arrays}
            results = inner(*(uploaded[id(array)] for array in arrays), *scalars)
            written = [arrays[i] for i in imported_module.written]
            for array, result in zip(written, results if isinstance(results, list | tuple) else [results]):
                _bytes(array).copy_(_bytes(backend.transfer_from_device_to_torch(result)))
            return written

        return kernel

    def _has_attention_kernel(self) -> bool:
        return self._backend._has_attention_kernel()

    def get_torch_metadata(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> TensorMetaData:
        return TensorMetaData(size=tuple(tensor.shape), dtype=tensor.dtype)

    def transfer_from_torch_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    transfer_from_device_to_torch = transfer_from_torch_to_device

    def copy_into(self, dst: torch.Tensor, src: torch.Tensor) -> None:
        dst.copy_(src)
        self._numbers.pop(id(dst), None)  # No kernel made these values, so a replay takes them as an input.
