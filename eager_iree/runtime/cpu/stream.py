"""The CPU's stream: launches run in order on IREE's workers while Python goes on.

Launches wait in a ring that one long dispatch serves (see `kernels.cpu.ring`). The caller's thread is one of the
`threads`: when it needs a result, or is far ahead, it serves the ring too. So it never sleeps on the pool, and
Python's time overlaps the kernels'.
"""

import collections
import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import iree.runtime as rt
import torch

from ...kernels.cpu.ring import DONE, SHIFT, SLOTS, WRITTEN
from ..array import BlockArray
from ..hal import NO_RESULTS, HalDevice, call_arguments, keep_forever
from ..memory import Block
from .ring import NewBlock, Ring, Slot

_SOFT_PAUSE = 1
# A bit of a Linux process's flags.
_FORKED_WITHOUT_EXEC = 0x40


def _find_openmp_pause() -> Callable[[int], int]:
    """After one parallel op, PyTorch's OpenMP threads spin for milliseconds on the cores that our workers
    need. This function stops them until PyTorch next wants them, and costs nothing if they are stopped."""
    with contextlib.suppress(OSError, AttributeError):
        # In a forked child it would wait for ever for threads that only the parent has.
        if not int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).omp_pause_resource_all
    return lambda kind: 0


class _Workers:
    """The `threads - 1` threads that work beside the caller's."""

    def __init__(self, threads: int, module: bytes, ring: Ring) -> None:
        rt.flags.parse_flags(f"--task_topology_group_count={threads - 1}")
        self._arguments = ring.arguments(threads - 1)
        self._count, self._hal_device = threads - 1, HalDevice.on_host("local-task")
        self._context, self._serve = self._hal_device.function(module, "record_serve")
        self._semaphore, self._submitted = self._hal_device.hal.create_semaphore(0), 0

    def start(self) -> None:
        commands = rt.HalCommandBuffer(self._hal_device.hal)
        self._context.invoke(self._serve, call_arguments(commands, [self._arguments], self._count), NO_RESULTS)
        commands.end()
        waits, signals = [(self._semaphore, self._submitted)], [(self._semaphore, self._submitted + 1)]
        self._submitted += 1
        self._hal_device.hal.queue_execute(commands, waits, signals)


class Stream:
    """`busy` is true if any launch may be unfinished. Launches hold blocks, not arrays: a pool may hand a
    block out again at once, since its next use comes later in the stream."""

    def __init__(self, hal_device: HalDevice, new_block: NewBlock) -> None:
        self._hal_device, self._new_block, self._module = hal_device, new_block, b""
        self._addresses: dict[tuple[bytes, str], int] = {}
        self._spare: list[Ring] = []
        self.reset()

    def reset(self) -> None:
        """Starts with no workers, as a forked child must."""
        self.busy = False
        self._lock = threading.RLock()
        self._shared: Ring | None = None
        self._held: collections.deque[tuple[Slot, list[Block]]] = collections.deque(maxlen=SLOTS)
        self._workers: dict[int, _Workers] = {}
        self._pause_openmp = _find_openmp_pause()
        self._threads = self._shifts = 0

    def _new_ring(self) -> Ring:
        return Ring(self._hal_device, self._module, self._new_block)

    def _spare_ring(self) -> Ring:
        try:
            return self._spare.pop()
        except IndexError:
            return self._new_ring()

    def address(self, module: bytes, symbol: str) -> int:
        if (module, symbol) not in self._addresses:
            self._module = self._module or module
            ring = self._spare_ring()
            self._addresses[module, symbol] = ring.locate(module, symbol)
            self._spare.append(ring)
        return self._addresses[module, symbol]

    def launch(self, slot: Slot, arrays: Sequence[BlockArray]) -> None:
        if slot.threads == 1 and not self.busy:
            # A ring of its own needs no lock, so threads that each use one core run side by side.
            ring = self._spare_ring()
            ring.run(slot, arrays)
            self._spare.append(ring)
            return
        blocks = [array.block for array in arrays]
        with self._lock:
            ring = self._shared = self._shared or self._new_ring()
            ring.append(slot, [block.address for block in blocks])
            self.busy = True
            self._held.append((slot, blocks))
            if slot.threads > 1:
                self._pause_openmp(_SOFT_PAUSE)
                if slot.threads != self._threads or not ring.words[SHIFT]:
                    self._start_workers(ring, slot.threads)
            elif not ring.words[SHIFT]:
                self.finish()

    def _start_workers(self, ring: Ring, threads: int) -> None:
        if threads not in self._workers:
            self._workers[threads] = keep_forever(_Workers(threads, self._module, ring))
        self._threads, self._shifts = threads, self._shifts + 1
        try:
            ring.words[SHIFT] = self._shifts
            self._workers[threads].start()
        except BaseException:
            ring.words[SHIFT] = 0
            raise

    def finish(self) -> None:
        with self._lock:
            while self.busy and (ring := self._shared) is not None:
                ring.serve(ring.words[WRITTEN])
                if ring.words[DONE] == ring.words[WRITTEN]:
                    self.busy = False
                    self._held.clear()
