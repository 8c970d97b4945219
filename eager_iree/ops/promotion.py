"""PyTorch's type promotion, and the registration of elementwise rules."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..core import dtypes
from ..graph.expr import Expr, Operand, kind_of, lift
from .context import default_dtype
from .registry import F, rule


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def common_dtype(*operands: Operand | None) -> torch.dtype:
    """Numbers count only by category against tensors, and so do 0-dim tensors against other tensors."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, Expr):
            tiers[not x.ndim].append(x.dtype)
        elif x is not None:
            tiers[2].append({bool: torch.bool, int: torch.int64, float: default_dtype()}[kind_of(x)])
    found = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(found, key=_category)


def promoted(*operands: Any, to_float: bool = False, exact: bool = False) -> list[Any]:
    """The operands as expressions of the type that their op computes in; None stays None.

    A number keeps float32 precision beside half-precision tensors, unless it is to be `exact`ly one of
    their values, as in a comparison. Booleans stay booleans.
    """
    dtype = common_dtype(*operands)
    if to_float and not dtype.is_floating_point:
        dtype = default_dtype()
    wide = dtype if dtype is torch.bool else dtypes.widened(dtype)

    def convert(x: Operand) -> Expr:
        is_number = not isinstance(x, Expr) or not x.ndim
        return lift(x, wide if is_number and dtype.is_floating_point and not exact else dtype).to(wide)

    return [None if x is None else convert(x) for x in operands]


def elementwise(
    *ops: Any, operands: int = 1, to_float: bool = False, exact: bool = False, dynamic: bool = True
) -> Callable[[F], F]:
    """Registers a rule whose first `operands` arguments are `promoted` together."""

    def register(function: F) -> F:
        def promoting(*args: Any, **kwargs: Any) -> Any:
            value = function(*promoted(*args[:operands], to_float=to_float, exact=exact), *args[operands:], **kwargs)
            # An `out=` tensor of a wider type gets the result as the op's own type holds it.
            dtype = common_dtype(*args[:operands])
            narrows = isinstance(value, Expr) and value.dtype == dtypes.widened(dtype)
            return value.to(dtype) if narrows else value

        rule(*ops, dynamic=dynamic, any_size=True)(promoting)
        return function

    return register


def in_double(*ops: Any, operands: int = 1) -> Callable[[F], F]:
    """Registers a function of floats that needs float64 inside to be right in float32."""

    def register(function: F) -> F:
        widening = elementwise(*ops, operands=operands, to_float=True)
        widening(lambda *args: function(*(x.to(torch.float64) for x in args)))
        return function

    return register
