"""Decides how each op runs on an `iree` device, and runs the calls that the native core has not been taught."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import interrupts, ops
from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..dispatch import teaching
from ..dispatch.dispatcher import dispatch, planner, signature_of
from ..dispatch.plans import KernelPlan
from ..dispatch.scan import Invocation
from ..lowering.call import Signature, flatten
from ..native.interface import Way
from ..ops.activations import dropout
from . import memory, random
from .indices import TYPE, devices, index_of, is_ours
from .twins import Twins

aten = torch.ops.aten

# Gets a call on twins, with the function that runs it, and returns its results.
Around = Callable[[tuple, dict[str, Any], Device, Callable[[], Any]], Any]

_CPU = torch.device("cpu")
# The arguments that may be anywhere, as with CUDA. So may a CPU tensor without dimensions that is only read.
_ON_THE_HOST = ("indices", "scalars", "input_lengths", "target_lengths")
_COPIES = ("copy_", "_foreach_copy_", "copy", "_foreach_copy")
# Their definitions would ask the device for a convolution of its own.
_NOT_BY_DEFINITION = ("_convolution",)


def _dropout(op: Op, *args: Any, **outs: torch.Tensor) -> Any:
    results = dropout(*args)
    return tuple(out.resize_as_(x).copy_(x) for out, x in zip(outs.values(), results)) if outs else results


_SPECIAL: dict[str, Callable[..., Any]] = {
    "resize_": memory.resize,
    "set_": memory.set_storage,
    "is_set_to": memory.is_set_to,
    # On device tensors, the native core repeats most of its ops.
    "native_dropout": _dropout,
    "record_stream": lambda *_: None,
    "_copy_from": lambda _, source, target, *rest: target.copy_(source),
    "_efficientzerotensor": lambda _, size, **kwargs: aten.zeros.default(size, **kwargs),
    # `nn.TransformerEncoder` then keeps its padded batch, rather than making a nested tensor.
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,
}


@functools.cache
def way_of(op: Op) -> Way:
    name = internals.base_name(op)
    if op.namespace != "aten" or name in _SPECIAL or name in _NOT_BY_DEFINITION:
        return Way.PLANNED
    if internals.has_cpu_kernel(op):
        is_view = op.is_view and name not in ops.NOT_STRIDED_VIEWS
        return Way.CPU_KERNEL if is_view or name == "_fused_sdp_choice" else Way.PLANNED
    return Way.PLANNED if internals.explicit_kernel(op) is None or signature_of(op).rules else Way.DEFINITION


@interrupts.held
def decide(name: str, overload: str) -> tuple[Way, Callable[[tuple, dict[str, Any]], Any]]:
    """For the native core, which asks on an op's first call."""
    op = internals.op_named(name, overload)
    if way_of(op) is Way.PLANNED:
        signature_of(op)  # This tells the core its route.
    return way_of(op), functools.partial(run, op)


def takes(tensors: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether a call with these tensors and keywords is for an `iree` device."""
    return bool(devices) and (any(map(is_ours, tensors)) or getattr(kwargs.get("device"), "type", None) == TYPE)


def _is_whole(op: Op) -> bool:
    """Whether the op reaches the device as it is, unless autograd expands it."""
    return op.namespace in ("aten", "c10d", "_c10d_functional") or internals.has_cpu_kernel(op)


@functools.cache
def expansion(op: Op) -> Callable[..., Any] | None:
    """For those who watch ops: the definition by which this one runs, if its parts are worth seeing."""
    if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace != "aten" or op is aten.lstm.input:
        return None
    return internals.explicit_kernel(op) if way_of(op) is Way.DEFINITION else internals.implicit_kernel(op)


@functools.cache
def computes(op: Op) -> bool:
    """Whether PyTorch's dispatcher would give the op to `run`."""
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return _is_whole(op) and not is_view and way_of(op) is Way.PLANNED and internals.implicit_kernel(op) is None


@interrupts.held
def run(op: Op, args: tuple, kwargs: dict[str, Any], around: Around | None = None) -> Any:
    with contextlib.nullcontext() if internals.is_unobserved() else internals.unobserved():
        if op.namespace == "aten" and (special := _SPECIAL.get(internals.base_name(op))) is not None:
            return special(op, *args, **kwargs)
        if random.is_fill(op):
            return random.fill(op, *args, **kwargs)
        signature = signature_of(op)
        wanted = kwargs.get("device") if op.namespace == "aten" else None
        if wanted is None:
            return _on_twins(signature, _common_index(signature, args, kwargs), args, kwargs, around)
        wanted = torch.device(TYPE, index_of(wanted)) if wanted.type == TYPE else wanted
        if any(isinstance(x, torch.Tensor) and x.device != wanted for x in args):
            return _elsewhere(op, args, kwargs | {"device": wanted})
        if wanted.type != TYPE:
            raise random.wrong_generator(wanted.type, TYPE)
        if kwargs.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return _on_twins(signature, wanted.index, args, kwargs | {"device": _CPU}, around)


def _elsewhere(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The result is asked for on a device that an operand is not on."""
    if op is aten._to_copy.default:
        return memory.transfer(args, kwargs)
    definition = internals.explicit_kernel(op)
    if definition is None:
        return op(*(x.to(kwargs["device"]) if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    return definition(*args, **kwargs)


def _common_index(signature: Signature, args: tuple, kwargs: dict[str, Any]) -> int:
    """Raises if tensors that must be on one device are not."""
    named = [(name, x) for name, value in (*zip(signature.names, args), *kwargs.items()) for x in flatten(value)]
    tensors = [(name, x) for name, x in named if isinstance(x, torch.Tensor)]
    place = next((x.device for _, x in tensors if is_ours(x)), None)
    if place is None:
        if any(isinstance(x, torch.Generator) for _, x in named):
            raise random.wrong_generator("cpu", TYPE)
        return index_of(None)
    op_name = internals.base_name(signature.op)
    if signature.op.namespace != "aten" or op_name in _COPIES:
        return place.index
    for name, x in tensors:
        if x.device == place or (x.is_cpu and name not in signature.written and not x.ndim):
            continue
        if not (x.is_cpu and name in _ON_THE_HOST and (name != "indices" or "index" in op_name)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {place} and "
                f"{x.device}! (when checking argument {name} of {signature.name})"
            )
    return place.index


def _on_twins(signature: Signature, index: int, args: tuple, kwargs: dict[str, Any], around: Around | None) -> Any:
    twins, device = Twins(signature.name, index), devices[index]
    has_tensors = any(map(is_ours, flatten((args, kwargs))))
    args, kwargs = twins.enter((args, kwargs))
    with random.generator_of(signature, index, args, kwargs) as (args, kwargs):
        call = functools.partial(dispatch, signature.op, args, kwargs, None if has_tensors else device)
        results = call() if around is None else around(args, kwargs, device, call)
    if not has_tensors and signature.rules:
        _teach_factory(Invocation(signature, args, kwargs, device))
    twins.carry_back(signature.arguments(signature.written, args, kwargs))
    return twins.leave(results)


def _teach_factory(invocation: Invocation) -> None:
    """The planner teaches no call that names its device, since those are usually a composite's own."""
    plan = planner.plans.get(tuple(invocation.key))
    if type(plan) is KernelPlan:
        teaching.teach_plan(plan, invocation)


def may_share_data(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Lets `Module.to` keep each parameter's identity, on which tied weights and optimizers rely."""
    if all((x.is_cpu or is_ours(x)) and internals.is_dense_and_plain(x) for x in (target, source)):
        return True
    return internals.definition(aten._has_compatible_shallow_copy_type.default)(target, source)


def split_at(tensor: torch.Tensor, places: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    """PyTorch reads the places from host memory."""
    return internals.definition(aten.tensor_split.tensor_indices_or_sections)(tensor, places.cpu(), dim)


internals.hide_from_dynamo(run)
internals.hide_from_dynamo(decide)
