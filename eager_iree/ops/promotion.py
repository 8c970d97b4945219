"""PyTorch's type promotion, and the registration of elementwise rules."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..core import dtypes
from ..graph.expr import Expr, Operand, kind_of, lift
from .context import check, default_dtype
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


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    """The operands as expressions of the type that their op computes in; None stays None.

    Each is rounded to the common dtype first, numbers too. Booleans stay booleans.
    """
    dtype = common_dtype(*operands)
    if to_float and not dtype.is_floating_point:
        dtype = default_dtype()
    return [None if x is None else rounded(x, dtype) for x in operands]


def rounded(x: Operand, dtype: torch.dtype) -> Expr:
    """The nearest value of `dtype`, in the type that `dtype` computes in."""
    return lift(x, dtype) if dtype is torch.bool else lift(x, dtype).widen()


def as_number(value: Operand, dtype: torch.dtype) -> Expr:
    """An argument that PyTorch reads as a number of `dtype`, and so refuses if it is out of range.

    A Python number has been checked with the call. A 0-dim tensor is checked here, if its type calls for that.
    """
    if isinstance(value, Expr) and torch.bool not in (dtype, value.dtype):
        wanted, given = ((torch.finfo if t.is_floating_point else torch.iinfo)(t) for t in (dtype, value.dtype))
        low, high, x = wanted.min, wanted.max, value.widen()
        if dtype.is_floating_point:
            bad = (x.abs() > high) & (x.abs() < math.inf) if given.max > high else None
        elif x.is_float:
            bad = ~((x >= low) & (x <= high) & (x < high + 1.0))
        else:
            low = low or -high  # Negative numbers wrap around into an unsigned type.
            bad = (x < low) | (x > high) if given.min < low or given.max > high else None
        if bad is not None:
            check(bad, f"a value does not fit in {dtype}")
    return lift(value, dtype)


def is_single(x: Operand) -> bool:
    return not isinstance(x, Expr) or x.numel() == 1


def with_factor(x: Operand, factor: Operand, to_float: bool = False) -> tuple[Expr, Expr]:
    """As `promoted`, for products and quotients: there a single second operand is not rounded to half precision."""
    a, b = promoted(x, factor, to_float=to_float)
    return a, lift(factor, a.dtype) if is_single(factor) and a.is_float else b


def narrowed(value: Any, *operands: Operand | None) -> Any:
    """An `out=` tensor of a wider type gets the result as the op's own type holds it."""
    dtype = common_dtype(*operands)
    return value.to(dtype) if isinstance(value, Expr) and value.dtype == dtypes.widened(dtype) else value


def elementwise(
    *ops: Any, operands: int = 1, to_float: bool = False, dynamic: bool = True, rounds: bool = False
) -> Callable[[F], F]:
    """Registers a rule whose first `operands` arguments are `promoted` together.

    With `rounds`, its other numbers are rounded to their dtype too. Most of PyTorch's kernels keep them in float32.
    """

    def register(function: F) -> F:
        def promoting(*args: Any, **kwargs: Any) -> Any:
            given, rest = args[:operands], args[operands:]
            if rounds:
                setting = functools.partial(_rounded_setting, dtype=common_dtype(*given))
                rest, kwargs = tuple(map(setting, rest)), {name: setting(x) for name, x in kwargs.items()}
            return narrowed(function(*promoted(*given, to_float=to_float), *rest, **kwargs), *given)

        rule(*ops, dynamic=dynamic, any_size=True)(promoting)
        return function

    return register


def _rounded_setting(x: Any, dtype: torch.dtype) -> Any:
    """A default of one stays a number, so that a rule can skip it."""
    return x if x is None or (type(x) is int and x == 1) else rounded(x, dtype)


def in_double(*ops: Any, operands: int = 1) -> Callable[[F], F]:
    """Registers a function of floats that needs float64 inside to be right in float32."""

    def register(function: F) -> F:
        widening = elementwise(*ops, operands=operands, to_float=True)
        widening(lambda *args: function(*(x.to(torch.float64) for x in args)))
        return function

    return register
