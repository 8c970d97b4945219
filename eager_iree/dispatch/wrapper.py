"""A device tensor is a storage, a layout and an offset, as in PyTorch."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, NoReturn

import torch

from ..backends.base import TorchMLIREagerBackend
from ..compat import torch as internals
from ..core import strides as st
from ..ops.context import Meta


class Storage:
    """`data` is a flat device array; None while the op that fills it waits in the queue."""

    __slots__ = ("__weakref__", "data", "nbytes")

    def __init__(self, nbytes: int, data: Any = None) -> None:
        self.nbytes = nbytes
        self.data = data


class Poison:
    """The data of a storage whose deferred op failed. Any use raises that op's error again."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self.error


class Layout:
    """All of a tensor that a plan depends on. Equal layouts are one object, and so hash quickly."""

    __slots__ = ("__weakref__", "backend", "dtype", "lazy", "meta", "nbytes", "shape", "strides")
    _known: ClassVar[weakref.WeakValueDictionary[tuple, Layout]] = weakref.WeakValueDictionary()

    def __init__(self, backend: TorchMLIREagerBackend, meta: Meta, lazy: tuple[bool, bool] | None) -> None:
        self.backend, self.meta, self.lazy = backend, meta, lazy
        self.shape, self.strides, self.dtype = meta
        self.nbytes = st.span(self.shape, self.strides) * self.dtype.itemsize

    @classmethod
    def of(cls, backend: TorchMLIREagerBackend, meta: Meta, lazy: tuple[bool, bool] | None = None) -> Layout:
        """`lazy` holds PyTorch's conjugate and negative bits, if either is set."""
        key = (id(backend), meta, lazy)
        return cls._known.get(key) or cls._known.setdefault(key, cls(backend, meta, lazy))

    @classmethod
    def like(cls, backend: TorchMLIREagerBackend, tensor: torch.Tensor) -> Layout:
        lazy = tensor.is_conj(), tensor.is_neg()
        return cls.of(backend, meta_of(tensor), lazy if any(lazy) else None)


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tuple(tensor.shape), tensor.stride(), tensor.dtype)


State = tuple[Storage, Layout, int]


class DeviceTensor(torch.Tensor):
    """The part of `TorchMLIRTensor` that the dispatcher needs. `concrete` is the class that it makes."""

    _state: State
    concrete: ClassVar[type[DeviceTensor]]


def new_tensor(storage: Storage, layout: Layout, offset: int = 0) -> DeviceTensor:
    tensor: Any = internals.make_wrapper(
        DeviceTensor.concrete, layout.shape, layout.strides, offset, None, layout.dtype
    )
    internals.refuse_pointer(tensor)
    tensor._state = (storage, layout, offset)
    if layout.lazy is not None:
        internals.set_lazy_flags(tensor, *layout.lazy)
    return tensor


def whole_tensor(storage: Storage, backend: TorchMLIREagerBackend, dtype: torch.dtype) -> DeviceTensor:
    """All of a storage, as a vector."""
    return new_tensor(storage, Layout.of(backend, Meta((storage.nbytes // dtype.itemsize,), (1,), dtype)))


def rebind(tensor: DeviceTensor, storage: Storage, layout: Layout, offset: int) -> None:
    """Changes what an existing tensor shows."""
    with torch.inference_mode(tensor.is_inference()):
        internals.set_data(tensor, new_tensor(storage, layout, offset))
    tensor._state = (storage, layout, offset)
