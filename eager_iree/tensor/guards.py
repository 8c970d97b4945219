"""The few places where PyTorch reads a tensor's memory, or acts on its behalf, without asking the tensor.

They are covered when the first tensor is wrapped, not on import, and treat plain tensors as before.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import interrupts
from ..compat import hooks
from ..compat import torch as internals
from ..compat.torch import Op
from ..dispatch import autocast
from ..dispatch.expansions import CORRECTED
from ..dispatch.reading import to_host
from ..dispatch.wrapper import DeviceTensor
from ..lowering.call import substitute
from ..ops.own import define_own_ops
from . import exporting, forking, labels, tracers
from .state import FunctionMode, out_of_the_way, state

_SHALLOW_COPY = torch.ops.aten._has_compatible_shallow_copy_type.default
_SET_TO_WINDOW = torch.ops.aten.set_.source_Tensor_storage_offset
_READ_INDICES = torch.ops.aten.sparse_coo_tensor.indices, torch.ops.aten._validate_sparse_coo_tensor_args.default


def _may_share_data(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Makes `plain.data = wrapped` an error: PyTorch would leave `plain` with a null pointer."""
    if isinstance(source, DeviceTensor) != isinstance(target, DeviceTensor):
        return False
    return internals.definition(_SHALLOW_COPY)(target, source)


def _set_to_window(target: torch.Tensor, source: torch.Tensor, offset: int, *layout: Any) -> torch.Tensor:
    """PyTorch would pass on the source's own storage object, which is empty."""
    if not isinstance(source, DeviceTensor):
        return internals.definition(_SET_TO_WINDOW)(target, source, offset, *layout)
    if not isinstance(target, DeviceTensor):
        return torch.ops.aten.set_.source_Tensor(target, source)  # Refused, with the reason.
    if not source.is_contiguous():
        raise RuntimeError("passed in tensor to be used as storage must be contiguous")
    token = torch.UntypedStorage(0)
    vars(token)["device_storage"] = source._view.storage, source._view.layout.device
    return torch.ops.aten.set_.source_Storage_storage_offset(target, token, source._view.offset + offset, *layout)


def _with_host_indices(op: Op, indices: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch reads the extremes of a sparse tensor's indices from memory."""
    with out_of_the_way():
        return internals.definition(op)(
            to_host(indices) if isinstance(indices, DeviceTensor) else indices, *args, **kwargs
        )


def _exporting_to_the_host(to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(to_dlpack)
    def export(data: Any, *args: Any, **kwargs: Any) -> Any:
        return to_dlpack(torch.from_dlpack(data.detach()) if isinstance(data, DeviceTensor) else data, *args, **kwargs)

    return export


def _reading_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    def read(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute((args, kwargs), lambda x: to_host(x) if isinstance(x, DeviceTensor) else x)
        return function(*args, **kwargs)

    return read


def _reading_through_transforms(method: Callable[..., Any]) -> Callable[..., Any]:
    """Under `torch.func`, a function gets plain tensors that hold ours, and PyTorch reads what they hold."""

    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, DeviceTensor):  # As `Tensor.tolist(x)`.
            return getattr(DeviceTensor.concrete, method.__name__)(tensor, *args, **kwargs)
        inner = internals.beneath_transforms(tensor)
        if not isinstance(inner, DeviceTensor):
            return method(tensor, *args, **kwargs)
        with internals.unobserved():
            return method(to_host(inner), *args, **kwargs)

    return read


def _without_function_mode(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Under any function mode an encoder takes its slow path, which does not leave zeros in place of padding."""

    def run(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or state.device is None or self.training:
            return forward(self, *args, **kwargs)
        with internals.without_modes(FunctionMode):
            return forward(self, *args, **kwargs)

    return run


@functools.cache
@interrupts.held
def install() -> tuple[torch.library.Library, ...]:
    """The registrations last as long as the result, which the cache holds."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "Python"):
        library.impl(_SHALLOW_COPY, _may_share_data, key)
    # Autograd expands these before `__torch_dispatch__` can see them.
    library.impl(_SET_TO_WINDOW, _set_to_window, "AutogradCPU")
    for op, kernel in CORRECTED.items():
        if internals.implicit_kernel(op) is not None:
            library.impl(op, kernel, "AutogradCPU")
    for op in _READ_INDICES:
        library.impl(op, functools.partial(_with_host_indices, op), "AutogradCPU")
    autocast.register(library)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _exporting_to_the_host(torch.utils.dlpack.to_dlpack)  # type: ignore[attr-defined]
    hooks.CALL_ENCODER.wrap(_without_function_mode)
    for site in hooks.READERS:
        site.wrap(_reading_copies)
    for site in hooks.TRANSFORMED_READERS:
        site.wrap(_reading_through_transforms)
    for part in (exporting, forking, labels, tracers):
        part.install()
    return library, *define_own_ops()
