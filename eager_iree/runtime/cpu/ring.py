"""Python's side of a ring of CPU launches. `kernels.cpu.ring` has the layout, and the kernel that serves it."""

import functools
import platform
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import iree.runtime as rt
import numpy as np

from ...kernels.cpu.ring import DONE, FIRST_SLOT, SLOT_HEADER, SLOT_WORDS, SLOTS, UNTIL, WORDS, WRITTEN, key_of
from ...kernels.frame import SCRATCH_BYTES
from ..array import BlockArray
from ..hal import NO_RESULTS, HalDevice, call_arguments, keep_forever
from ..memory import Block, aligned_bytes

NewBlock = Callable[[np.ndarray], Block]

# When the ring is full, the caller helps until this many launches are left.
_LEAST_AHEAD = SLOTS // 4
_ARGUMENT_BYTES = 64
_PLACES = [8 * (FIRST_SLOT + number * SLOT_WORDS) for number in range(SLOTS)]
# It is zero on a thread that has called `torch.set_flush_denormal(True)`.
_SUBNORMAL = struct.unpack("d", struct.pack("Q", 1))[0]
# Whether other cores see this thread's writes in the order in which it made them.
_ORDERED_STORES = platform.machine() in ("x86_64", "AMD64")


@functools.cache
def _slot_layout(storages: int) -> struct.Struct:
    return struct.Struct(f"{SLOT_HEADER + storages + 1}Q")


class Slot(NamedTuple):
    """All of a launch but its storages. `scalars` lie at `scalars_at`, and must outlive the launch."""

    kernel_at: int
    tiles: int
    threads: int
    scalars_at: int
    scalars: np.ndarray
    layout: struct.Struct

    @classmethod
    def of(cls, kernel_at: int, tiles: int, threads: int, scalars: bytes, storages: int) -> "Slot":
        words = np.frombuffer(scalars, np.uint8)
        return cls(kernel_at, tiles, threads, words.ctypes.data, words, _slot_layout(storages))


class Ring:
    """For one Python thread at a time. `module` is any module of kernels, and `hal_device` is `local-sync`'s."""

    def __init__(self, hal_device: HalDevice, module: bytes, new_block: NewBlock) -> None:
        memory = aligned_bytes(8 * WORDS)
        memory[:] = 0
        self.words, self._bytes = memory.data.cast("q"), memory.data
        self._hal_device, self._new_block = hal_device, new_block
        self._address = memory.ctypes.data
        self._as_caller = self.arguments(workers=0)
        # One command buffer runs every dispatch as it is recorded. Submitting would double a launch's cost.
        context, function = hal_device.function(module, "open_inline")
        results = rt.VmVariantList(1)
        context.invoke(function, rt.VmVariantList(0), results)
        self._commands = results.get_as_ref(0)
        context, function = hal_device.function(module, "record_serve")
        arguments = call_arguments(self._commands, [self._as_caller], 1)
        self._serve = functools.partial(context.invoke, function, arguments, NO_RESULTS)
        keep_forever(self)

    def arguments(self, workers: int) -> Block:
        """The binding of `serve` for this many workers, or with none, for the caller. Their scratch follows it."""
        memory = aligned_bytes(_ARGUMENT_BYTES + max(workers, 1) * SCRATCH_BYTES)
        memory.view(np.uint64)[:3] = self._address, bool(workers), memory.ctypes.data + _ARGUMENT_BYTES
        return self._new_block(memory)

    def locate(self, module: bytes, symbol: str) -> int:
        """A kernel's address."""
        word = np.array([key_of(symbol)], np.int64)
        context, function = self._hal_device.function(module, "record_locate")
        context.invoke(function, call_arguments(self._commands, [self._new_block(word.view(np.uint8))], 1), NO_RESULTS)
        return word.view(np.uint64).item()

    def append(self, slot: Slot, addresses: list[int]) -> None:
        kernel_at, tiles, threads, scalars_at, _, layout = slot
        data = layout.pack(kernel_at, tiles, threads, not _SUBNORMAL, *addresses, scalars_at)
        size, words = layout.size, self.words
        # A signal handler may launch too, wherever there is a call. So none comes between a check and its write.
        while True:
            number = words[WRITTEN]
            if number - words[DONE] == SLOTS:
                self.serve(number - _LEAST_AHEAD)
                continue
            place = _PLACES[number % SLOTS]
            self._bytes[place : place + size] = data
            if not _ORDERED_STORES:
                self.serve(0)
            if words[WRITTEN] == number:
                words[WRITTEN] = number + 1
                return

    def run(self, slot: Slot, arrays: Sequence[BlockArray]) -> None:
        """`append` and `serve` in fewer steps, for an empty ring that nothing else can reach."""
        kernel_at, tiles, threads, scalars_at, _, layout = slot
        words = self.words
        number = words[WRITTEN]
        addresses = [array.block.address for array in arrays]
        layout.pack_into(
            words, _PLACES[number % SLOTS], kernel_at, tiles, threads, not _SUBNORMAL, *addresses, scalars_at
        )
        words[WRITTEN] = words[UNTIL] = number + 1
        self._serve()

    def serve(self, until: int) -> None:
        """Runs launches on this thread, beside any workers, until this many are complete. It is also a fence."""
        self.words[UNTIL] = until
        self._serve()
