"""The CPU's stream: launches run in order on IREE's workers while Python goes on.

The caller's thread is one of the `threads`. When it needs a result, or is far ahead, it runs the same
launches as the workers, and counters in each launch's scalars give every tile to exactly one of them
(see `codegen.tiles`). So it never sleeps on the pool, and Python's time overlaps the kernels'.
"""

import collections
import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import torch

from ..compiler.codegen.constants import COUNTER_WORDS, STACK_BYTES
from ..compiler.tiling import Tiling
from .device import Queue, keep_forever
from .memory import Block

# How long a worker stays awake for the next launch, in microseconds.
_SPIN = 200
# Python runs this many launches ahead, and then helps until only the second number are left.
_MOST_AHEAD, _LEAST_AHEAD = 64, 16
# Batches that the workers may not have looked at yet.
_MAX_UNRETIRED = 128

_SOFT_PAUSE = 1
# A bit of a Linux process's flags.
_FORKED_WITHOUT_EXEC = 0x40

_NO_RESULTS = rt.VmVariantList(0)

# Runs a kernel on the caller's thread, with these scalars or else with its own, unshared ones.
Inline = Callable[..., None]
# A shared launch's scalars, and a view of its count of finished tiles.
Words = tuple[Block, memoryview]


def record(function: tuple[Any, Any], commands: Any, blocks: Sequence[Block], words: Block, groups: int) -> None:
    """Calls a kernel's `record_` function."""
    arguments = rt.VmVariantList(len(blocks) + 3)
    push = arguments.push_ref
    push(commands)
    for block in blocks:
        push(block.ref)
    push(words.ref)
    arguments.push_int(groups)
    function[0].invoke(function[1], arguments, _NO_RESULTS)


def _find_openmp_pause() -> Callable[[int], int]:
    """After one parallel op, PyTorch's OpenMP threads spin for milliseconds on the cores that our workers
    need. This function stops them until PyTorch next wants them, and costs nothing if they are stopped."""
    with contextlib.suppress(OSError, AttributeError):
        # In a forked child it would wait for ever for threads that only the parent has.
        if not int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).omp_pause_resource_all
    return lambda kind: 0


class Workers:
    """The `threads - 1` threads that work beside the caller's."""

    def __init__(self, threads: int) -> None:
        rt.flags.parse_flags(
            f"--task_topology_group_count={threads - 1}",
            f"--task_worker_stack_size={2 * STACK_BYTES}",
            f"--task_worker_spin_us={_SPIN}",
        )
        self.threads = threads
        self.pause_openmp = _find_openmp_pause()
        self.queue = Queue.on_host("local-task")
        self._semaphore = self.queue.hal.create_semaphore(0)
        self._submitted = 0
        self._unretired: collections.deque[tuple[int, list[tuple[Shareable, Words]]]] = collections.deque()

    def passed(self) -> int:
        """How many batches the workers have left behind."""
        if len(self._unretired) > _MAX_UNRETIRED:
            self._semaphore.wait(self._unretired[0][0])
        return self._semaphore.query()

    def recycle(self, passed: int) -> None:
        """A late worker finds no tile left and touches no storage, but it does use a launch's counters."""
        while self._unretired and self._unretired[0][0] <= passed:
            for kernel, words in self._unretired.popleft()[1]:
                kernel.spare.append(words)

    def submit(self, commands: rt.HalCommandBuffer, counters: list[tuple["Shareable", Words]]) -> None:
        semaphore, before = self._semaphore, self._submitted
        waits, signals = [(semaphore, before)], [(semaphore, before + 1)]
        self._unretired.append((before + 1, counters))
        self._submitted += 1
        self.queue.hal.queue_execute(commands, waits, signals)


class Shareable:
    """A kernel with its scalars, ready for one set of workers."""

    def __init__(
        self,
        workers: Workers,
        function: tuple[Any, Any],
        pack: Callable[[Sequence[int]], bytes],
        tiling: Tiling,
        new_block: Callable[[bytearray], Block],
    ) -> None:
        planes, lines, lanes = tiling.sizes
        self.workers, self.function, self.tiles = workers, function, tiling.groups
        self.groups = workers.threads if tiling.groups > 1 else 1
        scalars = pack((-planes, lines, lanes))
        self._template = scalars + self.groups.to_bytes(8, "little") + bytes(8 * COUNTER_WORDS * (self.groups + 2))
        self._finished_at = len(scalars) + 8 * COUNTER_WORDS
        self._new_block = new_block
        self.spare: list[Words] = []

    def fresh_words(self) -> Words:
        if self.spare:
            words = self.spare.pop()
            words[0].host[:] = self._template
            return words
        block = self._new_block(bytearray(self._template))
        return block, memoryview(block.host)[self._finished_at : self._finished_at + 8].cast("q")


class _Shared(NamedTuple):
    inline: Inline
    blocks: Sequence[Block]
    kernel: Shareable
    words: Words


class Stream:
    """`busy` is true while any launch is unfinished. Launches hold blocks, not arrays: a pool may hand a
    block out again at once, since its next use comes later in the stream."""

    def __init__(self) -> None:
        self.busy = False
        self._lock = threading.RLock()
        self._workers: dict[int, Workers] = {}
        self._shared: collections.deque[_Shared] = collections.deque()
        # Small launches, which reach the workers only if a large one comes before they can run.
        self._waiting: collections.deque[tuple[Inline, Sequence[Block], Callable]] = collections.deque()

    def launch(
        self, inline: Inline, blocks: Sequence[Block], share: Callable[[Workers], Shareable], threads: int
    ) -> None:
        """`threads` is 1 for a launch that is not worth sharing."""
        with self._lock:
            self.busy = True
            shared = self._forget_finished()
            if threads == 1:
                self._waiting.append((inline, blocks, share))
                if not shared or len(self._waiting) > _MOST_AHEAD:
                    self.finish()
                return
            if threads not in self._workers:
                self._workers[threads] = keep_forever(Workers(threads))
            if not shared or shared[0].kernel.workers.threads != threads:
                self.finish()
                self.busy = True
            self._waiting.append((inline, blocks, share))
            self._submit(self._workers[threads])
            if len(shared) > _MOST_AHEAD:
                self._help(_LEAST_AHEAD)

    def _forget_finished(self) -> collections.deque[_Shared]:
        shared = self._shared
        while shared and shared[0].words[1][0] == shared[0].kernel.tiles:
            shared.popleft()
        return shared

    def _submit(self, workers: Workers) -> None:
        workers.pause_openmp(_SOFT_PAUSE)
        passed = workers.passed()
        self._forget_finished()  # Their counters are about to be reused.
        workers.recycle(passed)
        commands, batch = rt.HalCommandBuffer(workers.queue.hal), []
        for inline, blocks, share in self._waiting:
            kernel = share(workers)
            words = kernel.fresh_words()
            record(kernel.function, commands, blocks, words[0], kernel.groups)
            batch.append(_Shared(inline, blocks, kernel, words))
        commands.end()
        try:
            workers.submit(commands, [launch[2:] for launch in batch])
        finally:  # Even after Ctrl-C, each launch must be in exactly one list.
            self._shared += batch
            self._waiting.clear()

    def _help(self, keep: int) -> None:
        shared = self._shared
        while len(shared) > keep:
            inline, blocks, kernel, (words, finished) = shared[0]
            if finished[0] != kernel.tiles:
                inline(blocks, words)
            shared.popleft()

    def finish(self) -> None:
        with self._lock:
            self._help(0)
            while self._waiting:
                inline, blocks, _ = self._waiting.popleft()
                inline(blocks)
            self.busy = False
