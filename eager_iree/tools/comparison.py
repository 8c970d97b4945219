"""Decides whether a device's result differs from PyTorch's by more than rounding explains."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

_RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3.2e-2}
# A GPU may flush subnormal numbers to zero, and they have few digits anyway.
_DENORMAL = {torch.float64: 1e-300, torch.float32: 1e-36, torch.float16: 1e-7, torch.bfloat16: 1e-36}


class Difference(NamedTuple):
    """`error` is the largest absolute one among the wrong elements; `rtol` and `atol` were in force."""

    error: float
    summary: str
    rtol: float = 0.0
    atol: float = 0.0


class Tolerances(NamedTuple):
    """The user's. One that is None has its default."""

    rtol: float | None
    atol: float | None


def _widest(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _typical_size(values: torch.Tensor) -> float:
    """A median, since attention masks fill tensors with the largest numbers there are."""
    sizes = values.abs()
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    return sizes.median().item() if sizes.numel() else 0.0


def compare(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    neighbours: Callable[[], Iterator[torch.Tensor]],
    exact: Callable[[], torch.Tensor | None] = lambda: None,
) -> Difference | None:
    """`neighbours` gives PyTorch's results for inputs that are a few roundings away, and `exact` its result in
    float64, if it has one. An element that is nearer to that than PyTorch's own is right.

    Without tolerances, an element is also right if it is as near as those are: a sum that cancels has no
    correct digits in PyTorch either.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (actual, expected))
        return Difference(math.inf, f"the result is {found}, not {wanted}")
    real = expected.dtype.to_real()
    if real not in _RTOL:
        wrong = actual != expected
        if expected.is_floating_point():
            wrong &= ~(actual.isnan() & expected.isnan())
        return _describe(actual, expected, wrong, 0.0, 0.0)
    by_default = rtol is None and atol is None
    got, want = _widest(actual), _widest(expected)
    rtol = _RTOL[real] if rtol is None else rtol
    wrong = ~torch.isclose(got, want, rtol, atol or 0.0, equal_nan=True)
    if atol is None and wrong.any():
        atol = _RTOL[real] * _typical_size(want) + _DENORMAL[real]
        wrong = ~torch.isclose(got, want, rtol, atol, equal_nan=True)
    if wrong.any() and real is not torch.float64 and (truth := exact()) is not None:
        wrong &= ~((got - truth).abs() <= (want - truth).abs()) | ~truth.isfinite()
        wrong &= ~torch.isclose(got, _widest(truth), rtol, atol or 0.0, equal_nan=True)
    if by_default and wrong.any():
        for other in neighbours():
            spread = (_widest(other) - want).abs().nan_to_num(0.0, 0.0)
            wrong &= ~((got - want).abs() <= 2 * spread)
            if not wrong.any():
                break
    return _describe(actual, expected, wrong, rtol, atol or 0.0)


def _describe(
    actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, rtol: float, atol: float
) -> Difference | None:
    if not wrong.any():
        return None
    errors = (_widest(actual) - _widest(expected)).abs().nan_to_num(math.inf, math.inf)
    if not expected.is_floating_point():
        errors = errors.clamp(min=1)  # Large integers that differ can be equal as floats.
    errors = errors.where(wrong, -1)
    at = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape)) if errors.dim() else ()
    summary = (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ, by up to {errors[at].item():.3g}: "
        f"{actual[at].item():.9g} at {list(at)}, where PyTorch has {expected[at].item():.9g}"
    )
    return Difference(errors[at].item(), summary, rtol, atol)
