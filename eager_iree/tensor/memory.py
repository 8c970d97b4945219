"""A device tensor's memory as PyTorch storage: for addresses, `torch.save` and pickling."""

import multiprocessing.context
import weakref
from typing import Any

import numpy as np
import torch

from .. import interrupts
from ..compat import torch as internals
from ..control import synchronize
from ..core.device import Array
from ..core.storage import Storage, usable
from ..dispatch import transfer
from ..dispatch.wrapper import DeviceTensor
from ..errors import EagerIREEError


class _Memory:
    """An array's bytes, for NumPy. While this lives, the array's memory is not reused."""

    def __init__(self, array: Array, memory: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = memory.__array_interface__


def _known(storage: Storage) -> torch.UntypedStorage | None:
    """Sending a storage to another process moves it to shared memory, which is no longer ours to use."""
    known = None if storage.exported is None else storage.exported()
    return None if known is None or known.is_shared() or known.nbytes() != storage.nbytes else known


def _host_memory(tensor: DeviceTensor) -> np.ndarray | None:
    storage, layout, _ = tensor._view
    return layout.device.host_memory(usable(storage.data))


@interrupts.held
def shared_storage(tensor: DeviceTensor) -> torch.UntypedStorage:
    """The tensor's own memory, with all work on it finished."""
    synchronize()
    storage, layout, _ = tensor._view
    memory = _host_memory(tensor)
    if memory is None:
        raise EagerIREEError(
            f"a tensor on {layout.device.backend!r} has no address on the host: unwrap it first, as in "
            "eager_iree.unwrap(model).save_pretrained(...)"
        )
    storage.version = None
    with internals.unobserved():
        fresh = torch.from_numpy(np.asarray(_Memory(storage.data, memory[: storage.nbytes]))).untyped_storage()
    known = _known(storage)
    if known is not None and known.data_ptr() == fresh.data_ptr():
        return known
    vars(fresh)["device_storage"] = storage, layout.device
    storage.exported = weakref.ref(fresh)
    return fresh


def _copied_storage(tensor: DeviceTensor) -> torch.UntypedStorage:
    storage, layout, _ = tensor._view
    copy = transfer.read_bytes(layout.device, storage, 0, storage.nbytes).untyped_storage()
    known = _known(storage)
    if known is not None:
        return known.copy_(copy)
    storage.exported = weakref.ref(copy)
    return copy


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What the user or a library has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in ("_view", "_is_param")}


@interrupts.held
def stand_in(tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor to be saved in this one's place, so that loading does not need this package."""
    synchronize()
    _, layout, offset = tensor._view
    with internals.unobserved():
        storage = _copied_storage(tensor) if _host_memory(tensor) is None else shared_storage(tensor)
        plain = torch.empty(0, dtype=layout.dtype, device="cpu")
        plain.set_(storage, offset if tensor.numel() else 0, layout.shape, layout.strides)
    if layout.lazy is not None:
        internals.set_lazy_flags(plain, *layout.lazy)
    if isinstance(tensor, torch.nn.Parameter):
        plain = torch.nn.Parameter(plain, tensor.requires_grad)
    # A child that is being spawned gets the storage's file descriptor, which must stay open until it starts.
    child = multiprocessing.context.get_spawning_popen()
    if child is not None:
        vars(child).setdefault("eager_iree_storages", []).append(storage)
    vars(plain).update(own_attributes(tensor))
    return plain.requires_grad_(tensor.requires_grad)
