"""Splits a call's arguments into the key of its plan, and what changes from call to call."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..compat import torch as internals
from ..core.device import Device
from ..core.spec import Number
from ..core.storage import Layout, Storage
from ..errors import EagerIREEError
from ..lowering.call import Ambient, Call, NumberSlot, Operand, Signature, TensorSlot, flatten, substitute
from ..lowering.numbers import number_class
from .host import is_strided_cpu
from .wrapper import DeviceTensor

_STATIC = itertools.repeat(False)


class Foreign(Exception):
    """An argument is something that no plan can take."""


class Invocation:
    """One call of an op, with its real arguments. `device` is where it runs if none of its tensors says.

    `storages` and `offsets` are its operands'. The storage of a `plain` operand is empty until the call runs.
    Making one raises `Foreign`.
    """

    __slots__ = ("args", "device", "key", "kwargs", "numbers", "offsets", "plain", "signature", "storages")

    def __init__(
        self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None
    ) -> None:
        self.signature, self.args, self.kwargs, self.device = signature, args, kwargs, device
        self.key: list[object] = [signature, internals.ambient_settings(), device]
        self.storages: list[Storage] = []
        self.offsets: list[int] = []
        self.numbers: list[Number] = []
        self.plain: dict[int, torch.Tensor] = {}
        self._scan(args, signature.dynamic_positions)
        if kwargs:
            self.key += kwargs
            self._scan(kwargs.values(), map(signature.dynamic.get, kwargs))
        if len(set(self.storages)) < len(self.storages):
            self.key += self._sharing()

    def _scan(self, values: Iterable[Any], dynamic: Iterable[bool | None]) -> None:
        key = self.key
        for value, is_dynamic in zip(values, dynamic):
            kind = type(value)
            if isinstance(value, DeviceTensor):
                storage, layout, offset = value._view
                key.append(layout)
                self.storages.append(storage)
                self.offsets.append(offset)
            elif kind is int or kind is float or kind is bool:
                if is_dynamic:
                    key.append(number_class(value))
                    self.numbers.append(value)
                else:
                    key.append(value if kind is int else repr(value))
            elif kind is list or kind is tuple:
                key.append((len(value),))
                self._scan(value, _STATIC)
            elif isinstance(value, complex):
                key.append(repr(value))
            elif kind is torch.layout and value is not torch.strided:
                raise Foreign("its result is not a strided tensor")
            elif value is None or not isinstance(value, torch.Tensor):
                key.append(value)
            elif not is_strided_cpu(value) or internals.is_zero_tensor(value):
                raise Foreign("an operand is not a strided CPU tensor")
            else:
                key.append((value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()))
                self.plain[len(self.storages)] = value
                self.storages.append(Storage(0))
                self.offsets.append(0)

    def _sharing(self) -> list[tuple[int, int]]:
        """For each operand, the first with the same storage, and how far after that one it starts."""
        first: dict[Storage, int] = {}
        bases = [first.setdefault(storage, i) for i, storage in enumerate(self.storages)]
        return [(base, offset - self.offsets[base]) for base, offset in zip(bases, self.offsets)]

    def call(self) -> Call:
        """What it has in common with every invocation of the same key."""
        signature, device = self.signature, first_device((self.args, self.kwargs), self.device)
        layouts: list[Layout] = []
        kinds: list[type] = []

        def tensor_slot(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            layout = value._view.layout if isinstance(value, DeviceTensor) else Layout.like(device, value)
            if device.memory != layout.device.memory:
                raise EagerIREEError(
                    f"{signature.name} got tensors on two devices, {device.backend!r} and {layout.device.backend!r}: "
                    "move one with eager_iree.wrap(tensor, device=...)"
                )
            layouts.append(layout)
            return TensorSlot(len(layouts) - 1)

        def slot(name: str, value: Any) -> Any:
            if signature.dynamic[name] and type(value) in (int, float, bool):
                kinds.append(type(value))
                return NumberSlot(len(kinds) - 1, type(value))
            return substitute(value, tensor_slot)

        args = tuple(map(slot, signature.names, self.args))
        kwargs = {name: slot(name, value) for name, value in self.kwargs.items()}
        operands = [Operand(layout, *place) for layout, place in zip(layouts, self._sharing())]
        return Call(signature, device, Ambient.now(), args, kwargs, operands, kinds)


def first_device(arguments: object, default: Device | None) -> Device:
    """The device of the first device tensor among the arguments."""
    found = next((x._view.layout.device for x in flatten(arguments) if isinstance(x, DeviceTensor)), default)
    assert found is not None
    return found
