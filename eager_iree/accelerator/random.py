"""Random ops on an `iree` device. Each element takes the next counter of a generator, and a kernel computes its value.

PyTorch defines the other random ops by those that fill a tensor, and by `randperm`. The samplers that reject some of
their noise (Poisson, binomial, gamma) fall back, with a CPU generator that is seeded from the device's.
"""

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import locks
from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..core.spec import Number
from ..dispatch import draws
from ..dispatch.composite import OnDevice
from ..dispatch.dispatcher import dispatch
from ..dispatch.wrapper import DeviceTensor
from ..graph.expr import Expr, arange, lift
from ..lowering.call import Signature
from ..ops import RANDOM_FILLS
from ..ops.registry import bind, rule
from .indices import TYPE, core, devices, is_ours
from .threefry import EXPRESSIONS, TENSORS, Noise
from .twins import twin_of

_MAX_COUNTER = (1 << 62) - 1
# An odd number near 2^64 divided by the golden ratio: its multiples are far apart.
_SPREAD = 0x9E3779B97F4A7C15

# The one that the user gave to the op that is running.
_chosen: contextvars.ContextVar[torch.Generator | None] = contextvars.ContextVar("generator", default=None)


class _HostGenerators(threading.local):
    """Each thread keeps its own, since a generator is part of a plan's key."""

    def __init__(self) -> None:
        self.seeded, self.scratch = torch.Generator("cpu"), torch.Generator("cpu")


_host = _HostGenerators()


def wrong_generator(wanted: str, found: str) -> RuntimeError:
    return RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def _checked(generator: torch.Generator | None) -> torch.Generator | None:
    if generator is not None and generator.device.type != TYPE:
        raise wrong_generator(TYPE, generator.device.type)
    return generator


def _advance(index: int, count: int, given: torch.Generator | None = None) -> tuple[int, int]:
    """The generator's seed, and the first of `count` counters that are now taken."""
    generator = given or _chosen.get() or core().default_generator(index)
    with locks.core:
        first = generator.get_offset() & _MAX_COUNTER
        generator.set_offset(first + count)
        return generator.initial_seed(), first


@contextlib.contextmanager
def generator_of(
    signature: Signature, index: int, args: tuple, kwargs: dict[str, Any]
) -> Iterator[tuple[tuple, dict[str, Any]]]:
    """Takes the device's generator out of a call's arguments. Draws inside the block come from it."""
    if "generator" not in signature.names:
        yield args, kwargs
        return
    position = signature.names.index("generator")
    given = args[position] if position < len(args) else kwargs.get("generator")
    token = _chosen.set(_checked(given))
    try:
        if not draws.is_draw(signature.op):  # It may fall back.
            seed, counter = _advance(index, 1)
            mixed = (seed * _SPREAD + counter) * _SPREAD % (1 << 64)
            _host.seeded.manual_seed(mixed ^ mixed >> 32)
        if position < len(args):
            yield (*args[:position], _host.seeded, *args[position + 1 :]), kwargs
        else:
            yield args, kwargs | {"generator": _host.seeded}
    finally:
        _chosen.reset(token)


def _signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _fill_by_rule(target: Expr, law: str, low_key: Any, high_key: Any, first: Any, *parameters: Any) -> Expr:
    counters = arange(target.numel()).reshape(*target.shape) + lift(first, torch.int64)
    return getattr(Noise(EXPRESSIONS, (low_key, high_key), counters, target.dtype), law)(*parameters)


def _fill_by_ops(target: torch.Tensor, law: str, low_key: int, high_key: int, first: int, *parameters: Number) -> Any:
    counters = torch.arange(target.numel()).view(target.shape) + first
    return target.copy_(getattr(Noise(TENSORS, (low_key, high_key), counters, target.dtype), law)(*parameters))


def define_op() -> torch.library.Library:
    """Defines the op that draws, for as long as the result lives."""
    library = torch.library.Library("eager_iree", "FRAGMENT")
    numbers = ", ".join(f"Scalar {name}" for name in ("low_key", "high_key", "first", "a", "b"))
    library.define(f"draw_(Tensor(a!) self, str law, {numbers}) -> Tensor(a!)")
    library.impl("draw_", _fill_by_ops, "CPU")
    rule(torch.ops.eager_iree.draw_.default, dynamic=True, any_size=True)(_fill_by_rule)
    return library


def _fill(target: torch.Tensor, generator: torch.Generator | None, law: str, a: Number, b: Number = 0.0) -> None:
    """`target` is a device tensor, or a twin."""
    is_twin = isinstance(target, DeviceTensor)
    index = devices.index(target._view.layout.device) if is_twin else target.device.index  # type: ignore[attr-defined]
    seed, first = _advance(index, target.numel(), generator)
    numbers = law, _signed(seed, 32), _signed(seed >> 32, 32), first, a, b
    if devices[index].capabilities.lowering == "upstream":  # It takes only ATen's ops.
        twin = target if is_twin else twin_of(target)
        with OnDevice(dispatch, devices[index]):
            _fill_by_ops(twin, *numbers)
    elif is_twin:
        dispatch(torch.ops.eager_iree.draw_.default, (target, *numbers), {}, devices[index])
    else:
        torch.ops.eager_iree.draw_.default(target, *numbers)


def _integer_range(dtype: torch.dtype, bounds: Sequence[int | None]) -> tuple[int, int]:
    """`random_` has no bounds, an upper one, or both, of which the upper may be None."""
    low, high = (0, None) if not bounds else (0, bounds[0]) if len(bounds) == 1 else bounds
    if high is None and dtype.is_floating_point:
        high = round(2 / torch.finfo(dtype).eps) + 1
    elif high is None:
        high = 2 if dtype is torch.bool else torch.iinfo(dtype).max + 1
    return low or 0, high


@functools.lru_cache(maxsize=1024)
def _law(op: Op, dtype: torch.dtype, count: int, *args: Any) -> tuple[str, Number, Number]:
    """The distribution of a call that fills a tensor. PyTorch checks the call, on `count` elements."""
    name, parameters = internals.base_name(op).removesuffix("_"), bind(op, op, (None, *args), {})[0][1:]
    with internals.unobserved():
        op(torch.empty(count, dtype=dtype, device="cpu"), *parameters, generator=_host.scratch)
    if not count:
        return name, 0, 0
    if name == "random":
        low, high = _integer_range(dtype, parameters)
        return "integers" if high - low < 1 << 63 else "wide_integers", low, _signed(high - low, 64)
    if name == "geometric":
        return name, -math.log1p(-parameters[0]), 0.0
    a, b, *_ = *parameters, 0.0
    return name, a, b / math.sqrt(2) if dtype.is_complex and name == "normal" else b


@functools.cache
def is_fill(op: Op) -> bool:
    return draws.is_draw(op) and internals.base_name(op) in RANDOM_FILLS


def fill(op: Op, target: torch.Tensor, *args: Any, generator: torch.Generator | None = None) -> torch.Tensor:
    if not isinstance(target, DeviceTensor) and not is_ours(target):
        raise wrong_generator(target.device.type, TYPE)
    law = _law(op, target.dtype, min(target.numel(), 1), *args)
    if target.numel():
        _fill(torch.view_as_real(target) if target.is_complex() else target, _checked(generator), *law)
    return target


def draw(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device) -> Any:
    """Runs one of the ops that `draws.is_draw` knows, on twins."""
    op, name = signature.op, internals.base_name(signature.op)
    if (definition := internals.explicit_kernel(op)) is not None:
        with OnDevice(dispatch, device):
            return definition(*args, **kwargs)
    if name == "randperm":
        return _permutation(args[0], kwargs["out"], device)
    return fill(op, *args)


def _permutation(count: int, out: torch.Tensor, device: Device) -> torch.Tensor:
    """The order of random 63-bit keys, among which a tie is too rare to matter."""
    if count < 0 or (out.is_floating_point() and count > 2 / torch.finfo(out.dtype).eps + 1):
        with internals.unobserved():  # It raises.
            torch.randperm(count, dtype=out.dtype, device="cpu", generator=_host.scratch)
    with OnDevice(dispatch, device):
        return out.resize_(count).copy_(torch.empty(count, dtype=torch.int64).random_().argsort())
