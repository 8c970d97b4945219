"""Waiting for pending work, and counting it."""

from . import interrupts
from .backends.drivers import lone_cpu, synchronize_drivers
from .counters import Stats, counters
from .dispatch import host
from .dispatch.queue import queue


def synchronize() -> None:
    """Finishes all pending work: deferred ops, their compiles, and launches on every device."""
    # Waiting for the CPU changes no state, and holding signals back would cost more than a small op.
    if queue.is_finished() and (cpu := lone_cpu()) is not None:
        cpu.synchronize()
    else:
        _finish_everything()


@interrupts.held
def _finish_everything() -> None:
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
