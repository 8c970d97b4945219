"""The few places where PyTorch reads a tensor's memory, or acts on its behalf, without asking the tensor.

They are covered when the first tensor is wrapped, not on import, and treat plain tensors as before.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import interrupts
from ..compat import torch as internals
from ..dispatch import autocast
from ..dispatch.expansions import CORRECTED
from ..dispatch.wrapper import DeviceTensor
from ..ops.distributions import define_running_total

_SHALLOW_COPY = torch.ops.aten._has_compatible_shallow_copy_type.default
_SET_TO_WINDOW = torch.ops.aten.set_.source_Tensor_storage_offset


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


def _exporting_copies(to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(to_dlpack)
    def export(data: Any, *args: Any, **kwargs: Any) -> Any:
        return to_dlpack(torch.from_dlpack(data.detach()) if isinstance(data, DeviceTensor) else data, *args, **kwargs)

    return export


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
    autocast.register(library)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _exporting_copies(torch.utils.dlpack.to_dlpack)  # type: ignore[attr-defined]
    return library, define_running_total()
