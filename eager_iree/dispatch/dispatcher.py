"""Decides, once per op, which way its calls go."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import interrupts, locks, ops
from ..compat import torch as internals
from ..compat.torch import Op
from ..config import debug_level, log
from ..core.device import Device
from ..counters import counters
from ..lowering.call import Signature
from ..native.interface import Route
from . import draws, sharing, teaching, views
from .describing import describe_call
from .expansions import CORRECTED
from .plans import Planner
from .reading import to_host
from .scan import first_device
from .wrapper import DeviceTensor, device_of, whole_tensor

aten = torch.ops.aten

Handler = Callable[[Signature, Sequence[Any], dict[str, Any], Device | None], Any]

# By the op's id, which hashes more quickly than the op.
_routes: dict[int, tuple[Signature, Handler]] = {}


@interrupts.held
def dispatch(op: Op, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None = None) -> Any:
    """Runs one op. `device` is where it runs if none of its tensors says."""
    signature, handler = _routes.get(id(op)) or _route(op)
    counters.ops += 1
    if device is None and sharing.active:
        return sharing.in_step(lambda: handler(signature, args, kwargs, None), signature, args, kwargs)
    return handler(signature, args, kwargs, device)


planner = Planner(dispatch)
_run_planned = planner.run


def signature_of(op: Op) -> Signature:
    return (_routes.get(id(op)) or _route(op))[0]


def _route(op: Op) -> tuple[Signature, Handler]:
    with locks.core:
        signature = Signature(op)
        handler, route = _choose_handler(signature)
        if route is not None and debug_level() < 2:
            teaching.teach_route(signature, route)
        if op.namespace == "aten" and "device" in signature.names:
            handler = _honouring_device(handler)
        return _routes.setdefault(id(op), (signature, _logged(handler) if debug_level() >= 2 else handler))


def _logged(handler: Handler) -> Handler:
    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
        log.debug("%s", describe_call(signature.name, args, kwargs))
        return handler(signature, args, kwargs, device)

    return run


def _honouring_device(handler: Handler) -> Handler:
    """A result that is asked for on another of PyTorch's devices is PyTorch's to make."""

    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
        wanted = kwargs.get("device")
        if wanted is None or wanted.type == "cpu":
            return handler(signature, args, kwargs, device)
        name = internals.base_name(signature.op)
        needs_values = wanted.type != "meta" and not (name.endswith("_like") or name.startswith("new_"))

        def plain(x: Any) -> Any:
            if not isinstance(x, DeviceTensor):
                return x
            if needs_values or x is not args[0]:
                counters.host_reads += 1
                return to_host(x)
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

        return signature.op(*map(plain, args), **kwargs)

    return run


def _choose_handler(signature: Signature) -> tuple[Handler, Route | None]:
    """How Python runs the op, and how the native core can, if it can."""
    op = signature.op
    name = internals.base_name(op) if op.namespace == "aten" else ""
    if op.namespace in ("c10d", "_c10d_functional"):
        from . import collectives  # Some builds of PyTorch have no `torch.distributed`.

        return collectives.run_in_group if op.namespace == "c10d" else collectives.run_functional, None
    if name in _SPECIAL:
        return _SPECIAL[name], _SPECIAL_ROUTES.get(name)
    if draws.is_draw(op):
        return draws.draw, None
    expand = internals.implicit_kernel(op)
    if op in CORRECTED:
        return lambda _, args, kwargs, device: CORRECTED[op](*args, **kwargs), None
    if expand is not None and not signature.rules:
        aliases = any(argument.alias_info is not None for argument in internals.schema(op).arguments)
        if aliases and not internals.tracks_its_views(op):
            return _expand_aliasing(expand), Route.IMPLICIT_ALIASING
        return lambda _, args, kwargs, device: expand(*args, **kwargs), Route.IMPLICIT
    if torch.Tag.inplace_view in op.tags:
        return views.run_in_place_view, None
    if name in ops.VIEWS or (name and op.is_view and name not in ops.NOT_STRIDED_VIEWS):
        return views.view_handler(signature), Route.VIEW
    lists = [a.name for a in internals.schema(op).arguments if str(a.type) == "List[Tensor]"]
    loops = name.startswith("_foreach_") and bool(signature.rules) and not signature.outs
    if set(lists) & set(signature.written):
        return _run_on_lists, Route.EXPLICIT if loops else None
    return _run_planned, Route.EXPLICIT if loops else Route.PLANNED if signature.rules else None


def _expand_aliasing(expand: Callable[..., Any]) -> Any:
    """In inference mode `reshape` and the like arrive whole, and nothing has tracked their views yet."""

    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
        if device is not None:  # A rule's own temporaries need no tracking.
            return expand(*args, **kwargs)
        with internals.tracking_views():
            return expand(*args, **kwargs)

    return run


def _run_on_lists(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    """PyTorch leaves it to the kernels of `_foreach_` ops to mark their tensors as modified."""
    results = _run_planned(signature, args, kwargs, device)
    internals.increment_versions(signature.arguments(signature.written, args, kwargs))
    return results


def _read(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    if isinstance(args[0], DeviceTensor):
        counters.host_reads += 1
        args = (to_host(args[0]), *args[1:])
    return signature.op(*args, **kwargs)


def _copy(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    """A copy to a plain tensor, or between devices, is a transfer."""
    target, source = args[:2]
    here = device_of(target)
    if isinstance(source, DeviceTensor) and (here is None or here.memory != source._view.layout.device.memory):
        args = (target, to_host(source), *args[2:])
    if isinstance(target, DeviceTensor):
        return _run_planned(signature, args, kwargs, device)
    return signature.op(*args, **kwargs)


def _set(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    """The `untyped_storage()` of a device tensor stands for all of that tensor's storage."""
    owner = getattr(args[1], "device_storage", None) if len(args) > 1 else None
    if owner is not None and isinstance(args[0], DeviceTensor):
        args = (args[0], whole_tensor(owner[0], owner[1], args[0].dtype), *args[2:])
        signature = signature_of(aten.set_.source_Tensor_storage_offset if args[2:] else aten.set_.source_Tensor)
    return views.run_set(signature, args, kwargs, device)


def _same_memory(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> bool:
    if not any(isinstance(x, DeviceTensor) for x in args):
        return bool(signature.op(*args))
    if not all(isinstance(x, DeviceTensor) for x in args):
        return False
    first, second = ((x._view.storage, x._view.layout.meta, x._view.offset) for x in args)
    return first == second


def _storage_numel(tensor: torch.Tensor) -> int:
    nbytes = tensor._view.storage.nbytes if isinstance(tensor, DeviceTensor) else tensor.untyped_storage().nbytes()
    return nbytes // tensor.dtype.itemsize


def _new_tangent(
    signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None
) -> torch.Tensor:
    """Forward-mode autograd's zeros: for each item of a batch, a storage laid out as the primal's is."""
    batch, primal = args[0].shape[: kwargs.get("self_num_batch_dims", 0)], args[1]
    count = _storage_numel(primal)
    zeros = dispatch(aten.zeros.default, ([*batch, count],), {"dtype": primal.dtype}, first_device(args, device))
    strides = (*zeros.stride()[:-1], *primal.stride())
    return zeros.as_strided((*batch, *primal.shape), strides, primal.storage_offset())


_SPECIAL_ROUTES = {"_local_scalar_dense": Route.READ, "copy_": Route.PLANNED}
_SPECIAL: dict[str, Handler] = {
    "_local_scalar_dense": _read,
    "_assert_async": _read,
    "copy_": _copy,
    "resize_": views.run_resize,
    "resize_as_": views.run_resize,
    "set_": _set,
    "is_set_to": _same_memory,
    "is_same_size": lambda _, args, kwargs, device: args[0].shape == args[1].shape,
    "_has_same_storage_numel": lambda _, args, kwargs, device: _storage_numel(args[0]) == _storage_numel(args[1]),
    "_new_zeros_with_same_feature_meta": _new_tangent,
    "is_pinned": lambda *_: False,
}
