"""Storages whose bytes the host can see, through a NumPy array, a storage object or another process.

The host may read or write those at any time, so an op on such a storage is finished before its call returns. Where the
device's memory has no address, the host gets a copy. That is then the truth: each op uploads what it uses of it, and
downloads what it writes. All this ends with the first op after the host has let go.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..compat import torch as internals
from ..core.device import Device
from ..core.storage import Storage, View, usable
from ..errors import EagerIREEError
from ..lowering.call import Signature, flatten
from .queue import queue
from .transfer import Lease
from .wrapper import DeviceTensor

active: weakref.WeakSet[Share] = weakref.WeakSet()
# Copies whose address has been given out. It must stay valid for as long as the storage lives.
_addressed: weakref.WeakKeyDictionary[Storage, np.ndarray] = weakref.WeakKeyDictionary()


class Share:
    """The host's side of a storage. `handle` is PyTorch's storage object for it, if someone holds one.

    `between_processes` is the shared memory that it has been moved to. `needed` is the size that the storage's
    tensors were made for, which is more than it has once it has been shrunk.
    """

    def __init__(self, storage: Storage, device: Device) -> None:
        self.device, self.needed = device, 0
        self.handle: Callable[[], torch.UntypedStorage | None] = lambda: None
        self.between_processes: torch.UntypedStorage | None = None
        self._leases: set[weakref.ref[Lease]] = set()
        self._show(storage)

    def _show(self, storage: Storage) -> None:
        own = self.device.host_memory(usable(storage.data))
        self._array = None if own is None else storage.data
        self.memory: np.ndarray = own[: storage.nbytes] if own is not None else self._copy(storage)

    def _copy(self, storage: Storage) -> np.ndarray:
        if not storage.nbytes:
            return np.empty(0, np.uint8)
        with internals.unobserved():
            fresh, kept = self.device.download(storage.data, 0, storage.nbytes).numpy(), _addressed.get(storage)
        if kept is None or len(kept) != len(fresh):
            return fresh
        kept[:] = fresh
        return kept

    def is_copy(self, storage: Storage) -> bool:
        """A backend may answer a write with a new array, and so leave the host with a copy at any time."""
        own = None if self._array is None else self.device.host_memory(usable(storage.data))
        return own is None or own.ctypes.data != self.memory.ctypes.data

    @property
    def in_use(self) -> bool:
        return bool(self._leases) or self.between_processes is not None or len(self.memory) < self.needed

    def lend_bytes(self) -> np.ndarray:
        lease = Lease(self._array, self.memory)
        self._leases.add(weakref.ref(lease, self._leases.discard))
        return np.asarray(lease)

    def lend(self) -> torch.UntypedStorage:
        return torch.from_numpy(self.lend_bytes()).untyped_storage()

    def keep_address(self, storage: Storage) -> None:
        if self._array is None:
            _addressed[storage] = self.memory

    def move_between_processes(self) -> None:
        if self.between_processes is None:
            moved = torch.from_numpy(self.memory).clone().share_memory_()
            self.between_processes, self.memory, self._array = moved.untyped_storage(), moved.numpy(), None

    def follow(self, storage: Storage) -> None:
        """Comes after the storage has got new memory. Arrays keep the old, as they would keep a freed tensor's."""
        self.between_processes = None
        self._show(storage)
        if (handle := self.handle()) is not None:
            internals.swap_memory(handle, self.lend())

    def check(self, stop: int) -> None:
        if stop > len(self.memory):
            raise EagerIREEError(
                f"a tensor needs {stop} bytes of a storage that has been resized to {len(self.memory)}: "
                "resize the storage again first"
            )

    def upload(self, storage: Storage, start: int, stop: int) -> None:
        if stop > start and self.is_copy(storage):
            storage.data = self.device.overwrite(usable(storage.data), start, torch.from_numpy(self.memory[start:stop]))

    def download(self, storage: Storage, start: int, stop: int) -> None:
        if stop > start and self.is_copy(storage):
            self.memory[start:stop] = self.device.download(usable(storage.data), start, stop).numpy()


def share(storage: Storage, device: Device) -> Share:
    if storage.exported is None:
        queue.finish()
        device.synchronize()
        storage.version, storage.exported = None, Share(storage, device)
        active.add(storage.exported)
    return storage.exported


def extent(view: View) -> tuple[int, int]:
    """The bytes of its storage that a tensor stretches over."""
    start = view.offset * view.layout.dtype.itemsize
    return (start, start + view.layout.nbytes) if view.layout.nbytes else (0, 0)


def _shared(values: Any) -> list[tuple[View, Share]]:
    views = (x._view for x in flatten(values) if isinstance(x, DeviceTensor))
    return [(view, view.storage.exported) for view in views if view.storage.exported is not None]


def in_step(run: Callable[[], Any], signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op so that it sees what the host has written, and the host sees what it writes."""
    shared = [] if signature.op.is_view else _shared((args, kwargs))
    if not shared:
        return run()
    computes = torch.Tag.inplace_view not in signature.op.tags
    with internals.unobserved():
        for view, found in shared:
            if found.in_use and computes:
                found.check(extent(view)[1])
                found.upload(view.storage, *extent(view))
            elif not found.in_use and view.storage.exported is found:
                found.upload(view.storage, 0, view.storage.nbytes)
                view.storage.exported = None
    results = run()
    shared = [(view, found) for view, found in shared if view.storage.exported is found]
    if shared:
        queue.finish()
        with internals.unobserved():
            for view, found in shared:
                found.device.synchronize()
                if len(found.memory) != view.storage.nbytes:
                    found.follow(view.storage)
            for view, found in _shared(signature.arguments(signature.written, args, kwargs)) if computes else ():
                found.download(view.storage, *extent(view))
    return results
