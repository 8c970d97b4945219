"""A GPU's work, as if in program order. Commands gather in a batch, and the host waits only when it must."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import iree.runtime as rt
import numpy as np

from ... import interrupts
from ..hal import NO_RESULTS, call_arguments
from ..memory import Block, Pool, fitting
from .batch import FLAG_BYTES, NUMBERS_BYTES, Batch, Copy, Dispatch, Function, Recorded

Activate = Callable[[], contextlib.AbstractContextManager]

# A submission costs as much as dozens of commands, but the GPU is idle until the first one.
_COMMANDS_PER_BATCH = 64
# How far the host runs ahead.
_MAX_BATCHES = 16
_MAX_STAGED_BYTES = 64 << 20
# Waiting in slices lets Ctrl-C through.
_WAIT_NANOSECONDS = 100_000_000


class _Running(NamedTuple):
    """`flags` will tell which of the `reports` are due."""

    number: int
    commands: rt.HalCommandBuffer
    staging: list[Block]
    reports: list[str]
    flags: np.ndarray


class GpuStream:
    """Each submission waits on the device for the one before, and within one, commands that touch the same block keep
    their order. So a pooled block may be handed out again while its last use is still pending.

    `numbers` is the device's copy of a batch's scalars. `failure` is the first report that has come due.
    """

    def __init__(self, hal: rt.HalDevice, barrier: Function, activate: Activate, staging: Pool, numbers: Block) -> None:
        self._hal, self._barrier, self._activate, self._staging = hal, barrier, activate, staging
        self._semaphore, self._numbers = hal.create_semaphore(0), numbers
        self._lock = threading.RLock()
        self._open = Batch(numbers)
        self._running: collections.deque[_Running] = collections.deque()
        self._staged_bytes = 0
        self.failure: str | None = None
        self.submissions = self.waits = self.barriers = self.uploads = 0

    def _added(self) -> None:
        if len(self._open) >= _COMMANDS_PER_BATCH or self._staged_bytes > _MAX_STAGED_BYTES:
            self._submit()
            while len(self._running) > _MAX_BATCHES or self._staged_bytes > _MAX_STAGED_BYTES:
                self._wait(self._running[0].number)

    def dispatch(self, dispatch: Dispatch, blocks: Sequence[Block], scratch: Block | None, guard: Block | None) -> None:
        """The kernel does nothing if the flag that `guard` starts with is set."""
        with self._lock:
            if len(self._open.numbers) + len(dispatch.words) > NUMBERS_BYTES:
                self._submit()
            self._open.dispatch(dispatch, blocks, scratch, guard)
            self._added()

    def copy(self, source: Block, start: int, target: Block, at: int, count: int, staged: bool = False) -> None:
        """With `staged`, the source goes back to its pool once it has been read."""
        with self._lock:
            self._open.copy(Copy(source, start, target, at, count))
            if staged:
                self._open.staging.append(source)
                self._staged_bytes += source.size
                self.uploads += 1
            self._added()

    def report_if(self, flag: Block, report: str) -> None:
        """Makes `report` the `failure` if the flag is set when its turn comes."""
        with self._lock:
            self._open.report_if(flag, report)
            self._added()

    def _record(self, batch: Batch, host: Block) -> rt.HalCommandBuffer:
        commands = rt.HalCommandBuffer(self._hal)

        def call(function: Function, blocks: Sequence[Block] = (), numbers: Sequence[int] = ()) -> None:
            function[0].invoke(function[1], call_arguments(commands, blocks, *numbers), NO_RESULTS)

        for number, wave in enumerate(batch.waves(host)):
            if number:
                call(self._barrier)
                self.barriers += 1
            for command in wave:
                if isinstance(command, Recorded):
                    call(*command)
                else:
                    source, start, target, at, count = command
                    commands.copy(source.buffer, target.buffer, start, at, count)
        commands.end()
        return commands

    def _submit(self) -> None:
        batch, number = self._open, self.submissions + 1
        if not batch:
            return
        size, commands = len(batch.numbers), None
        host = self._staging.take(fitting(size + FLAG_BYTES * len(batch.reports)))
        host.host[:size] = np.frombuffer(batch.numbers, np.uint8)
        self._staged_bytes += host.size
        self.uploads += bool(size)
        with self._activate():
            try:
                commands = self._record(batch, host)
                self._hal.queue_execute(commands, [(self._semaphore, number - 1)], [(self._semaphore, number)])
            except (RuntimeError, ValueError, IndexError) as error:
                # Its results will never be written, so every later read must raise rather than wait.
                self._semaphore.fail(str(error))
                raise
            finally:
                self._open, self.submissions = Batch(self._numbers), number
                flags = host.host[size : size + FLAG_BYTES * len(batch.reports)].view(np.int32)
                self._running.append(_Running(number, commands, [*batch.staging, host], batch.reports, flags))
                del batch, commands  # CUDA frees a buffer only while its context is current.
        self._retire()

    def _retire(self) -> None:
        finished = self._semaphore.query()
        # A batch may be the last owner of buffers, which are freed with it.
        with self._activate():
            while self._running and self._running[0].number <= finished:
                self._collect(self._running.popleft())

    def _collect(self, batch: _Running) -> None:
        self.failure = self.failure or next((text for text, flag in zip(batch.reports, batch.flags) if flag), None)
        for block in batch.staging:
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
