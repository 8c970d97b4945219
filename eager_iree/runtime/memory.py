"""A pool of device buffers in size classes. Fresh memory costs page faults, which triple a large add."""

from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np

_CACHE_LINE = 64
_LARGE = 1 << 16
_SMALL_BLOCKS_KEPT = 256
# A request may take an idle block of one of this many larger classes.
_LARGER_CLASSES = 5
# Idle blocks may raise the pool above its highest use by this share of it, and by no more than the use has
# ever fallen, since weights need no slack. They never exceed the cap.
_SLACK = 0.25
_SLACK_BYTES = 4 << 20
_MAX_IDLE_BYTES = 4 << 30


class Block:
    """One allocation. `host` is its memory as bytes, from `address` on, where the host can reach it."""

    __slots__ = ("address", "buffer", "home", "host", "ref", "size")

    def __init__(self, buffer: rt.HalBuffer, host: np.ndarray | None = None) -> None:
        self.buffer = buffer
        self.ref = buffer.ref
        self.host: Any = host
        self.address = 0 if host is None else host.ctypes.data
        self.size = 0
        self.home: Callable[[Block], None] = _forget


def _forget(block: Block) -> None:
    pass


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


class Pool:
    """It takes no lock: blocks come back from finalizers, on any thread, and each step is atomic."""

    def __init__(self, create: Callable[[int], Block]) -> None:
        self._create, self._max_idle = create, _MAX_IDLE_BYTES
        self._small: dict[int, Callable[[], Block]] = {}
        self._large: dict[int, list[Block]] = {}
        self.used = self.idle = self.peak = self._swing = 0

    def source(self, nbytes: int) -> Callable[[], Block]:
        """A function that hands out blocks of at least `nbytes`."""
        size = size_class(nbytes)
        if size >= _LARGE:
            sizes = [size]
            for _ in range(_LARGER_CLASSES):
                sizes.append(size_class(sizes[-1] + 1))
            return lambda: self._take_large(sizes)
        if size not in self._small:
            self._small[size] = self._small_source(size)
        return self._small[size]

    def _small_source(self, size: int) -> Callable[[], Block]:
        free: list[Block] = []
        most = _SMALL_BLOCKS_KEPT  # Blocks still come back at exit, after this module's names have gone.

        def give_back(block: Block) -> None:
            if len(free) < most:
                free.append(block)

        def take() -> Block:
            try:
                return free.pop()
            except IndexError:
                block = self._create(size)
                block.size, block.home = size, give_back
                return block

        return take

    def _take_large(self, sizes: list[int]) -> Block:
        for size in sizes:
            try:
                block = self._large[size].pop()
            except (KeyError, IndexError):
                continue
            self.idle -= size
            break
        else:
            size = sizes[0]
            peak = max(self.peak, self.used + size)
            self.trim(peak + min(int(peak * _SLACK), self._swing) + _SLACK_BYTES - self.used - size)
            block = self._create(size)
            block.size, block.home = size, self._give_back_large
        self.used += size
        self.peak = max(self.peak, self.used)
        return block

    def _give_back_large(self, block: Block) -> None:
        self.used -= block.size
        self._swing = max(self._swing, self.peak - self.used)
        if self.idle + block.size <= self._max_idle:
            self.idle += block.size
            # Re-inserting keeps the classes in order of last use.
            free = self._large[block.size] = self._large.pop(block.size, [])
            free.append(block)

    def trim(self, limit: int = 0) -> None:
        """Frees idle blocks, least recently used first, until at most `limit` bytes are idle."""
        classes = list(self._large.items())
        # Counted afresh, since two threads that give blocks back at once can drop a list.
        self.idle = sum(size * len(free) for size, free in classes)
        for size, free in classes:
            while free and self.idle > limit:
                del free[-1:]
                self.idle -= size
