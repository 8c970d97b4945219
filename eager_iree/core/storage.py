"""A device tensor is a storage, a layout and an offset, as in PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import torch

from . import strides as st

if TYPE_CHECKING:
    from .device import Array, Device

_MAX_KNOWN_LAYOUTS = 8192


class Meta(NamedTuple):
    shape: st.Shape
    strides: st.Shape
    dtype: torch.dtype


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Storage:
    """Flat device memory. `data` is its array, or None while the op that fills it waits in the queue.

    Every write raises `version`. It is None once the address has been given out, since writes then go unseen.
    `exported` is its `dispatch.sharing.Share`, while the host may see its bytes.

    The native core makes these too, and uses their slots directly. It knows the memory only as a `block` of its
    pool, for which `array_over` makes an array when Python first wants one; and it finds a tensor's `device` here.
    """

    __slots__ = ("__weakref__", "_data", "block", "device", "exported", "nbytes", "version")
    array_over: ClassVar[Callable[[Any, int], Array]]
    _data: Array
    block: object
    device: Device

    def __init__(self, nbytes: int, data: Array = None) -> None:
        self.nbytes = nbytes
        self.data = data
        self.version: int | None = 0
        self.exported: Any = None

    @property
    def data(self) -> Array:
        if self._data is None and self.block is not None:
            self._data = Storage.array_over(self.block, self.nbytes)
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        self._data, self.block = array, array.block.handle if isinstance(array, InBlock) else None


class InBlock:
    """Marks the arrays whose `block.handle` is the native core's name for their memory, or None."""

    __slots__ = ()
    block: Any


def note_write(storage: Storage) -> None:
    if storage.version is not None:
        storage.version += 1


class Poison:
    """The data of a storage whose deferred op failed. Any use raises that op's error again."""

    def __init__(self, error: BaseException) -> None:
        self._error = copy.copy(error)

    def raise_again(self) -> NoReturn:
        # A copy: the traceback of the one that is raised may hold this very storage.
        raise copy.copy(self._error)

    def __getattr__(self, name: str) -> NoReturn:
        self.raise_again()


def usable(data: Array) -> Array:
    """A storage's data, unless that is poisoned."""
    if isinstance(data, Poison):
        data.raise_again()
    return data


class Layout:
    """All of a tensor that a plan depends on. Layouts compare by identity, which hashes quickly; equal ones are
    nearly always one object, and where they are not, a plan is made twice."""

    __slots__ = ("device", "dtype", "lazy", "meta", "nbytes", "shape", "strides")
    _known: ClassVar[dict[tuple, Layout]] = {}

    def __init__(self, device: Device, meta: Meta, lazy: tuple[bool, bool] | None) -> None:
        self.device, self.meta, self.lazy = device, meta, lazy
        self.shape, self.strides, self.dtype = meta
        self.nbytes = st.span(self.shape, self.strides) * self.dtype.itemsize

    @classmethod
    def of(cls, device: Device, meta: Meta, lazy: tuple[bool, bool] | None = None) -> Layout:
        """`lazy` holds PyTorch's conjugate and negative bits, if either is set."""
        key = (device, meta, lazy)
        found = cls._known.get(key)
        if found is None:
            if len(cls._known) >= _MAX_KNOWN_LAYOUTS:
                cls._known = {}
            found = cls._known[key] = cls(device, meta, lazy)
        return found

    @classmethod
    def like(cls, device: Device, tensor: torch.Tensor) -> Layout:
        lazy = tensor.is_conj(), tensor.is_neg()
        return cls.of(device, meta_of(tensor), lazy if any(lazy) else None)


class View(NamedTuple):
    """What a device tensor shows. `offset` counts elements."""

    storage: Storage
    layout: Layout
    offset: int = 0
