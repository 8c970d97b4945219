"""A kernel on its way from a bundle, the disk cache or a worker."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import ClassVar

from .. import interrupts
from ..config import compile_timeout
from ..core.source import AtenSource
from ..core.spec import Spec
from ..core.target import Target
from ..errors import CompileError
from . import bundled, installed
from .cache import Entry, disk_cache
from .key import key_for
from .pool import KernelRequest, pool
from .worker import Failure

_PROGRESS_AFTER_SECONDS = 1.0


class Build:
    """Starts at once, and finishes in the background. `backend` names the backend's class.

    Its own `target` is the one to launch it by, which for a bundled kernel may be a lesser one than was asked for.
    Raises `CompileError` for a kernel that is in no bundle, where the compilers are not installed.
    """

    # How long the program has stood still for the compilers, in all.
    waited_seconds: ClassVar[float] = 0.0

    def __init__(self, source: Spec | AtenSource, target: Target, backend: str, label: str) -> None:
        found = bundled.find(source, target) if isinstance(source, Spec) else None
        if found is None and installed.missing_compilers():
            raise bundled.absence(target)
        self.symbol = key_for(source, target, backend).symbol if found is None else found[0].symbol
        self.target = target if found is None else found[1]
        self._request = KernelRequest(target, self.symbol, source, label, self._deliver)
        self._cache = disk_cache()
        self._result: bytes | Failure | CompileError | None = None
        entry = self._cache.read(self.symbol) if found is None else Entry([self.symbol], found[0].module)
        self.from_disk = entry is not None
        if entry is None:
            self._start()
        elif entry.failure is None:
            self._result = entry.module
        else:
            self._result = Failure.restored(entry.failure)

    def _start(self) -> None:
        compile_timeout()  # A bad value is reported here, on the program's own thread.
        self._result, self._finished, self._process = None, threading.Event(), os.getpid()
        pool.request(self._request)

    def _deliver(self, symbols: list[str], result: bytes | Failure) -> None:
        try:
            if isinstance(result, bytes):
                self._cache.write(self.symbol, Entry(symbols, result))
            elif not result.transient:
                self._cache.write(self.symbol, Entry(symbols, b"", result.record()))
        finally:
            self._result = result
            self._finished.set()

    @property
    def succeeded(self) -> bool:
        return isinstance(self._result, bytes)

    def poll(self) -> bool:
        """Whether it has finished. It starts again after a fork, and once a transient error has been raised."""
        lost_in_fork = self._result is None and self._process != os.getpid()
        if lost_in_fork or (isinstance(self._result, CompileError) and self._result.transient):
            self._start()
        return self._result is not None

    def module(self, blame: Callable[[Failure], str] | None = None) -> bytes:
        """Waits for the module that holds the kernel. `blame` says what has failed, for the error."""
        self.wait()
        self._cache.warn_if_unusable()
        if isinstance(self._result, Failure):
            self._result = self._result.as_error(
                blame(self._result) if blame else f"The kernel for {self._request.label}"
            )
        if isinstance(self._result, CompileError):
            raise self._result.with_traceback(None)
        assert self._result is not None
        return self._result

    def wait(self) -> None:
        if self.poll():
            return
        pool.hurry()
        start, shown = time.monotonic(), False
        try:
            while not self._finished.wait(0.1):
                interrupts.deliver()
                if time.monotonic() - start > _PROGRESS_AFTER_SECONDS and sys.stderr and sys.stderr.isatty():
                    shown = True
                    text = f"eager_iree: compiling {self._request.label}; {pool.outstanding} kernels to go"
                    print(f"\r\033[K{text} ({time.monotonic() - start:.0f} s)", end="", file=sys.stderr, flush=True)
        finally:
            Build.waited_seconds += time.monotonic() - start
            if shown:
                print("\r\033[K", end="", file=sys.stderr, flush=True)
