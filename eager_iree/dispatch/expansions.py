"""Ops whose C++ definition goes wrong or is slow on a device tensor, with what to run instead.

Each treats plain tensors as PyTorch does, since `tensor.guards` puts it on their way too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..compat import torch as internals
from ..compat.torch import Op
from ..counters import counters
from . import recurrent
from .reading import to_host
from .subclass_routes import ROUTES
from .wrapper import DeviceTensor, device_of

aten = torch.ops.aten


def _with_sizes_on_host(op: Op, data: torch.Tensor, sizes: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch reads `sizes` straight from host memory, on a GPU too."""
    if isinstance(sizes, DeviceTensor):
        counters.host_reads += 1
        sizes = to_host(sizes)
    kernel: Any = internals.implicit_kernel(op) or internals.explicit_kernel(op)
    return kernel(data, sizes, *args, **kwargs)


def _pad_packed(data: torch.Tensor, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch copies the sequences into a new plain tensor, which would take the rest of a model off the device."""
    padded, lengths = _with_sizes_on_host(aten._pad_packed_sequence.default, data, *args)
    if isinstance(data, DeviceTensor) and not isinstance(padded, DeviceTensor):
        padded = data.new_empty_strided(padded.shape, padded.stride()).copy_(padded)
    return padded, lengths


def _rank_into(op: Op, functional: Op, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """For a tensor subclass, PyTorch computes the rank and then leaves `out` unwritten."""
    on_device = any(isinstance(x, DeviceTensor) for x in (*args, out, *kwargs.values()))
    if not on_device or not torch.can_cast(torch.int64, out.dtype):
        return internals.definition(op)(*args, out=out, **kwargs)
    rank = functional(*args, **kwargs)
    return out.resize_(rank.shape).copy_(rank)


def _checking(op: Op, is_valid: Callable[..., bool], *args: Any, **kwargs: Any) -> Any:
    """For a tensor subclass, PyTorch skips its check of the values. It makes it on copies, if it would fail."""
    if any(isinstance(x, DeviceTensor) for x in args) and not is_valid(*args):
        with internals.unobserved():
            copies, named = internals.tree_map_only(DeviceTensor, to_host, (args, kwargs))
            internals.definition(op)(*copies, **named)
    return internals.definition(op)(*args, **kwargs)


def _are_classes(labels: torch.Tensor, count: int = -1) -> bool:
    if not labels.numel() or labels.dtype is not torch.int64:
        return count > 0
    return not (labels < 0 if count == -1 else (labels < 0) | (labels >= count)).any()


def _are_quantiles(x: torch.Tensor, q: torch.Tensor, *_: Any) -> bool:
    return q.is_floating_point() and bool(((q >= 0) & (q <= 1)).all())


_CHECKS: dict[Op, Callable[..., bool]] = {aten.one_hot.default: _are_classes}
_CHECKS |= {op: _are_quantiles for name in (aten.quantile, aten.nanquantile) for op in (name.default, name.out)}
_READING_SIZES = aten.tensor_split.tensor_indices_or_sections, aten._pack_padded_sequence.default
_rank = aten.linalg_matrix_rank
_RANKS = {
    _rank.out: _rank.default,
    _rank.out_tol_tensor: _rank.tol_tensor,
    _rank.atol_rtol_float_out: _rank.atol_rtol_float,
    _rank.atol_rtol_tensor_out: _rank.atol_rtol_tensor,
}

CORRECTED: dict[Op, Callable[..., Any]] = {op: functools.partial(_with_sizes_on_host, op) for op in _READING_SIZES}
CORRECTED[aten._pad_packed_sequence.default] = _pad_packed
CORRECTED |= ROUTES | recurrent.routes(device_of)
CORRECTED |= {op: functools.partial(_checking, op, is_valid) for op, is_valid in _CHECKS.items()}
CORRECTED |= {op: functools.partial(_rank_into, op, functional) for op, functional in _RANKS.items()}
