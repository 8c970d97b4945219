"""For backends over NumPy arrays: from a launch's flat storages to its kernel's function, and back.

`str(imported_module)` is a function of operands that are already laid out as (outer, row) matrices, and
returns the values to store. `HostLaunch` gathers the first and scatters the second.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ..core import dtypes
from ..core.spec import Number, Spec

_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _as_numpy(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def element_type(name: str) -> np.dtype:
    """The NumPy type for one of a spec's dtypes."""
    return _as_numpy(dtypes.BY_NAME[name])


def torch_dtype(array: np.ndarray) -> torch.dtype:
    return getattr(torch, array.dtype.name)


def from_torch(tensor: torch.Tensor) -> np.ndarray:
    """A copy of a plain tensor, bfloat16 included."""
    # Copied before `numpy()`, which would stop the original's storage from ever being resized.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().view(_as_numpy(tensor.dtype)).reshape(tensor.shape)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy of an array."""
    tensor = torch.empty(array.size, dtype=torch_dtype(array), device="cpu")
    tensor.view(torch.uint8).numpy()[:] = array.flatten().view(np.uint8)
    return tensor.reshape(array.shape)


class HostLaunch:
    """One call of a kernel. `arguments` are those of the callable that `compile` returns."""

    def __init__(self, spec: Spec, arguments: Sequence[Any]) -> None:
        self._spec, self._given = spec, arguments[: len(spec.bindings)]
        self._storages = [_reinterpret(x, element_type(b.dtype)) for x, b in zip(self._given, spec.bindings)]
        self._geometry = spec.geometry(arguments[len(spec.bindings) :])
        self._groups = [range(group.start, group.stop) for group in spec.groups]

    def _axes(self, access: int | None) -> list[range]:
        """For each axis of an operand, the loop dimensions that it runs over."""
        if self._spec.operand_rank == 3:
            batch, m, n, k = self._groups
            return [batch, m, k] if access == 0 else [batch, k, n] if access == 1 else [batch, m, n]
        if self._spec.operand_rank == 1:
            return self._groups[:1]
        per_row = access is not None and self._spec.accesses[access].per_row
        return [self._groups[0], range(0)] if per_row else self._groups

    def _shape(self, access: int | None) -> list[int]:
        return [math.prod(self._geometry.sizes[dim] for dim in axis) for axis in self._axes(access)]

    def _positions(self, access: int) -> np.ndarray:
        offset, strides = self._geometry.accesses[access]
        positions = np.array(offset, np.int64)
        for axis in self._axes(access):
            for dim in axis:
                positions = positions[..., None] + np.arange(self._geometry.sizes[dim]) * strides[dim]
        return positions.reshape(self._shape(access))

    def operands(self) -> dict[int, np.ndarray]:
        """The function's arguments in order, by node. A ``take`` node's is the storage that it indexes."""
        return {number: self._operand(number) for number in self._spec.parameters}

    def _operand(self, number: int) -> np.ndarray:
        op, dtype, _, attr = self._spec.nodes[number]
        if op == "scalar":
            value: Number = self._geometry.values[attr[0]]
            return np.array(value, element_type(dtype))
        if op == "position":
            return self._positions(attr[0])
        storage = self._storages[attr[0]]
        return storage.copy() if op == "take" else storage[self._positions(attr[1])]

    def store(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Writes the function's results in place, and gives what the kernel must return."""
        values = dict(zip(self._spec.results, results, strict=True))
        for store in self._spec.stores:
            shape = self._shape(store.access)
            at = self._positions(store.access or 0) if store.index is None else values[store.index]
            chosen = np.broadcast_to(True if store.mask is None else values[store.mask], shape)
            at, value = (np.broadcast_to(x, shape)[chosen] for x in (at, values[store.value]))
            if store.combine is None:
                self._storages[store.binding][at] = value
            else:
                _COMBINERS[store.combine].at(self._storages[store.binding], at, value)
        return [self._given[binding] for binding in self._spec.written]


def _reinterpret(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    data = array.reshape(-1).view(np.uint8)
    return data[: len(data) - len(data) % dtype.itemsize].view(dtype)
