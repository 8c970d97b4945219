"""A GPU's work, in program order. Commands gather in one buffer, and the host waits only when it must."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import iree.runtime as rt

from ... import interrupts
from ..hal import NO_RESULTS, call_arguments
from ..memory import Block, Pool

Function = tuple[rt.VmContext, rt.VmFunction]
Activate = Callable[[], contextlib.AbstractContextManager]

# A submission costs as much as dozens of commands, but the GPU is idle until the first one.
_COMMANDS_PER_BATCH = 64
# How far the host runs ahead.
_MAX_BATCHES = 16
_MAX_STAGED_BYTES = 64 << 20
# Waiting in slices lets Ctrl-C through.
_WAIT_NANOSECONDS = 100_000_000


class _Batch(NamedTuple):
    number: int
    commands: rt.HalCommandBuffer
    staging: list[Block]


class GpuStream:
    """A barrier follows every command. So a pooled block may be handed out again while its last use is
    still pending: whatever touches it next is queued behind that use."""

    def __init__(self, hal: rt.HalDevice, barrier: Function, activate: Activate, staging: Pool) -> None:
        self._hal, self._barrier, self._activate, self._staging = hal, barrier, activate, staging
        self._semaphore = hal.create_semaphore(0)
        self._lock = threading.RLock()
        self._open: _Batch | None = None
        self._running: collections.deque[_Batch] = collections.deque()
        self._recorded = self._staged_bytes = 0
        self.submissions = self.waits = 0

    def _batch(self) -> _Batch:
        if self._open is None:
            self._open, self._recorded = _Batch(self.submissions + 1, rt.HalCommandBuffer(self._hal), []), 0
        return self._open

    def _record(self, function: Function, blocks: Sequence[Block] = (), groups: int | None = None) -> None:
        function[0].invoke(function[1], call_arguments(self._batch().commands, blocks, groups), NO_RESULTS)
        self._recorded += 1
        if self._recorded >= _COMMANDS_PER_BATCH or self._staged_bytes > _MAX_STAGED_BYTES:
            self._submit()
            while len(self._running) > _MAX_BATCHES or self._staged_bytes > _MAX_STAGED_BYTES:
                self._wait(self._running[0].number)

    def dispatch(self, record: Function, blocks: Sequence[Block], groups: int) -> None:
        with self._lock:
            self._record(record, blocks, groups)

    def copy(self, source: Block, start: int, target: Block, at: int, count: int, staged: bool = False) -> None:
        """With `staged`, the source goes back to its pool once it has been read."""
        with self._lock:
            batch = self._batch()
            batch.commands.copy(source.buffer, target.buffer, start, at, count)
            if staged:
                batch.staging.append(source)
                self._staged_bytes += source.size
            self._record(self._barrier)

    def _submit(self) -> None:
        batch = self._open
        if batch is None:
            return
        after, done = ([(self._semaphore, batch.number - i)] for i in (1, 0))
        with self._activate():
            try:
                batch.commands.end()
                self._hal.queue_execute(batch.commands, after, done)
            except RuntimeError as error:
                # Its results will never be written, so every later read must raise rather than wait.
                self._semaphore.fail(str(error))
                raise
            finally:
                self._open, self.submissions = None, batch.number
                self._running.append(batch)
        self._retire()

    def _retire(self) -> None:
        finished = self._semaphore.query()
        # A batch may be the last owner of buffers, which are freed with it.
        with self._activate():
            while self._running and self._running[0].number <= finished:
                for block in self._running.popleft().staging:
                    self._staged_bytes -= block.size
                    self._staging.give_back(block)

    def _wait(self, number: int) -> None:
        self.waits += 1
        while not self._semaphore.wait(number, _WAIT_NANOSECONDS):
            interrupts.deliver()
        self._retire()

    def finish(self) -> None:
        with self._lock:
            self._submit()
            if self._running:
                self._wait(self.submissions)
