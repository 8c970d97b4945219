"""Holds Python's signal handlers back while the package changes its own state.

A handler may run between any two bytecodes, raise anything, and use tensors. Work that the program believes
done could then be lost or repeated. So each entry into the package is `held`: handlers are swapped for
stand-ins that only note their signal, and run when the entry returns, or where it has to wait for long.
"""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

from .compat.python import get_signal_handler, set_signal_handler

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

_SIGNALS = tuple(map(int, signal.valid_signals()))

# Handlers run only on the main thread, so the rest is that thread's state.
_main = threading.main_thread().ident
_holding = _atomic = False
_arrived: dict[int, Handler] = {}
_table: tuple[object, ...] = ()
_stand_ins: dict[int, "_StandIn"] = {}


class _StandIn:
    """An exception may leave one installed. Outside `held` it passes its signal on, so that does no harm."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _StandIn) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _holding:
            _arrived[number] = self.handler
        else:
            self.handler(number, frame)


def _hold() -> None:
    global _holding, _table, _stand_ins
    _holding = True
    while True:
        table = tuple(map(get_signal_handler, _SIGNALS))
        if table != _table:
            found = {number: _StandIn(handler) for number, handler in zip(_SIGNALS, table) if callable(handler)}
            _table, _stand_ins = table, found
        for number, stand_in in _stand_ins.items():
            replaced = set_signal_handler(number, stand_in)
            if replaced != stand_in.handler and not isinstance(replaced, _StandIn):
                set_signal_handler(number, replaced)  # A handler has just run, and installed this one.
                break
        else:
            return


def _release() -> None:
    global _holding
    _holding = False
    try:
        for number, stand_in in _stand_ins.items():
            if get_signal_handler(number) is stand_in:
                set_signal_handler(number, stand_in.handler)
    finally:
        if _arrived:
            _run_handlers()


def _run_handlers() -> None:
    number = next(iter(_arrived))
    try:
        _arrived.pop(number)(number, sys._getframe(1))
    finally:
        if _arrived:
            _run_handlers()


def held(function: Callable[P, T]) -> Callable[P, T]:
    """No signal handler runs inside the function, except where it is `interruptible`."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _holding or threading.get_ident() != _main:
            return function(*args, **kwargs)
        try:
            _hold()
            return function(*args, **kwargs)
        finally:
            _release()

    return run


def atomically(function: Callable[[], T]) -> T:
    """Within `held`, runs work that is not interruptible anywhere."""
    global _atomic
    if _atomic or threading.get_ident() != _main:
        return function()
    _atomic = True
    try:
        return function()
    finally:
        _atomic = False


def interruptible(function: Callable[[], T]) -> T:
    """Runs something that may take long, at a point where a handler may raise or use tensors."""
    if not _holding or _atomic or threading.get_ident() != _main:
        return function()
    try:
        _release()
        return function()
    finally:
        _hold()


def deliver() -> None:
    """Runs the handlers of the signals that have arrived, if this is a point for that."""
    if _arrived:
        interruptible(lambda: None)


def _after_fork() -> None:
    global _main, _atomic
    _arrived.clear()
    if threading.get_ident() != _main:
        _main, _atomic = threading.get_ident(), False
        _release()


os.register_at_fork(after_in_child=_after_fork)
