"""Waiting for pending work, and counting it."""

from .counters import Stats, counters
from .dispatch import host
from .dispatch.queue import queue
from .backends.drivers import synchronize_devices


def synchronize() -> None:
    """Finishes all pending work: deferred ops, their compiles, and launches on every device."""
    queue.finish()
    synchronize_devices()


def stats() -> Stats:
    """A snapshot of the counts, taken after deferred ops have been launched."""
    queue.finish()
    return counters.snapshot()


def reset_stats() -> None:
    """Sets the counts to zero, and lets each op that falls back warn once more."""
    queue.finish()
    counters.reset()
    host.forget_warnings()
