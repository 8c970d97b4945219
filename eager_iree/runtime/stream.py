"""The CPU's stream: launches run in order on IREE's workers while Python goes on.

Launches wait in a ring that one long dispatch serves (see `codegen.ring`). The caller's thread is one of the
`threads`: when it needs a result, or is far ahead, it serves the ring too. So it never sleeps on the pool, and
Python's time overlaps the kernels'.
"""

import collections
import contextlib
import ctypes
import functools
import platform
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
import torch

from ..compiler.codegen.constants import STACK_BYTES
from ..compiler.codegen.ring import DONE, FIRST_SLOT, SHIFT, SLOT_WORDS, SLOTS, UNTIL, WORDS, WRITTEN
from .device import Queue, keep_forever
from .memory import Block, aligned_bytes

# When the ring is full, the caller helps until this many launches are left.
_LEAST_AHEAD = SLOTS // 4
# Whether other cores see this thread's writes in the order in which it made them.
_ORDERED_STORES = platform.machine() in ("x86_64", "AMD64")

_SOFT_PAUSE = 1
# A bit of a Linux process's flags.
_FORKED_WITHOUT_EXEC = 0x40

_NO_RESULTS = rt.VmVariantList(0)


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


@functools.cache
def _slot_writer(storages: int) -> Callable[..., None]:
    return struct.Struct(f"{3 + storages + 1}Q").pack_into


class Entry(NamedTuple):
    """All of a launch but its storages. `module` has the kernel, and `scalars` lie at `scalars_at`."""

    module: bytes
    kernel_at: int
    tiles: int
    threads: int
    scalars: np.ndarray
    scalars_at: int


class _Workers:
    """The `threads - 1` threads that work beside the caller's."""

    def __init__(self, threads: int, module: bytes) -> None:
        rt.flags.parse_flags(
            f"--task_topology_group_count={threads - 1}", f"--task_worker_stack_size={2 * STACK_BYTES}"
        )
        self._count, self._queue = threads - 1, Queue.on_host("local-task")
        self._serve = self._queue.function(module, "record_serve")
        self._semaphore, self._submitted = self._queue.hal.create_semaphore(0), 0

    def start(self, arguments: Block) -> None:
        commands = rt.HalCommandBuffer(self._queue.hal)
        record(self._serve, commands, (), arguments, self._count)
        commands.end()
        waits, signals = [(self._semaphore, self._submitted)], [(self._semaphore, self._submitted + 1)]
        self._submitted += 1
        self._queue.hal.queue_execute(commands, waits, signals)


class Stream:
    """`busy` is true if any launch may be unfinished. Launches hold blocks, not arrays: a pool may hand a
    block out again at once, since its next use comes later in the stream.

    `run_inline(module, name, blocks, scalars)` runs a kernel on the caller's thread.
    """

    def __init__(self, new_block: Callable[[np.ndarray], Block], run_inline: Callable[..., None]) -> None:
        self._new_block, self._run_inline = new_block, run_inline
        self.reset()

    def reset(self) -> None:
        """Starts with no workers, as a forked child must."""
        self.busy = False
        self._lock = threading.RLock()
        memory = aligned_bytes(8 * WORDS)
        memory[:] = 0
        self._words = keep_forever(memory.data.cast("q"))
        self._as_caller, self._as_worker = (
            keep_forever(self._new_block(np.array([memory.ctypes.data, role], np.uint64).view(np.uint8)))
            for role in (0, 1)
        )
        self._held: collections.deque[tuple[Entry, list[Block]]] = collections.deque(maxlen=SLOTS)
        self._workers: dict[int, _Workers] = {}
        self._pause_openmp = _find_openmp_pause()
        self._module, self._threads, self._shifts = b"", 0, 0

    def launch(self, entry: Entry, blocks: list[Block]) -> None:
        module, kernel_at, tiles, threads, _, scalars_at = entry
        words = self._words
        with self._lock:
            number = words[WRITTEN]
            if number - words[DONE] == SLOTS:
                self._serve(number - _LEAST_AHEAD)
            place = 8 * (FIRST_SLOT + number % SLOTS * SLOT_WORDS)
            addresses = [block.address for block in blocks]
            _slot_writer(len(blocks))(words, place, kernel_at, tiles, threads, *addresses, scalars_at)
            self._module = module
            if not _ORDERED_STORES:
                self._serve(0)
            self.busy = True
            self._held.append((entry, blocks))
            words[WRITTEN] = number + 1
            if threads > 1:
                self._pause_openmp(_SOFT_PAUSE)
                if threads != self._threads or not words[SHIFT]:
                    self._start_workers(threads)
            elif not words[SHIFT]:
                self.finish()

    def _start_workers(self, threads: int) -> None:
        if threads not in self._workers:
            self._workers[threads] = keep_forever(_Workers(threads, self._module))
        self._threads, self._shifts = threads, self._shifts + 1
        try:
            self._words[SHIFT] = self._shifts
            self._workers[threads].start(self._as_worker)
        except BaseException:
            self._words[SHIFT] = 0
            raise

    def _serve(self, until: int) -> None:
        self._words[UNTIL] = until
        self._run_inline(self._module, "record_serve", (), self._as_caller)

    def finish(self) -> None:
        with self._lock:
            if self.busy:
                self._serve(self._words[WRITTEN])
                self.busy = False
                self._held.clear()
