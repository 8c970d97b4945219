"""Calls into IREE that need more stack than the caller's thread may have."""

import concurrent.futures
import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 8 << 20
# The size of new stacks is a setting of the whole process.
_resizing = threading.RLock()
os.register_at_fork(before=_resizing.acquire, after_in_parent=_resizing.release, after_in_child=_resizing.release)


def on_large_stack(function: Callable[[], T]) -> T:
    """Calls `function` on the main thread if this is it, and otherwise on a new thread, which it waits for."""
    if threading.current_thread() is threading.main_thread():
        return function()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # The caller raises it.
            outcome.set_exception(error)

    with _resizing:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=call, name="eager_iree stack").start()
        finally:
            threading.stack_size(usual)
    return outcome.result()
