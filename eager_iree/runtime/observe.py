"""Shows programs to listeners, and launches to `torch.profiler` and to timers. None of it runs unless asked for."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ..compat import torch as internals
from ..config import Settings, settings
from ..core.device import Device, Runner
from ..core.spec import Number
from ..core.storage import Storage

P = ParamSpec("P")
T = TypeVar("T")


class Run(NamedTuple):
    """A program that is about to run."""

    runner: Runner
    storages: Sequence[Storage]
    values: tuple[Number, ...]


# Each is called with an op's name and the seconds that one of its kernels took.
timers: list[Callable[[str, float], None]] = []
# Each belongs to one thread.
listeners: list[tuple[int, Callable[[Run], None]]] = []
# Each belongs to the thread with those settings. It gets a fused region or a whole graph's call, and the function
# that runs it, and returns what that does.
watchers: list[tuple[Settings, Callable[[Any, Callable[[], Any]], Any]]] = []


def is_on() -> bool:
    """Whether runs must be announced, and launches `timed`."""
    return internals.is_profiling() or bool(timers or listeners or watchers)


@contextlib.contextmanager
def listening(listener: Callable[[Run], None]) -> Iterator[None]:
    """Inside, `listener` hears of each program that this thread runs."""
    entry = threading.get_ident(), listener
    listeners.append(entry)
    try:
        yield
    finally:
        listeners.remove(entry)


@contextlib.contextmanager
def watching(watcher: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Inside, this thread's work that is larger than an op passes through `watcher`, whichever thread runs it."""
    entry = settings(), watcher
    watchers.append(entry)
    try:
        yield
    finally:
        watchers.remove(entry)


def watched(origin: Settings, work: object, run: Callable[[], T]) -> T:
    for thread, watcher in watchers:
        if thread is origin:
            run = functools.partial(watcher, work, run)
    return run()


def announce(run: Run) -> None:
    for thread, listener in list(listeners):
        if thread == threading.get_ident():
            listener(run)


def timed(name: str, device: Device, launch: Callable[P, T]) -> Callable[P, T]:
    """`launch`, as a range named after the op `name`. It waits for the device, or it would time nothing."""

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        start = time.perf_counter()
        with internals.profiler_range(f"eager_iree::{name}") if internals.is_profiling() else contextlib.nullcontext():
            results = launch(*args, **kwargs)
            device.synchronize()
        for timer in timers:
            timer(name, time.perf_counter() - start)
        return results

    return run
