"""Work that waits: for its kernels to be compiled, or, with `fuse`, for ops to fuse with.

There is one queue, in program order. Whatever reads or writes device memory from the host finishes it first.
Any thread may run any work, but an error is raised only on the thread that made the call.
"""

import collections
import contextlib
from collections.abc import Sequence
from typing import Protocol

from .. import interrupts, locks
from ..compat import torch as internals
from ..config import settings
from ..core.storage import Poison, Storage
from . import recording
from .fusion import NativeOpenRegion, OpenRegion
from .jobs import Job, Origin

# How far a cold run goes ahead of its compiles: in ops, and in the bytes that are uploaded meanwhile.
_MAX_BACKLOG = 4096
_MAX_UPLOADED_BYTES = 64 << 20
# Without `fuse`, an op with a result this large does not wait: if it cannot fit, the call itself raises.
_LARGE_BYTES = 1 << 30


class Work(Protocol):
    @property
    def origin(self) -> Origin: ...

    @property
    def outputs(self) -> list[Storage]: ...

    def ready(self) -> bool: ...

    def wait(self) -> None: ...

    def run(self) -> Sequence["Work"] | None:
        """May return smaller pieces of work to be run instead."""


class Queue:
    """Its callers hold signal handlers back. Handlers run only while it waits for a compiler, between two works."""

    def __init__(self) -> None:
        self.backlog: collections.deque[Work] = collections.deque()
        self.region: OpenRegion | NativeOpenRegion = OpenRegion()
        self._uploaded = 0

    @property
    def busy(self) -> bool:
        return bool(self.region or self.backlog)  # In this order, since work moves from one to the other.

    def submit(self, job: Job) -> None:
        fuse = job.origin.thread.fuse
        keep = _MAX_BACKLOG if fuse or sum(storage.nbytes for storage in job.outputs) < _LARGE_BYTES else 0
        lowered = job.plan.lowered
        opens = lowered.feeds or (fuse and lowered.fusable)
        # A product may join the conversion that feeds it.
        joins = opens or (lowered.fusable and lowered.leads and bool(self.region))
        if not joins:
            job.ready()
        with locks.core:
            while not (joins and (opens or self.region) and self.region.add(job)):
                if not self.region:
                    self.backlog.append(job)
                    break
                self._close_region()
        self._advance(keep)

    def extend(self, works: Sequence[Work]) -> None:
        """Queues work that is not to be fused any further."""
        for work in works:
            work.ready()
        with locks.core:
            while self.region:
                self._close_region()
            self.backlog.extend(works)
        self._advance(_MAX_BACKLOG)

    def clear_way(self, job: Job) -> None:
        """Finishes all earlier work, and the job's own compiles."""
        while True:
            ready = job.ready()
            self.finish()
            if ready:
                return
            job.wait()

    def run_now(self, job: Job) -> None:
        self.clear_way(job)
        interrupts.atomically(job.run)

    def make_room(self, nbytes: int) -> None:
        """Comes before an upload, whose memory waiting work may keep alive."""
        recording.refuse()
        if self._uploaded > _MAX_UPLOADED_BYTES:
            self.finish()
        self._uploaded = self._uploaded + nbytes if self.busy else 0

    def is_finished(self) -> bool:
        """Whether `finish` would neither run nor raise anything."""
        return not self.busy and settings().error is None and recording.tape.get() is None

    def finish(self) -> None:
        recording.refuse()
        if not self.busy:
            self._raise_own_error()
            return
        with contextlib.nullcontext() if internals.is_unobserved() else internals.unobserved():
            while self.busy:
                with locks.core:
                    self._close_region()
                self._advance(0)

    def _close_region(self) -> None:
        if self.region and (region := self.region.close(into=self.backlog.append)) is not None:
            region.ready()

    def _advance(self, keep: int) -> None:
        """Runs what is ready, and waits for the rest until only `keep` works are left."""
        while self.backlog:
            with locks.core:
                while self.backlog and (first := self.backlog[0]).ready():
                    # A backend's `compile` is interruptible, and a handler may have run the work meanwhile.
                    if self.backlog and self.backlog[0] is first:
                        interrupts.atomically(self._run_first)
                if len(self.backlog) <= keep:
                    break
            first.wait()
        self._raise_own_error()

    def _run_first(self) -> None:
        """The work stays queued while it runs, so that other threads find the queue busy."""
        work, pieces = self.backlog[0], None
        try:
            with work.origin.restored():
                pieces = work.run()
        except Exception as error:  # Its own thread raises it, and so does whatever uses these results.
            for storage in work.outputs:
                storage.data = Poison(error)
            work.origin.thread.error = work.origin.thread.error or error
        if pieces:
            self.backlog.rotate(-1)
            self.backlog.extendleft(reversed(pieces))
            self.backlog.pop()
        else:
            self.backlog.popleft()
        if not self.backlog:
            self._uploaded = 0

    @staticmethod
    def _raise_own_error() -> None:
        thread = settings()
        if (error := thread.error) is not None:
            thread.error = None
            raise error


queue = Queue()
