"""Decides, once per op, which way its calls go."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import ops
from ..backends.base import TorchMLIREagerBackend
from ..compat import torch as internals
from ..compat.torch import Op
from ..counters import counters
from ..lowering.call import Signature
from . import host, views
from ..runtime import observe
from . import plans as planned
from .expansions import CORRECTED
from .queue import queue
from .reading import to_host
from .scan import backend_of
from .wrapper import DeviceTensor, whole_tensor

aten = torch.ops.aten

_signatures: dict[int, Signature] = {}


def dispatch(op: Op, args: Sequence[Any], kwargs: dict[str, Any], backend: TorchMLIREagerBackend | None = None) -> Any:
    """Runs one op. `backend` is where it runs if none of its tensors says."""
    signature = _signatures.get(id(op)) or signature_of(op)
    counters.ops += 1
    return signature.handler(signature, args, kwargs, backend)


_run_planned = planned.planned_handler(dispatch)


def signature_of(op: Op) -> Signature:
    if id(op) not in _signatures:
        signature = Signature(op)
        signature.handler = observe.logged(_choose_handler(signature))
        _signatures.setdefault(id(op), signature)
    return _signatures[id(op)]


def _choose_handler(signature: Signature) -> Any:
    op = signature.op
    name = internals.base_name(op) if op.namespace == "aten" else ""
    if op.namespace in ("c10d", "_c10d_functional"):
        from . import collectives  # Some builds of PyTorch have no `torch.distributed`.

        return collectives.run_in_group if op.namespace == "c10d" else collectives.run_functional
    if name in _SPECIAL:
        return _SPECIAL[name]
    if name in ops.RANDOM:
        return _draw
    expand = internals.implicit_kernel(op)
    if op in CORRECTED:
        return lambda _, args, kwargs, backend: CORRECTED[op](*args, **kwargs)
    if expand is not None and not signature.rules:
        aliases = any(argument.alias_info is not None for argument in internals.schema(op).arguments)
        if aliases and not internals.tracks_its_views(op):
            return _expand_aliasing(expand)
        return lambda _, args, kwargs, backend: expand(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return views.run_in_place_view
    if name in ops.VIEWS or (name and op.is_view and name not in ops.NOT_STRIDED_VIEWS):
        return views.view_handler(signature)
    lists = [a.name for a in internals.schema(op).arguments if str(a.type) == "List[Tensor]"]
    return _run_on_lists if set(lists) & set(signature.written) else _run_planned


def _expand_aliasing(expand: Callable[..., Any]) -> Any:
    """In inference mode `reshape` and the like arrive whole, and nothing has tracked their views yet."""

    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
        if backend is not None:  # A rule's own temporaries need no tracking.
            return expand(*args, **kwargs)
        with internals.tracking_views():
            return expand(*args, **kwargs)

    return run


def _run_on_lists(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
    """PyTorch leaves it to the kernels of `_foreach_` ops to mark their tensors as modified."""
    results = _run_planned(signature, args, kwargs, backend)
    internals.increment_versions(signature.arguments(signature.written, args, kwargs))
    return results


def _draw(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
    """PyTorch's generator draws the numbers, so that a seed gives eager's stream on every device."""
    backend, name = backend_of((args, kwargs), backend), internals.base_name(signature.op)
    if name.endswith("_like") and isinstance(args[0], DeviceTensor):
        with internals.unobserved():
            args = (torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="cpu"), *args[1:])
    queue.finish()
    results = host.run_on_host(signature, backend, args, kwargs, overwrites=name in ops.RANDOM_FILLS)
    counters.random_draws[signature.name] += 1
    return results


def _read(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
    if isinstance(args[0], DeviceTensor):
        counters.host_reads += 1
        args = (to_host(args[0]), *args[1:])
    return signature.op(*args, **kwargs)


def _copy(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
    """A copy to a plain tensor, or between devices, is a transfer."""
    target, source = args[:2]
    if isinstance(source, DeviceTensor):
        here = isinstance(target, DeviceTensor) and target._state[1].backend._shares_memory_with(
            source._state[1].backend
        )
        if not here:
            args = (target, to_host(source), *args[2:])
    if isinstance(target, DeviceTensor):
        return _run_planned(signature, args, kwargs, backend)
    return signature.op(*args, **kwargs)


def _convert(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
    """`.to()` stays on the device unless it asks for another of PyTorch's."""
    if kwargs.get("device") is None or kwargs["device"].type == "cpu":
        return _run_planned(signature, args, kwargs, backend)
    return _read(signature, args, kwargs, backend)


def _set(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
    """The `untyped_storage()` of a device tensor stands for all of that tensor's storage."""
    owner = getattr(args[1], "device_storage", None) if len(args) > 1 else None
    if owner is not None and isinstance(args[0], DeviceTensor):
        args = (args[0], whole_tensor(owner[0], owner[1], args[0].dtype), *args[2:])
        signature = signature_of(aten.set_.source_Tensor_storage_offset if args[2:] else aten.set_.source_Tensor)
    return views.run_set(signature, args, kwargs, backend)


def _same_memory(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> bool:
    if not any(isinstance(x, DeviceTensor) for x in args):
        return bool(signature.op(*args))
    return all(isinstance(x, DeviceTensor) for x in args) and args[0]._state == args[1]._state


def _storage_numel(tensor: torch.Tensor) -> int:
    nbytes = tensor._state[0].nbytes if isinstance(tensor, DeviceTensor) else tensor.untyped_storage().nbytes()
    return nbytes // tensor.dtype.itemsize


def _new_tangent(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> torch.Tensor:
    """Forward-mode autograd's zeros: for each item of a batch, a storage laid out as the primal's is."""
    batch, primal = args[0].shape[: kwargs.get("self_num_batch_dims", 0)], args[1]
    count = _storage_numel(primal)
    zeros = dispatch(aten.zeros.default, ([*batch, count],), {"dtype": primal.dtype}, backend_of(args, backend))
    strides = (*zeros.stride()[:-1], *primal.stride())
    return zeros.as_strided((*batch, *primal.shape), strides, primal.storage_offset())


_SPECIAL: dict[str, Any] = {
    "_local_scalar_dense": _read,
    "_assert_async": _read,
    "copy_": _copy,
    "_to_copy": _convert,
    "resize_": views.run_resize,
    "resize_as_": views.run_resize,
    "set_": _set,
    "is_set_to": _same_memory,
    "is_same_size": lambda _, args, kwargs, backend: args[0].shape == args[1].shape,
    "_has_same_storage_numel": lambda _, args, kwargs, backend: _storage_numel(args[0]) == _storage_numel(args[1]),
    "_new_zeros_with_same_feature_meta": _new_tangent,
    "is_pinned": lambda *_: False,
}
