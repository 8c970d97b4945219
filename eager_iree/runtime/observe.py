"""Shows ops in the log, and kernels in `torch.profiler` and to timers. None of it runs unless asked for."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat import torch as internals
from ..config import debug_level, log
from ..lowering.call import Signature, substitute
from ..backends.drivers import synchronize_devices

# Each is called with an op's name and the seconds that one of its kernels took.
timers: list[Callable[[str, float], None]] = []


def is_on() -> bool:
    """Whether launches must go through `observed`."""
    return internals.is_profiling() or bool(timers)


def observed(name: str, launch: Callable[..., Any]) -> Callable[..., Any]:
    """`launch`, as a range named after the op `name`. It waits for the device, or it would time nothing."""

    def run(*arguments: Any) -> Any:
        start = time.perf_counter()
        with internals.profiler_range(f"eager_iree::{name}") if internals.is_profiling() else contextlib.nullcontext():
            results = launch(*arguments)
            synchronize_devices()
        for timer in timers:
            timer(name, time.perf_counter() - start)
        return results

    return run


class _Brief(str):
    def __repr__(self) -> str:
        return str(self)


def describe_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """As in ``aten.add.Tensor(float32[2, 3], 1, alpha=2)``. It reads no values."""

    def brief(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape = "nested" if value.is_nested else list(value.shape)
            return _Brief(f"{str(value.dtype).removeprefix('torch.')}{shape}")
        return _Brief("storage") if isinstance(value, torch.UntypedStorage) else value

    parts = [repr(substitute(value, brief)) for value in args]
    parts += [f"{key}={substitute(value, brief)!r}" for key, value in kwargs.items()]
    return f"{name}({', '.join(parts)})"


def logged(handler: Callable[..., Any]) -> Callable[..., Any]:
    """The handler itself, unless `EAGER_IREE_DEBUG` asks for every op."""
    if debug_level() < 2:
        return handler

    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any = None) -> Any:
        log.debug("%s", describe_call(signature.name, args, kwargs))
        return handler(signature, args, kwargs, backend)

    return run
