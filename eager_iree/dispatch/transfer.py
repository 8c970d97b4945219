"""Moves storages between the host and a device. It never waits for the queue."""

import numpy as np
import torch

from ..core import strides as st
from ..core.device import Array, Device
from ..core.storage import Layout, Storage, note_write, usable
from .wrapper import DeviceTensor, new_tensor


class Lease:
    """Bytes for NumPy. While this lives, the host may use them, and the device does not reuse them."""

    def __init__(self, array: Array, memory: np.ndarray) -> None:
        self.array, self.memory = array, memory
        self.__array_interface__ = memory.__array_interface__


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Where a plain tensor starts and stops in its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + st.span(tensor.shape, tensor.stride()) * tensor.itemsize


def flat_span(tensor: torch.Tensor) -> torch.Tensor:
    """The stretch of a plain tensor's storage from its first element to its last, as it lies."""
    start, stop = byte_range(tensor)
    # A slice of the storage, since a backend that calls `numpy()` on the whole stops it from ever being resized.
    window = tensor.untyped_storage()[start:stop]
    if window.nbytes() < stop - start:
        raise RuntimeError(f"a tensor of shape {list(tensor.shape)} reaches past the end of its storage")
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(window)


def to_device(device: Device, tensor: torch.Tensor, given_up: bool = False) -> DeviceTensor:
    """A device tensor with a plain tensor's values and strides; and with its memory, if that is `given_up`."""
    flat = flat_span(tensor)
    array = device.borrow(flat) if given_up and flat.nbytes else None
    return new_tensor(
        Storage(flat.nbytes, device.upload(flat) if array is None else array), Layout.like(device, tensor)
    )


def lend_bytes(device: Device, storage: Storage, start: int, stop: int) -> torch.Tensor | None:
    """A uint8 tensor over this range of a storage itself, if the host can address that."""
    memory = device.host_memory(usable(storage.data)) if stop > start and storage.exported is None else None
    if memory is None:
        return None
    device.synchronize()
    return torch.from_numpy(np.asarray(Lease(storage.data, memory[start:stop])))


def read_bytes(device: Device, storage: Storage, start: int, stop: int) -> torch.Tensor:
    """A uint8 tensor that owns a copy of this range of a storage."""
    if stop <= start:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if (share := storage.exported) is not None:
        share.check(stop)
        if share.is_copy(storage):
            return torch.from_numpy(share.memory[start:stop]).clone()
    return device.download(usable(storage.data), start, stop)


def write_bytes(device: Device, storage: Storage, start: int, data: torch.Tensor) -> None:
    if len(data):
        note_write(storage)
        storage.data = device.overwrite(usable(storage.data), start, data)
        if (share := storage.exported) is not None and share.is_copy(storage):
            share.memory[start : start + len(data)] = data.numpy()


def view_bytes(data: torch.Tensor, layout: Layout, start: int = 0) -> torch.Tensor:
    """A plain tensor with `layout` over the bytes `data`, from byte `start`."""
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    return tensor.set_(data.untyped_storage(), start // layout.dtype.itemsize, layout.shape, layout.strides)
