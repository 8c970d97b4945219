"""A device tensor's memory as PyTorch storage: for addresses, `torch.save` and pickling."""

import multiprocessing.context
import weakref
from typing import Any

import numpy as np
import torch

from ..compat import torch as internals
from ..control import synchronize
from ..dispatch import transfer
from ..dispatch.wrapper import DeviceTensor, Storage
from ..errors import EagerIREEError

# Tensors that share a storage get one object for it, by which `torch.save` knows that they do.
_exported: weakref.WeakKeyDictionary[Storage, weakref.ref[torch.UntypedStorage]] = weakref.WeakKeyDictionary()


class _Memory:
    """An array's bytes, for NumPy. While this lives, the array's block is not reused."""

    def __init__(self, array: Any, nbytes: int) -> None:
        self.array = array
        self.__array_interface__ = array.block.host[:nbytes].__array_interface__


def _known(storage: Storage) -> torch.UntypedStorage | None:
    """Sending a storage to another process moves it to shared memory, which is no longer ours to use."""
    known = _exported[storage]() if storage in _exported else None
    return None if known is None or known.is_shared() or known.nbytes() != storage.nbytes else known


def _in_host_memory(tensor: DeviceTensor) -> bool:
    return getattr(tensor._state[1].backend, "device", None) == "cpu" and hasattr(tensor._state[0].data, "block")


def shared_storage(tensor: DeviceTensor) -> torch.UntypedStorage:
    """The tensor's own memory, with all work on it finished."""
    synchronize()
    storage, layout, _ = tensor._state
    array = transfer.data_of(storage)
    if not _in_host_memory(tensor):
        raise EagerIREEError(
            f"a tensor on {layout.backend!r} has no address on the host: unwrap it first, as in "
            "eager_iree.unwrap(model).save_pretrained(...)"
        )
    with internals.unobserved():
        fresh = torch.from_numpy(np.asarray(_Memory(array, storage.nbytes))).untyped_storage()
    known = _known(storage)
    if known is not None and known.data_ptr() == fresh.data_ptr():
        return known
    vars(fresh)["device_storage"] = storage, layout.backend
    _exported[storage] = weakref.ref(fresh)
    return fresh


def _copied_storage(tensor: DeviceTensor) -> torch.UntypedStorage:
    storage, layout, _ = tensor._state
    copy = transfer.read_bytes(layout.backend, storage, 0, storage.nbytes).untyped_storage()
    known = _known(storage)
    if known is not None:
        return known.copy_(copy)
    _exported[storage] = weakref.ref(copy)
    return copy


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What the user or a library has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in ("_state", "_is_param")}


def stand_in(tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor to be saved in this one's place, so that loading does not need this package."""
    synchronize()
    _, layout, offset = tensor._state
    with internals.unobserved():
        storage = shared_storage(tensor) if _in_host_memory(tensor) else _copied_storage(tensor)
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
