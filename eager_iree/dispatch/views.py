"""View ops, which change metadata and launch nothing. PyTorch works them out on hollow tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from ..compat import torch as internals
from ..core import strides as st
from ..core.device import Device
from ..core.storage import Layout, Storage, View, note_write
from ..errors import EagerIREEError
from ..lowering.call import Ambient, Signature, substitute
from ..lowering.rules import filler
from .queue import queue
from .transfer import read_bytes, write_bytes
from .wrapper import DeviceTensor, new_tensor, rebind

_MAX_PLANS = 2048  # for each op
# Where these start depends on more than where their operand starts.
_ABSOLUTE = ("as_strided", "as_strided_", "view_as_real", "view_as_complex", "_reshape_alias")


def hollow(storage: Storage, layout: Layout, offset: int) -> torch.Tensor:
    nbytes = max(storage.nbytes, offset * layout.dtype.itemsize + layout.nbytes if layout.nbytes else 0)
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    tensor.set_(internals.hollow_storage(nbytes), offset, layout.shape, layout.strides)
    if layout.lazy is not None:
        internals.set_lazy_flags(tensor, *layout.lazy)
    return tensor


def _plan(signature: Signature, view: View, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The layout of each view, and how far it starts after its operand."""
    with internals.unobserved():
        source = hollow(*view)
        results = signature.op(source, *args, **kwargs)
        return substitute(
            results, lambda x: (Layout.like(view.layout.device, x), int(x.storage_offset()) - view.offset)
        )


def view_handler(signature: Signature) -> Any:
    absolute = internals.base_name(signature.op) in _ABSOLUTE or signature.name == "aten.view.dtype"
    lists = any("List" in str(argument.type) for argument in internals.schema(signature.op).arguments)
    plans: dict[tuple, Any] = {}
    in_inference_mode = torch.is_inference_mode_enabled

    def run(_: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
        source = args[0]
        try:
            storage, layout, offset = source._view
        except AttributeError:
            return signature.op(*args, **kwargs)
        key = (layout, *args[1:]) if not lists else (layout, *[tuple(x) if type(x) is list else x for x in args[1:]])
        if kwargs or absolute:
            key += (repr(kwargs), offset, storage.nbytes)
        plan = plans.get(key)
        if plan is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plan = plans[key] = _plan(signature, source._view, args[1:], kwargs)
        # A view is an inference tensor exactly if its base is.
        if source.is_inference() != in_inference_mode():
            with torch.inference_mode(source.is_inference()):
                return _make(plan, storage, offset)
        return new_tensor(storage, plan[0], offset + plan[1]) if type(plan) is tuple else _make(plan, storage, offset)

    return run


def _make(plan: Any, storage: Storage, offset: int) -> Any:
    if type(plan) is list:
        return [new_tensor(storage, layout, offset + delta) for layout, delta in plan]
    return new_tensor(storage, plan[0], offset + plan[1])


def run_in_place_view(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    tensor = args[0]
    if not isinstance(tensor, DeviceTensor):
        return signature.op(*args, **kwargs)
    layout, delta = _plan(signature, tensor._view, args[1:], kwargs)
    rebind(tensor, tensor._view.storage, layout, tensor._view.offset + delta)
    return tensor


def _grow(device: Device, storage: Storage, layout: Layout, offset: int) -> None:
    """Makes a storage large enough for a tensor, keeping its contents and its aliases."""
    size = layout.dtype.itemsize
    count = offset + layout.nbytes // size
    if layout.nbytes and count * size > storage.nbytes:
        queue.finish()
        with internals.unobserved():
            grown = Storage(count * size, device.allocator(count, layout.dtype)())
            write_bytes(device, grown, 0, read_bytes(device, storage, 0, storage.nbytes))
            if Ambient.now().fills_new_memory:
                kept = storage.nbytes // size
                fill = torch.full((count - kept,), filler(layout.dtype), dtype=layout.dtype, device="cpu")
                write_bytes(device, grown, kept * size, fill.view(torch.uint8))
        storage.data, storage.nbytes = grown.data, grown.nbytes
        note_write(storage)


def relayout(tensor: DeviceTensor, layout: Layout) -> None:
    storage, _, offset = tensor._view
    _grow(layout.device, storage, layout, offset)
    rebind(tensor, storage, layout, offset)


def run_resize(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    """`resize_` and `resize_as_`."""
    with internals.unobserved():

        def empty(x: Any) -> Any:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x

        resized = signature.op(*map(empty, args), **kwargs)
    tensor = args[0]
    if isinstance(tensor, DeviceTensor):
        relayout(tensor, Layout.like(tensor._view.layout.device, resized))
    else:
        tensor.resize_(resized.shape).as_strided_(resized.shape, resized.stride())
    return tensor


def run_set(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    tensor, *rest = args
    if not any(isinstance(x, DeviceTensor) for x in args):
        return signature.op(*args, **kwargs)
    if not all(isinstance(x, DeviceTensor) for x in args[:2]):
        raise EagerIREEError("set_ cannot share memory between the host and an IREE device: use copy_")
    own = tensor._view.layout
    if not rest:
        empty = own.meta._replace(shape=(0,), strides=(1,))
        rebind(tensor, Storage(0, own.device.allocator(0, own.dtype)()), Layout.of(own.device, empty), 0)
        return tensor
    source, *place = rest
    storage, layout, offset = source._view
    with internals.unobserved():
        # Only for PyTorch's checks: a hollow storage cannot grow.
        signature.op(torch.empty(0, dtype=own.dtype, device="cpu"), hollow(*source._view), *([0, [0]] if place else []))
    if place:
        shape = tuple(place[1])
        strides = tuple(place[2]) if len(place) > 2 and place[2] else st.dense(shape)
        torch.empty_strided(shape, strides, device="meta")
        layout = Layout.of(layout.device, layout.meta._replace(shape=shape, strides=strides))
        offset += place[0]
        _grow(layout.device, storage, layout, offset)
    rebind(tensor, storage, layout, offset)
    return tensor
