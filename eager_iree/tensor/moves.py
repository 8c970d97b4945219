"""`wrap` and `unwrap`."""

import collections.abc
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import interrupts, native
from ..backends.resolving import DeviceLike, resolve
from ..compat import torch as internals
from ..core import strides as st
from ..core.device import Device
from ..dispatch.reading import from_host, to_host
from ..dispatch.wrapper import DeviceTensor, device_of
from ..errors import EagerIREEError
from . import guards, labels
from .memory import own_attributes, relabelled_as


@interrupts.held
def _copy(tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
    """The tensor's values on `device`, or on the host, without gaps and without history."""
    guards.install()
    with internals.unobserved():
        plain = to_host(tensor) if isinstance(tensor, DeviceTensor) else tensor.detach().cpu()
        if internals.is_zero_tensor(plain) or not st.is_dense(plain.shape, plain.stride()):
            plain = plain.clone()
        plain = plain.resolve_conj().resolve_neg()
        return plain if device is None else from_host(device, plain)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
        return _copy(tensor, device)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.origin, ctx.device, ctx.destination = device_of(inputs[0]), inputs[0].device, inputs[1]

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:  # type: ignore[override]
        return _Move.apply(tangent, ctx.destination)

    @staticmethod
    def vmap(info: Any, dims: Any, tensor: torch.Tensor, device: Any) -> tuple[torch.Tensor, int]:  # type: ignore[override]
        return _Move.apply(tensor, device), dims[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        moved = gradient if device_of(gradient) is ctx.origin else _Move.apply(gradient, ctx.origin)
        return moved.to(ctx.device), None


def _is_container(tensor: torch.Tensor) -> bool:
    """Whether it is another library's tensor that says which tensors it is made of, as a quantised weight does."""
    return not isinstance(tensor, DeviceTensor) and not tensor.is_nested and internals.has_parts(tensor)


def _move_parts(tensor: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    parts = internals.parts_of(tensor)
    moved = {name: move(part) for name, part in parts.items()}
    if all(moved[name] is part for name, part in parts.items()):
        return tensor
    if not tensor.is_leaf and torch.is_grad_enabled():
        raise EagerIREEError(f"gradients cannot flow through the move of a {type(tensor).__name__}: detach it first")
    twin = internals.with_parts(tensor, moved).requires_grad_(tensor.requires_grad and tensor.is_leaf)
    vars(twin).update({name: value for name, value in vars(tensor).items() if name not in vars(twin)})
    if tensor.is_leaf and tensor.grad is not None:
        twin.grad = move(tensor.grad)
    return twin


@interrupts.held
def _move(tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
    if _is_container(tensor):
        return _move_parts(tensor, lambda part: _move(part, device))
    if device_of(tensor) is device:
        return tensor
    label = labels.label_of(tensor)
    if (not tensor.is_leaf and torch.is_grad_enabled()) or internals.is_transformed(tensor):
        with internals.without_subclass_functions():
            moved: torch.Tensor = _Move.apply(tensor, device)
        if label is not None:
            moved = moved.as_subclass(label)
            vars(moved).update(own_attributes(tensor))
        return moved
    if isinstance(tensor, torch.nn.Parameter) or label is not None:
        # A parameter that is moved in inference mode can still be trained afterwards.
        with torch.inference_mode(tensor.is_inference()), internals.without_subclass_functions():
            moved = relabelled_as(_copy(tensor, device), tensor).requires_grad_(tensor.requires_grad and tensor.is_leaf)
    else:
        moved = _copy(tensor, device).requires_grad_(tensor.requires_grad and tensor.is_leaf)
    if tensor.is_leaf and tensor.grad is not None:
        moved.grad = _move(tensor.grad, device)
    return moved


def _require_movable(tensor: torch.Tensor) -> None:
    if isinstance(tensor, DeviceTensor):
        return
    if torch.nn.parameter.is_lazy(tensor):
        raise EagerIREEError("a lazy module has no parameters to wrap yet: call it once first")
    if tensor.is_meta:
        raise EagerIREEError("a meta tensor has no values to wrap")
    if _is_container(tensor):
        for part in internals.parts_of(tensor).values():
            _require_movable(part)
        return
    if internals.has_own_dispatch(tensor) and not tensor.is_nested:
        raise EagerIREEError(
            f"a {type(tensor).__name__} runs its own ops and has no __tensor_flatten__, and so cannot be wrapped: "
            "make it from wrapped tensors, or move it with .to(eager_iree.device())"
        )
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        kind = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else str(tensor.layout)
        raise EagerIREEError(f"only dense, strided tensors can be wrapped, and this one is {kind}")


def move_tensor(tensor: torch.Tensor, device: DeviceLike) -> torch.Tensor:
    if isinstance(tensor, DeviceTensor):
        return tensor if device is None else _move(tensor, resolve(device))
    _require_movable(tensor)
    if _is_container(tensor):
        return _move_parts(tensor, lambda part: move_tensor(part, device))
    return _move(tensor, resolve(device))


def _to_plain(tensor: torch.Tensor) -> torch.Tensor:
    return _move(tensor, None)


def _move_module(module: torch.nn.Module, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """A parameter keeps its identity where it can, so that an optimizer made earlier still holds it."""
    tables = [table for child in module.modules() for table in internals.module_tables(child)]
    places = [(table, name) for table in tables for name, tensor in table.items() if tensor is not None]
    for table, name in places:
        if move is not _to_plain:
            _require_movable(table[name])
    done: dict[int, tuple[torch.Tensor | None, torch.Tensor]] = {}
    for table, name in places:
        old = table[name]
        if id(old) not in done:
            new = move(old)
            swapped = new is not old and isinstance(old, torch.nn.Parameter) and _swap(old, new)
            done[id(old)] = (None, old) if swapped else (old, new)
            if new is not old:
                internals.move_hooks(old, done[id(old)][1])
        table[name] = done[id(old)][1]
    internals.reapply(module)


@interrupts.held
def _swap(old: torch.Tensor, new: torch.Tensor) -> bool:
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # A graph, a view or a weak reference holds the old one.
        return False
    return True


def _map(value: Any, move: Callable[[torch.Tensor], torch.Tensor], seen: dict[int, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        if id(value) not in seen:
            seen[id(value)] = move(value)
        return seen[id(value)]
    if isinstance(value, torch.nn.Module):
        _move_module(value, move)
        return value
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):  # Its batch sizes stay on the host, as with a GPU.
        return type(value)(*(x if x is value.batch_sizes else _map(x, move, seen) for x in value))
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_map(item, move, seen) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, collections.abc.Mapping):
        mapped = copy.copy(value) if isinstance(value, collections.abc.MutableMapping) else dict(value)
        for key, item in value.items():
            mapped[key] = _map(item, move, seen)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, _map(getattr(value, field.name), move, seen))
        return twin
    return value


def _is_bare(tensor: torch.Tensor) -> bool:
    """Whether moving it is only a copy. A loop may move each small input and result, so the native core does that."""
    return internals.is_unobserved() and not tensor.requires_grad and tensor.grad is None


def _unwrap_quickly(tensor: DeviceTensor) -> torch.Tensor | None:
    return native.core.to_host(tensor) if native.core and _is_bare(tensor) and not vars(tensor) else None


def _wrap_quickly(tensor: torch.Tensor, device: DeviceLike) -> torch.Tensor | None:
    found = resolve(device)
    if not (found.replays and _is_bare(tensor)):
        return None
    guards.install()
    return None if native.core is None else native.core.from_host(tensor, found)


def wrap(obj: Any, device: DeviceLike = None) -> Any:
    """Moves tensors to an IREE device, like `.to(device)`.

    A tensor is copied with its dtype, dense strides and `requires_grad`; a leaf stays a leaf, and
    gradients flow back through any other. A module is changed in place and returned, with tied weights
    still tied. Lists, tuples, mappings and dataclasses are mapped, and anything else is returned as it is.

    `device` is a name in `IREE_DEVICE_MAP` or a backend. It defaults to `EAGER_IREE_DEVICE`, or ``cpu``;
    but then a tensor that is already on a device stays there.
    """
    if type(obj) is torch.Tensor and (moved := _wrap_quickly(obj, device)) is not None:
        return moved
    backend = resolve(device).backend
    return _map(obj, lambda tensor: move_tensor(tensor, None if device is None else backend), {})


def unwrap(obj: Any) -> Any:
    """The inverse of `wrap`. The result never shares memory with the device."""
    if type(obj) is DeviceTensor.concrete and (moved := _unwrap_quickly(obj)) is not None:
        return moved
    return _map(obj, _to_plain, {})


internals.hide_from_dynamo(wrap)
internals.hide_from_dynamo(unwrap)
