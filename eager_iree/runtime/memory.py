"""A pool of device buffers in size classes. Fresh memory costs page faults, which triple a large add."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from .. import locks

_CACHE_LINE = 64
LARGE = 1 << 16
# A large request may take an idle block of one of this many larger classes.
LARGER_CLASSES = 5
# Idle blocks may raise the pool above its highest use by this share of it, and by no more than the use has
# ever fallen, since weights need no slack. They never exceed the cap.
SLACK = 0.25
SLACK_BYTES = 4 << 20
MAX_IDLE_BYTES = 4 << 30


class Block:
    """One allocation. `host` is its memory as bytes, from `address` on, where the host can reach it."""

    handle: Any = None

    __slots__ = ("address", "buffer", "host", "ref", "size")

    def __init__(self, buffer: rt.HalBuffer, host: np.ndarray | None = None) -> None:
        self.buffer = buffer
        self.ref = buffer.ref
        self.host: Any = host
        self.address = 0 if host is None else host.ctypes.data
        self.size = 0


def aligned_bytes(count: int) -> np.ndarray:
    """Host memory that starts a cache line. NumPy asks for huge pages for large arrays, which IREE does not."""
    try:
        raw = np.empty(count + _CACHE_LINE, np.uint8)
    except ValueError as error:
        raise MemoryError from error
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + count]


def size_class(nbytes: int) -> int:
    """Rounds up to one of eight sizes per power of two."""
    grain = max(64, 1 << max((nbytes - 1).bit_length() - 4, 0))
    return max(64, -(-nbytes // grain) * grain)


def fitting(nbytes: int) -> list[int]:
    """The classes whose blocks may serve a request, best first."""
    sizes = [size_class(nbytes)]
    for _ in range(LARGER_CLASSES if sizes[0] >= LARGE else 0):
        sizes.append(size_class(sizes[-1] + 1))
    return sizes


class _Lease(weakref.ref):
    """Stands for the object that uses a block."""

    __slots__ = ("block",)
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]
    block: Block


class Pool:
    """No Python code runs when a block's user dies, since a finalizer would swallow what a signal handler raises.
    The block is taken back at the pool's next use."""

    def __init__(self, create: Callable[[int], Block]) -> None:
        self._create = create
        # By size class, in order of last use.
        self._free: dict[int, list[Block]] = {}
        self._leases: set[_Lease] = set()
        self._ended: list[_Lease] = []
        self._used = self.idle = self.peak = self._swing = 0

    @property
    def used(self) -> int:
        with locks.memory:
            self._collect()
            return self._used

    def take(self, sizes: Sequence[int]) -> Block:
        """A block of one of the classes that `fitting` gave."""
        with locks.memory:
            self._collect()
            for size in sizes:
                if free := self._free.get(size):
                    self.idle -= size
                    return self._note_use(free.pop())
            size = sizes[0]
            peak = max(self.peak, self._used + size)
            self.trim(peak + min(int(peak * SLACK), self._swing) + SLACK_BYTES - self._used - size)
        block = self._create(size)
        block.size = size
        with locks.memory:
            return self._note_use(block)

    def _note_use(self, block: Block) -> Block:
        self._used += block.size
        self.peak = max(self.peak, self._used)
        return block

    def lease(self, block: Block, user: object) -> None:
        """Takes the block back once `user` has died."""
        lease = _Lease(user, self._ended.append)  # type: ignore[arg-type]
        lease.block = block
        self._leases.add(lease)

    def _collect(self) -> None:
        while self._ended:
            lease = self._ended.pop()
            self._leases.remove(lease)
            self.give_back(lease.block)

    def give_back(self, block: Block) -> None:
        with locks.memory:
            self._used -= block.size
            self._swing = max(self._swing, self.peak - self._used)
            if self.idle + block.size <= MAX_IDLE_BYTES:
                self.idle += block.size
                free = self._free[block.size] = self._free.pop(block.size, [])
                free.append(block)

    def trim(self, limit: int = 0) -> None:
        """Frees idle blocks, least recently used first, until at most `limit` bytes are idle."""
        with locks.memory:
            self._collect()
            while self.idle > max(limit, 0):
                size, free = next(iter(self._free.items()))
                if free:
                    free.pop()
                    self.idle -= size
                else:
                    del self._free[size]
