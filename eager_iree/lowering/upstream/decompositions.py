"""What runs in place of an op for which torch-mlir has no lowering. Each is a function of tensors, whose own ops take
the upstream lowering in their turn. PyTorch's definitions serve wherever it has one."""

from collections.abc import Callable
from typing import Any

import torch

from ...compat import torch as internals
from ...compat.torch import Op
from ...ops.registry import Rule
from ..call import substitute

aten = torch.ops.aten
Function = Callable[..., Any]


def decompositions(op: Op, rule: Rule | None) -> list[Function]:
    """Best first. `rule` is the tuned lowering's for the call, which serves if it is written in terms of other ops."""
    borrowed = rule.function if rule is not None and rule.composite else None
    return [found for found in (borrowed, internals.implicit_kernel(op), internals.decomposition(op)) if found]


def restated(op: Op, given: dict[str, Any]) -> Function | None:
    """The same op on plainer operands, for calls that rest on one of PyTorch's conventions. torch-mlir hangs on
    some of them."""
    first = next(iter(given.values()), None)
    if op is aten.cat.default and any(not part.numel() for part in first):
        return lambda parts, dim: aten.cat([part for part in parts if part.numel()], dim)
    if isinstance(first, torch.Tensor) and not first.dim() and given.get("dim") not in (None, [], ()):
        # A tensor of no dimensions answers to dimension 0 as if it had one.
        def vector(x: Any) -> Any:
            return x.reshape(1) if isinstance(x, torch.Tensor) and not x.dim() and x is not given.get("value") else x

        return lambda *args, **kwargs: op(*substitute(args, vector), **kwargs)
    return None
