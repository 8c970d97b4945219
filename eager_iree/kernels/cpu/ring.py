"""The ring of CPU launches: its layout in 64-bit words, and the kernel that runs it.

Python appends a launch by filling a slot, which costs far less than a command buffer. The kernel `serve`, run
by IREE's workers and by the caller's thread, takes the launches in order and calls each one's kernel once per
tile, as IREE calls it once per workgroup. A thread starts on a range of tiles of its own, which keeps its data
in its cache from op to op, and then takes what is left of the others'. So one that wakes late costs nothing.
"""

import hashlib
from collections.abc import Sequence

from ..builder import Builder, Memory, Register, Registers
from ..frame import SCRATCH_BYTES

# Each counter has a cache line to itself.
_LINE = 8
# Launches appended, and launches complete.
WRITTEN, DONE = 0, _LINE
# Not zero while the workers serve. They leave when it changes, and clear it when they have been idle for long.
SHIFT = 2 * _LINE
# The caller's thread serves until this many launches are complete.
UNTIL = 3 * _LINE
_FINISHED_TILES = 4 * _LINE
# For each range of tiles: a launch's number, shifted left, plus how many of its tiles have been taken.
_CLAIMS, _TILE_BITS = 5 * _LINE, 20
MAX_THREADS = 256

# A slot has a kernel's address, the number of tiles and of threads, whether to flush subnormal numbers to zero,
# and then the address of each binding.
SLOT_HEADER = 4
SLOTS, SLOT_WORDS = 128, 8 * _LINE
FIRST_SLOT = _CLAIMS + MAX_THREADS * _LINE
WORDS = FIRST_SLOT + SLOTS * SLOT_WORDS

# About half a millisecond.
_IDLE_TURNS = 24_000

# In `iree_hal_executable_dispatch_state_v0_t`: the word with `workgroup_count_x` in its upper half, and
# `binding_ptrs`. Of the workgroup's state, kernels read `workgroup_id_x`, which comes first, and `local_memory`.
_COUNT_WORD, _BINDINGS_WORD, _WORKGROUP_WORD, _LOCAL_MEMORY_WORD = 1, 4, 8, 10
_SPARE_WORD = 15

# IREE refuses indirect calls, so `serve` calls a function that jumps to its last argument.
_JUMP = """\
        llvm.func internal @jump(%0: !llvm.ptr, %1: !llvm.ptr, %2: !llvm.ptr, %3: !llvm.ptr)
            attributes {{sym_visibility = "private", passthrough = ["naked", "noinline"]}} {{
          llvm.inline_asm has_side_effects "{instruction}", "" : () -> ()
          llvm.return
        }}"""


def jump(x86: bool) -> str:
    return _JUMP.format(instruction="jmp *%rcx" if x86 else "br x3")


def key_of(symbol: str) -> int:
    return int.from_bytes(hashlib.sha256(symbol.encode()).digest()[:8], "little", signed=True)


def locate(layout: str, symbols: Sequence[str]) -> Builder:
    """The one binding has the `key_of` a kernel of this module, and gets that kernel's address in its place."""
    b = Builder()
    word = b.binding(layout, 0, "i64", 1)
    key, found = b.load(word, 0), b.const(0, "i64")
    for symbol in symbols:
        function = b.define(f"func.constant @{symbol} : () -> ()", "() -> ()")
        pointer = b.define(f"builtin.unrealized_conversion_cast {function} : () -> () to !llvm.ptr", "!llvm.ptr")
        address = b.define(f"llvm.ptrtoint {pointer} : !llvm.ptr to i64", "i64")
        found = b.select(key.eq(key_of(symbol)), address, found)
    b.store(word, 0, found)
    return b


def serve(layout: str, x86: bool) -> Builder:
    """The one binding has the ring's address, 1 for the workers or 0 for the caller's thread, and the address of
    `SCRATCH_BYTES` for each workgroup."""
    b = Builder()
    _Server(b, b.binding(layout, 0, "i64", 3), x86).emit()
    return b


class _Server:
    def __init__(self, b: Builder, arguments: Memory, x86: bool) -> None:
        self.b, self.x86 = b, x86
        self.ring, role, scratch = (b.index(b.load(arguments, i)) for i in range(3))
        self.is_worker = role.eq(1)
        workgroup = b.define("hal.interface.workgroup.id[0] : index", "index")
        self.me = workgroup + role
        state = f"llvm.alloca {b.const(2 * _WORKGROUP_WORD, 'i64')} x i64 {{alignment = 64}} : (i64) -> !llvm.ptr"
        self.state = b.index(b.define(f"llvm.ptrtoint {b.define(state, '!llvm.ptr')} : !llvm.ptr to i64", "i64"))
        self._store(_LOCAL_MEMORY_WORD, scratch + workgroup * SCRATCH_BYTES, self.state)

    def _pointer(self, word: Register | int, base: Register | None = None) -> Register:
        address = ((base or self.ring) + self.b.index(word) * 8).cast("arith.index_cast", "i64")
        return self.b.define(f"llvm.inttoptr {address} : i64 to !llvm.ptr", "!llvm.ptr")

    def _word(self, value: Register | int) -> Register:
        return self.b.index(value).cast("arith.index_cast", "i64")

    def _load(self, word: Register | int, base: Register | None = None) -> Register:
        text = f"llvm.load {self._pointer(word, base)} atomic acquire <alignment = 8> : !llvm.ptr -> i64"
        return self.b.index(self.b.define(text, "i64"))

    def _store(self, word: Register | int, value: Register | int, base: Register | None = None) -> None:
        operands = f"{self._word(value)}, {self._pointer(word, base)}"
        self.b.line(f"llvm.store {operands} atomic release <alignment = 8> : i64, !llvm.ptr")

    def _swap(self, word: Register | int, old: Register, new: Register | int) -> Register:
        """Whether the word was `old`, and is now `new`."""
        operands = f"{self._pointer(word)}, {self._word(old)}, {self._word(new)}"
        pair = self.b.define(f"llvm.cmpxchg {operands} acq_rel monotonic : !llvm.ptr, i64", "")
        return self.b.define(f"llvm.extractvalue {pair}[1] : !llvm.struct<(i64, i1)>", "i1")

    def _pause(self) -> None:
        self.b.line(f'llvm.inline_asm has_side_effects "{"pause" if self.x86 else "isb"}", "" : () -> ()')

    def _float_mode(self) -> Register:
        if not self.x86:
            return self.b.index(
                self.b.define('llvm.inline_asm has_side_effects "mrs $0, fpcr", "=r" : () -> i64', "i64")
            )
        self._store(_SPARE_WORD, 0, self.state)
        self._on_spare_word("stmxcsr")
        return self._load(_SPARE_WORD, self.state)

    def _set_float_mode(self, mode: Register) -> None:
        if self.x86:
            self._store(_SPARE_WORD, mode, self.state)
            self._on_spare_word("ldmxcsr")
        else:
            self.b.line(f'llvm.inline_asm has_side_effects "msr fpcr, $0", "r" {self._word(mode)} : (i64) -> ()')

    def _on_spare_word(self, instruction: str) -> None:
        operands = f'"{instruction} ($0)", "r,~{{memory}}" {self._pointer(_SPARE_WORD, self.state)}'
        self.b.line(f"llvm.inline_asm has_side_effects {operands} : (!llvm.ptr) -> ()")

    def emit(self) -> None:
        b = self.b
        b.line("llvm.fence seq_cst")
        self.flushing_mode = self._float_mode()
        shift, until = self._load(SHIFT), self._load(UNTIL)

        def goes_on(idle: Register) -> Register:
            on_shift = self._load(SHIFT).eq(shift) & (b.const(0) < shift)
            return b.select(self.is_worker, on_shift, self._load(DONE) < until)

        def end_shift() -> None:
            self._swap(SHIFT, shift, 0)

        def rest(idle: Register) -> Registers:
            self._pause()
            b.branch(self.is_worker & idle.eq(_IDLE_TURNS), end_shift)
            return [idle + 1]

        def turn(idle: Register) -> Registers:
            launch = self._load(DONE)
            return b.branch(launch < self._load(WRITTEN), lambda: self._join(launch), lambda: rest(idle), [idle])

        b.repeat([b.const(0)], goes_on, turn)
        self._set_float_mode(self.flushing_mode)

    def _join(self, launch: Register) -> Registers:
        """Runs what tiles it can get, and waits for the others."""
        b = self.b
        slot = launch % SLOTS * SLOT_WORDS + FIRST_SLOT
        tiles, threads = self._load(slot + 1), self._load(slot + 2)
        # IREE always flushes subnormal numbers, and PyTorch only if it is asked to.
        exact_mode = self.flushing_mode & ~(0x8040 if self.x86 else 1 << 24)
        self._set_float_mode(b.select(self._load(slot + 3).eq(0), exact_mode, self.flushing_mode))

        def drain(turn: Register) -> None:
            owner = (self.me + turn) % threads
            start, stop = (tiles * (owner + i) // threads for i in range(2))
            claims, untouched = owner * _LINE + _CLAIMS, launch * (1 << _TILE_BITS)

            def next_tile(seen: Register) -> Register:
                return start + b.op("arith.maxsi", seen, untouched) - untouched

            def claim(seen: Register) -> Registers:
                tile = next_tile(seen)
                won = self._swap(claims, seen, untouched + tile - start + 1)
                b.branch(won, lambda: self._run(launch, slot, tile, tiles))
                return [self._load(claims)]

            b.repeat([self._load(claims)], lambda seen: next_tile(seen) < stop, claim)

        def wait(done: Register) -> Registers:
            self._pause()
            return [self._load(DONE)]

        # Once the launch is complete, its slot may have been filled again.
        b.branch(self._load(DONE).eq(launch), lambda: b.loop(0, threads, 1, drain))
        b.repeat([launch], lambda done: done.eq(launch), wait)
        return [b.const(0)]

    def _run(self, launch: Register, slot: Register, tile: Register, tiles: Register) -> None:
        b = self.b
        self._store(_COUNT_WORD, tiles * (1 << 32), self.state)
        self._store(_BINDINGS_WORD, self.ring + (slot + SLOT_HEADER) * 8, self.state)
        self._store(_WORKGROUP_WORD, tile, self.state)
        kernel, dispatch = self._pointer(0, self._load(slot)), self._pointer(0, self.state)
        operands = f"{dispatch}, {dispatch}, {self._pointer(_WORKGROUP_WORD, self.state)}, {kernel}"
        b.line(f"llvm.call @jump({operands}) : (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> ()")
        count = f"llvm.atomicrmw add {self._pointer(_FINISHED_TILES)}, {b.const(1, 'i64')} acq_rel : !llvm.ptr, i64"

        def complete() -> None:
            self._store(_FINISHED_TILES, 0)
            self._store(DONE, launch + 1)

        b.branch((b.index(b.define(count, "i64")) + 1).eq(tiles), complete)
