"""The PyTorch tensor that stands for a view of device memory."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from .. import native
from ..compat import torch as internals
from ..core.device import Device
from ..core.storage import Layout, Meta, Storage, View


class Mode:
    """Marks our modes among those on PyTorch's stacks."""


class DeviceTensor(torch.Tensor):
    """The part of `TorchMLIRTensor` that the dispatcher needs. `concrete` is the class that it makes.

    On the portable path each tensor holds its `_view`. With the native core, that is read from PyTorch's own fields.
    """

    _view: View
    concrete: ClassVar[type[DeviceTensor]]


def new_tensor(storage: Storage, layout: Layout, offset: int = 0) -> DeviceTensor:
    tensor: Any
    if native.core is not None:
        storage.device = layout.device
        tensor = native.core.new_tensor(storage, layout.shape, layout.strides, offset, layout.dtype)
    else:
        tensor = internals.make_wrapper(DeviceTensor.concrete, layout.shape, layout.strides, offset, None, layout.dtype)
        internals.refuse_pointer(tensor)
        tensor._view = View(storage, layout, offset)
    if layout.lazy is not None:
        internals.set_lazy_flags(tensor, *layout.lazy)
    return tensor


def device_of(tensor: torch.Tensor) -> Device | None:
    return tensor._view.layout.device if isinstance(tensor, DeviceTensor) else None


def whole_tensor(storage: Storage, device: Device, dtype: torch.dtype) -> DeviceTensor:
    """All of a storage, as a vector."""
    return new_tensor(storage, Layout.of(device, Meta((storage.nbytes // dtype.itemsize,), (1,), dtype)))


def rebind(tensor: DeviceTensor, storage: Storage, layout: Layout, offset: int) -> None:
    """Changes what an existing tensor shows."""
    with torch.inference_mode(tensor.is_inference()):
        internals.set_data(tensor, new_tensor(storage, layout, offset))
    if native.core is None:
        tensor._view = View(storage, layout, offset)
