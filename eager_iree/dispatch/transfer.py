"""Moves storages between the host and a backend, and counts the bytes. It never waits for the queue."""

from typing import Any

import torch

from ..backends.base import TorchMLIREagerBackend
from ..core import strides as st
from ..counters import counters
from .wrapper import DeviceTensor, Layout, Poison, Storage, new_tensor

# Below this size a copy is as quick as borrowing.
BORROW_BYTES = 1 << 14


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


def upload(backend: TorchMLIREagerBackend, flat: torch.Tensor, borrow: bool = False) -> Any:
    """With `borrow`, the array may share the tensor's memory, and must be used at once."""
    array = backend._borrow(flat) if borrow and flat.nbytes >= BORROW_BYTES else None
    if array is None:
        counters.bytes_to_device += flat.nbytes
        array = backend.transfer_from_torch_to_device(flat)
    return array


def to_device(backend: TorchMLIREagerBackend, tensor: torch.Tensor) -> DeviceTensor:
    """A device tensor with a plain tensor's values and strides."""
    flat = flat_span(tensor)
    return new_tensor(Storage(flat.nbytes, upload(backend, flat)), Layout.like(backend, tensor))


def data_of(storage: Storage) -> Any:
    if isinstance(storage.data, Poison):
        raise storage.data.error
    return storage.data


def _bytes(backend: TorchMLIREagerBackend, array: Any) -> torch.Tensor:
    values = backend.transfer_from_device_to_torch(array)
    counters.bytes_to_host += values.nbytes
    return values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)


def read_bytes(backend: TorchMLIREagerBackend, storage: Storage, start: int, stop: int) -> torch.Tensor:
    """A uint8 tensor that owns a copy of this range of a storage."""
    if stop <= start:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    part = backend._view(data_of(storage), (stop - start,), torch.uint8, start)
    return _bytes(backend, storage.data)[start:stop].clone() if part is None else _bytes(backend, part)


def is_set(backend: TorchMLIREagerBackend, flag: Storage) -> bool:
    """Whether the int32 that a storage starts with is not zero."""
    data = backend._read_bytes(flag.data, 4)
    if data is None:
        return bool(read_bytes(backend, flag, 0, 4).any())
    counters.bytes_to_host += len(data)
    return any(data)


def write_bytes(backend: TorchMLIREagerBackend, storage: Storage, start: int, data: torch.Tensor) -> None:
    if not len(data):
        return
    target = backend._view(data_of(storage), (len(data),), torch.uint8, start)
    if target is None:
        target, whole = storage.data, _bytes(backend, storage.data)
        whole[start : start + len(data)] = data
        data = whole.view(backend.get_torch_metadata(target, {}).dtype)
    backend.copy_into(target, upload(backend, data, borrow=True))


def view_bytes(data: torch.Tensor, layout: Layout, start: int = 0) -> torch.Tensor:
    """A plain tensor with `layout` over the bytes `data`, from byte `start`."""
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    return tensor.set_(data.untyped_storage(), start // layout.dtype.itemsize, layout.shape, layout.strides)
