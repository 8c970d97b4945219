"""Work that waits: for its kernels to be compiled, or, with `fuse`, for ops to fuse with.

There is one queue, in program order. Whatever reads or writes device memory from the host finishes it
first.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Protocol

from .. import interrupts
from ..compat import torch as internals
from .fusion import Region
from .jobs import Job
from .wrapper import Poison, Storage

# How far a cold run goes ahead of its compiles.
_MAX_BACKLOG = 4096
# Without `fuse`, an op with a result this large does not wait: if it cannot fit, the call itself raises.
_LARGE_BYTES = 1 << 30


class Work(Protocol):
    @property
    def outputs(self) -> list[Storage]: ...

    def ready(self) -> bool: ...

    def run(self) -> Sequence["Work"] | None:
        """May return smaller pieces of work to be run instead."""


class Queue:
    def __init__(self) -> None:
        self._backlog: collections.deque[Work] = collections.deque()
        self._region: Region | None = None
        self.busy = False
        self._renew_lock()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _hold(self) -> None:
        self._lock.acquire()

    def _release(self) -> None:
        self._lock.release()

    def submit(self, job: Job, fuse: bool) -> None:
        with self._lock:
            self.busy = True
            keep = _MAX_BACKLOG if fuse or sum(storage.nbytes for storage in job.outputs) < _LARGE_BYTES else 0
            fuse = fuse and job.plan.fusable
            if self._region is not None and not (fuse and self._region.add(job)):
                self._close_region()
            if not fuse:
                job.ready()
                self._backlog.append(job)
            elif self._region is None:
                self._region = Region(job)
            if self._backlog:
                self._advance(keep)

    def finish(self) -> None:
        if self.busy:
            with self._lock, contextlib.nullcontext() if internals.is_unobserved() else internals.unobserved():
                self._close_region()
                self._advance(0)

    def _close_region(self) -> None:
        if (region := self._region) is not None:
            region.close()
            self._region = None
            self._backlog.append(region)
            region.ready()

    def _advance(self, keep: int) -> None:
        """Runs what is ready, and waits for the rest until only `keep` items are left."""
        backlog, first_error = self._backlog, None
        held = interrupts.hold()
        try:
            while backlog and (len(backlog) > keep or backlog[0].ready()):
                interrupts.deliver()
                try:
                    pieces = backlog[0].run()
                except Exception as error:  # Raised below, and again by whatever uses these results.
                    for storage in backlog[0].outputs:
                        storage.data = Poison(error)
                    first_error, pieces = first_error or error, None
                backlog.popleft()
                if pieces:
                    backlog.extendleft(reversed(pieces))
            self.busy = bool(backlog) or self._region is not None
        finally:
            if held:
                interrupts.release()
        if first_error is not None:
            raise first_error


queue = Queue()
