"""The ops that give a device tensor its memory, or move it between devices."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import interrupts
from ..compat import torch as internals
from ..compat.torch import Op
from ..core import strides as st
from ..core.device import Device
from ..core.storage import Layout, Meta, Storage
from ..dispatch import views
from ..dispatch.reading import from_host, to_host
from ..dispatch.wrapper import DeviceTensor, whole_tensor
from .indices import TYPE, core, devices, index_of, is_ours
from .twins import on_device, twin_of

aten = torch.ops.aten


@interrupts.held
def allocate(device: Device, nbytes: int) -> Storage:
    storage = Storage(nbytes, device.allocator(nbytes, torch.uint8)())
    storage.device = device
    return storage


@interrupts.held
def grow(storage: Storage, nbytes: int) -> None:
    if nbytes > storage.nbytes:
        whole = whole_tensor(storage, storage.device, torch.uint8)
        views.relayout(whole, Layout.of(storage.device, Meta((nbytes,), (1,), torch.uint8)))


def _show(tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: st.Shape, strides: st.Shape) -> None:
    span = st.span(shape, strides)
    if span and (nbytes := (offset + span) * tensor.itemsize) > storage.nbytes():
        storage.resize_(nbytes)
    core().show(tensor, storage, shape, strides, offset)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def resize(op: Op, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    resized = op(_meta(tensor), *args, **kwargs)
    twin = twin_of(tensor)
    if tensor.untyped_storage().resizable() and tensor.untyped_storage().nbytes():
        # The dispatcher knows what new memory must hold when algorithms are deterministic.
        views.relayout(twin, Layout.like(twin._view.layout.device, resized))
    _show(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), tuple(resized.shape), resized.stride())
    return tensor


def set_storage(op: Op, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    source: Any = args[0] if args else torch.UntypedStorage(0, device=tensor.device)
    place: Sequence[Any] = args[1:]
    if source.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on different device '
            f'"{source.device}".  This is no longer allowed; the devices must match.'
        )
    if isinstance(source, torch.Tensor):
        op(_meta(tensor), _meta(source))  # For PyTorch's checks.
        source, place = source.untyped_storage(), [source.storage_offset(), source.shape, source.stride()]
    offset, shape, *given = place or [0, [source.nbytes() // tensor.itemsize]]
    strides = tuple(given[0]) if given and given[0] else st.dense(tuple(shape))
    torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
    if offset < 0:
        raise RuntimeError(f"Tensor: invalid storage offset {offset}")
    _show(tensor, source, offset, tuple(shape), strides)
    return tensor


def is_set_to(op: Op, first: torch.Tensor, second: torch.Tensor) -> bool:
    places = [(x.untyped_storage(), x.storage_offset(), x.shape, x.stride()) for x in (first, second)]
    return places[0][0] is places[1][0] and places[0][1:] == places[1][1:]


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    tensor = twin_of(tensor) if is_ours(tensor) else tensor
    return to_host(tensor) if isinstance(tensor, DeviceTensor) else tensor


def transfer(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """`_to_copy` to another device. As with CUDA, the host makes any change of dtype or layout."""
    source, wanted = on_host(args[0]), kwargs["device"]
    stays = kwargs.get("dtype", source.dtype) is source.dtype and source.is_cpu and not kwargs.get("pin_memory")
    stays &= kwargs.get("memory_format", torch.preserve_format) is torch.preserve_format
    stays &= kwargs.get("layout", torch.strided) is torch.strided and not internals.is_zero_tensor(source)
    if not stays or source.is_conj() or source.is_neg() or not st.is_dense(tuple(source.shape), source.stride()):
        source = aten._to_copy.default(source, **kwargs | {"device": torch.device("cpu")})
    if wanted.type != TYPE:
        return source.to(wanted)
    index = index_of(wanted)
    return on_device(from_host(devices[index], source), index)
