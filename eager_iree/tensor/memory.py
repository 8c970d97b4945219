"""A device tensor's memory as PyTorch storage: for NumPy, addresses, `torch.save` and other processes."""

import functools
import multiprocessing.context
import operator
import weakref
from typing import Any

import numpy as np
import torch

from .. import interrupts
from ..compat import torch as internals
from ..control import synchronize
from ..core.device import Device
from ..core.storage import Storage, usable
from ..dispatch import sharing, transfer
from ..dispatch.wrapper import DeviceTensor
from .labels import label_of, make_subclass

_NUMPY = {getattr(torch, name): np.dtype(name) for name in "bool uint8 int32 int64 float16 float32 float64".split()}
# `torch.save` knows the tensors that share a storage by its object.
_saved: weakref.WeakKeyDictionary[Storage, weakref.ref[torch.UntypedStorage]] = weakref.WeakKeyDictionary()


def _is_current(known: torch.UntypedStorage, storage: Storage) -> bool:
    """Sending a storage object to another process moves it to memory that is not the tensor's."""
    return not known.is_shared() and known.nbytes() == storage.nbytes


@interrupts.held
def storage_object(storage: Storage, device: Device) -> torch.UntypedStorage:
    """What `untyped_storage` gives. It stays in step with the device for as long as it lives."""
    with internals.unobserved():
        share = sharing.share(storage, device)
        share.keep_address(storage)
        if share.between_processes is not None:
            return share.between_processes
        handle = share.handle()
        if handle is None or not _is_current(handle, storage):
            handle = share.lend()
            share.handle = weakref.ref(handle)
            # Not a subclass: PyTorch saves and sends storages by their exact type.
            vars(handle).update(
                device_storage=(storage, device),
                resizable=lambda: True,
                resize_=functools.partial(_resize, storage, device),
                share_memory_=functools.partial(share_between_processes, storage, device),
            )
        return handle


@interrupts.held
def _resize(storage: Storage, device: Device, size: int) -> torch.UntypedStorage:
    size = operator.index(size)
    if size < 0:
        raise RuntimeError(f"a storage cannot be resized to {size} bytes")
    if size != storage.nbytes:
        with internals.unobserved():
            share = sharing.share(storage, device)
            if share.between_processes is not None:
                raise RuntimeError("Trying to resize storage that is not resizable")
            resized = Storage(size, device.allocator(size, torch.uint8)())
            transfer.write_bytes(device, resized, 0, transfer.read_bytes(device, storage, 0, min(size, storage.nbytes)))
            share.needed = max(share.needed, storage.nbytes)
            storage.data, storage.nbytes = resized.data, size
            share.follow(storage)
    return storage_object(storage, device)


@interrupts.held
def share_between_processes(storage: Storage, device: Device) -> torch.UntypedStorage:
    with internals.unobserved():
        sharing.share(storage, device).move_between_processes()
    return storage_object(storage, device)


def is_between_processes(storage: Storage) -> bool:
    return storage.exported is not None and storage.exported.between_processes is not None


def laid_over(memory: torch.UntypedStorage, tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor that lies in `memory` as `tensor` does in its own storage."""
    storage, layout, offset = view = tensor._view
    if storage.exported is not None:
        storage.exported.check(sharing.extent(view)[1])
    plain = torch.empty(0, dtype=layout.dtype, device="cpu")
    plain.set_(memory, offset if layout.nbytes else 0, layout.shape, layout.strides)
    if layout.lazy is not None:
        internals.set_lazy_flags(plain, *layout.lazy)
    return plain


@interrupts.held
def alias(tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor that shares this one's values, for as long as it or an array of it lives."""
    storage, layout, _ = tensor._view
    with internals.unobserved():
        return laid_over(sharing.share(storage, layout.device).lend(), tensor).requires_grad_(tensor.requires_grad)


@interrupts.held
def array(tensor: DeviceTensor, force: bool) -> np.ndarray:
    """`alias(tensor).numpy()`. A loop may ask for each small result, so the usual case makes no tensor."""
    storage, layout, _ = view = tensor._view
    if layout.dtype not in _NUMPY or layout.lazy is not None or not layout.nbytes or tensor.requires_grad:
        plain = alias(tensor)
        with internals.unobserved():
            return plain.numpy(force=force)
    share, (start, stop) = sharing.share(storage, layout.device), sharing.extent(view)
    share.check(stop)
    strides = [stride * layout.dtype.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, _NUMPY[layout.dtype], share.lend_bytes(), start, strides)


def present_bytes(storage: Storage, device: Device) -> torch.UntypedStorage:
    """The storage's bytes, to be read at once. They are copied only if the host cannot address them."""
    synchronize()
    if storage.exported is not None or device.host_memory(usable(storage.data)) is not None:
        return storage_object(storage, device)
    copy = transfer.read_bytes(device, storage, 0, storage.nbytes).untyped_storage()
    known = _saved[storage]() if storage in _saved else None
    if known is not None and _is_current(known, storage):
        return known.copy_(copy)
    _saved[storage] = weakref.ref(copy)
    return copy


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What the user or a library has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in ("_view", "_is_param")}


@interrupts.held
def stand_in(tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor to be saved in this one's place, so that loading does not need this package."""
    storage, layout, _ = tensor._view
    # PyTorch shares the arguments of a process that is being spawned, rather than copying them.
    if multiprocessing.context.get_spawning_popen() is not None:
        share_between_processes(storage, layout.device)
    with internals.unobserved():
        plain = laid_over(present_bytes(storage, layout.device), tensor)
        return relabelled_as(plain, tensor)


def relabelled_as(values: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A leaf that shows `values`, with the user's class for `tensor`, its attributes and its `requires_grad`."""
    label = label_of(tensor)
    if label is not None:
        values = make_subclass(label, values)
    if isinstance(tensor, torch.nn.Parameter) and not isinstance(values, torch.nn.Parameter):
        values = torch.nn.Parameter(values, False)
    vars(values).update(own_attributes(tensor))
    return values.requires_grad_(tensor.requires_grad)
