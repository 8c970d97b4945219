"""Holds Ctrl-C back while deferred work runs.

The program believes that such work is done. Were it cut short, nobody could tell whether to repeat it, and
an in-place op would be lost or applied twice. So the signal waits for the next safe point.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in slow conversions to enums.
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_handler: Callable[[int, FrameType | None], Any] | None = None
_arrived = False


def _note(number: int, frame: FrameType | None) -> None:
    global _arrived
    _arrived = True


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def hold() -> bool:
    """Returns whether `release` must be called."""
    global _handler
    handler = _signal.getsignal(_signal.SIGINT)
    if handler is _note or not callable(handler) or not _is_main_thread():
        return False
    _handler = handler
    _signal.signal(_signal.SIGINT, _note)
    return True


def release() -> None:
    _signal.signal(_signal.SIGINT, _handler)
    deliver()


def deliver() -> None:
    """A safe point: runs the program's own handler, if the signal has come."""
    global _arrived
    if _arrived and _handler is not None and _is_main_thread():
        _arrived = False
        _handler(_signal.SIGINT, None)
