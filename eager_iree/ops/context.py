"""What a rule can ask about the call that it is tracing."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..core import strides as st
from ..core.device import Capabilities
from ..core.spec import Kind
from ..core.storage import Meta
from ..graph.expr import Expr
from ..graph.pairs import Complex


@dataclasses.dataclass
class Tracing:
    """`function` is that of the call's rule, and `in_place` the operand that an in-place op updates."""

    function: Callable[..., Any]
    results: Sequence[Meta | None]
    in_place: Expr | Complex | None
    capabilities: Capabilities
    default_dtype: torch.dtype
    checks: list[tuple[Expr, str]] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Tracing] = contextvars.ContextVar("tracing")


@contextlib.contextmanager
def tracing(call: Tracing) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def real_rule() -> Callable[..., Any]:
    """For a function that stands in for it on complex numbers."""
    return _current.get().function


def of_part(name: str) -> contextlib.AbstractContextManager[None]:
    """Inside, a rule for reals computes the ``real`` or ``imag`` part of the results. Only the first has guards."""
    call = _current.get()
    results = [meta and meta._replace(dtype=meta.dtype.to_real()) for meta in call.results]
    is_stored = isinstance(call.in_place, Complex) and call.in_place.in_memory() is not None
    in_place, checks = getattr(call.in_place, name) if is_stored else None, call.checks if name == "real" else []
    return tracing(dataclasses.replace(call, results=results, in_place=in_place, checks=checks))


def result(number: int = 0) -> Meta:
    """The shape, strides and dtype that PyTorch gives this result."""
    meta = _current.get().results[number]
    assert meta is not None
    return meta


def result_layout(number: int = 0) -> st.Shape:
    """Dense strides for a temporary that can then become this result without a copy."""
    meta = result(number)
    return meta.strides if st.is_dense(meta.shape, meta.strides) else st.dense(meta.shape)


def has_attention_kernel(backward: bool = False) -> bool:
    """Whether the call's backend takes kernels of the kind `attention`, or `attention_backward`."""
    return ("attention_backward" if backward else "attention") in _current.get().capabilities.kinds


def has_kernel(kind: Kind) -> bool:
    """Whether the call's backend takes kernels of this kind."""
    return kind in _current.get().capabilities.kinds


def has_quantized_kernels() -> bool:
    """Whether the call's backend has products that read integer weights as they are."""
    return _current.get().capabilities.quantized


def is_tuned() -> bool:
    return _current.get().capabilities.lowering == "tuned"


def has_routines() -> bool:
    """Whether the call runs on the CPU's own schedules. They have routines, and skip the unused side of a `where`."""
    return has_kernel("routine") and is_tuned()


def default_dtype() -> torch.dtype:
    """PyTorch's default dtype as it was at the call. A fused op is traced later."""
    return _current.get().default_dtype


def has_float64() -> bool:
    """Whether the call's device computes in float64. Without it, a kernel that does so is a fallback."""
    return _current.get().capabilities.float64


def writable(x: Expr) -> Expr:
    """A load to `put` into and return: `x` itself if the op updates it in place, or else a copy."""
    if x is _current.get().in_place and x.op == "load" and x.attr.buffer.slot is not None:
        return x
    return x.copy(result_layout() if x.shape == result().shape else None)


def check(bad: Expr, reason: str) -> None:
    """Stops the call if any element of `bad` holds, before a later kernel uses a value or writes one.

    The call is then repeated in PyTorch, which raises its own error or, failing that, is a fallback
    for this `reason`.
    """
    if bad.numel():
        _current.get().checks.append((bad.to(torch.bool).max(), reason))
