"""Waiting for pending work, and counting it."""

from . import interrupts
from .backends.drivers import synchronize_drivers
from .counters import Stats, counters
from .dispatch import host
from .dispatch.queue import queue


@interrupts.held
def synchronize() -> None:
    """Finishes all pending work: deferred ops, their compiles, and launches on every device."""
    queue.finish()
    synchronize_drivers()


@interrupts.held
def stats() -> Stats:
    """A snapshot of the counts, taken after deferred ops have been launched."""
    queue.finish()
    return counters.snapshot()


@interrupts.held
def reset_stats() -> None:
    """Sets the counts to zero, and lets each op that falls back warn once more."""
    queue.finish()
    counters.reset()
    host.forget_warnings()
