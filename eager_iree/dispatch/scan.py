"""Splits a call's arguments into the key of its plan, and what changes from call to call."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..backends.base import TorchMLIREagerBackend
from ..compat.torch import is_zero_tensor
from ..errors import EagerIREEError
from ..lowering.call import Call, NumberSlot, Operand, Signature, TensorSlot, flatten, substitute
from ..lowering.numbers import number_class
from .host import is_strided_cpu
from .wrapper import DeviceTensor, Layout, Storage

_STATIC = itertools.repeat(False)


class Foreign(Exception):
    """An argument is something that no plan can take."""


class Staged(Storage):
    """The storage of a plain operand, which is filled from `tensor` just before the launch."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(0)
        self.tensor = tensor


def scan(
    values: Iterable[Any], dynamic: Iterable[Any], key: list, storages: list[Storage], offsets: list, numbers: list
) -> bool:
    """Appends to the four lists, and says whether it met a plain tensor.

    This is on every op's path, hence the bare lists.
    """
    plain = False
    for value, is_dynamic in zip(values, dynamic):
        kind = type(value)
        if kind is DeviceTensor.concrete:
            storage, layout, offset = value._state
            key.append(layout)
            storages.append(storage)
            offsets.append(offset)
        elif kind is int or kind is float or kind is bool:
            if is_dynamic:
                key.append(number_class(value))
                numbers.append(value)
            else:
                key.append(value if kind is int else repr(value))
        elif kind is list or kind is tuple:
            key.append((len(value),))
            plain |= scan(value, _STATIC, key, storages, offsets, numbers)
        elif value is None or not isinstance(value, torch.Tensor | complex):
            key.append(value)
        elif isinstance(value, DeviceTensor):
            key.append(value._state[1])
            storages.append(value._state[0])
            offsets.append(value._state[2])
        elif isinstance(value, complex):
            raise Foreign("kernels do not compute in complex numbers")
        elif not is_strided_cpu(value) or is_zero_tensor(value):
            raise Foreign("an operand is not a strided CPU tensor")
        else:
            key.append((value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()))
            storages.append(Staged(value))
            offsets.append(0)
            plain = True
    return plain


def sharing(storages: Sequence[Storage], offsets: Sequence[int]) -> list[tuple[int, int]]:
    """For each operand, the first with the same storage, and how far after that one it starts."""
    first: dict[Storage, int] = {}
    bases = [first.setdefault(storage, i) for i, storage in enumerate(storages)]
    return [(base, offset - offsets[base]) for base, offset in zip(bases, offsets)]


def backend_of(arguments: Any, default: Any) -> TorchMLIREagerBackend:
    return next((x._state[1].backend for x in flatten(arguments) if isinstance(x, DeviceTensor)), default)


def call_of(
    signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any, shared: list[tuple[int, int]]
) -> Call:
    backend = backend_of((args, kwargs), backend)
    layouts: list[Layout] = []
    kinds: list[type] = []

    def tensor_slot(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        layout = value._state[1] if isinstance(value, DeviceTensor) else Layout.like(backend, value)
        if not backend._shares_memory_with(layout.backend):
            raise EagerIREEError(
                f"{signature.name} got tensors on two devices, {backend!r} and {layout.backend!r}: "
                "move one with eager_iree.wrap(tensor, device=...)"
            )
        layouts.append(layout)
        return TensorSlot(len(layouts) - 1)

    def slot(name: str, value: Any) -> Any:
        if signature.dynamic[name] and type(value) in (int, float, bool):
            kinds.append(type(value))
            return NumberSlot(len(kinds) - 1, type(value))
        return substitute(value, tensor_slot)

    template = tuple(map(slot, signature.names, args)), {name: slot(name, x) for name, x in kwargs.items()}
    return Call(signature, backend, *template, [Operand(x, *place) for x, place in zip(layouts, shared)], kinds)
