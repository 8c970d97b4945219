"""What every kernel starts with: its bindings, its scalars, and its share of the work.

The last binding holds the launch's scalars, one 64-bit word each, followed by three tile sizes.
"""

from typing import NamedTuple

from ..core.spec import Spec
from .builder import Builder, Register
from .linalg import Program

# bfloat16 travels as its bits: few targets load it, and none of ours computes in it. On a GPU,
# so does float16.
STORAGE_TYPES = {"i1": "i8", "ui8": "i8", "si8": "i8", "si16": "i16", "si32": "i32", "si64": "i64"}
STORAGE_TYPES |= {"f16": "f16", "bf16": "i16", "f32": "f32", "f64": "f64"}


class Machine(NamedTuple):
    """`vector_bytes` is 0 on a GPU, where each thread computes scalars."""

    vector_bytes: int
    registers: int
    has_f64: bool

    @property
    def is_gpu(self) -> bool:
        return not self.vector_bytes


class Frame:
    def __init__(self, spec: Spec, program: Program, machine: Machine, layout: str) -> None:
        self.spec, self.program, self.machine = spec, program, machine
        self.builder = b = Builder()
        stored = STORAGE_TYPES | ({"f16": "i16"} if machine.is_gpu else {})
        elements = [stored[binding.dtype] for binding in spec.bindings] + ["i64"]
        # Only the types need a length: the scheduler has kept every access within its storage.
        length = (1 << 31) - 1 if machine.is_gpu else 1 << 56
        *self.bindings, self.words = (b.binding(layout, i, element, length) for i, element in enumerate(elements))
        words = [b.index(b.load(self.words, i)) for i in range(spec.geometry_length)]
        geometry = spec.geometry(words)
        self.sizes: list[Register] = list(geometry.sizes)  # type: ignore[arg-type]
        self.accesses: list[tuple[Register, list[Register]]] = geometry.accesses  # type: ignore[assignment]
        self.values = [self._value(spec.geometry_length + i, dtype) for i, dtype in enumerate(spec.value_dtypes)]

    def _value(self, position: int, dtype: str) -> Register:
        word = self.builder.load(self.words, position)
        if dtype == "i1":
            return self.builder.compare("ne", word, 0)
        if dtype.endswith("32"):
            word = word.cast("arith.trunci", "i32")
        return word.cast("arith.bitcast", dtype) if dtype.startswith("f") else word

    def launch_word(self, number: int) -> Register:
        """One of the three words that follow the scalars."""
        return self.builder.index(self.builder.load(self.words, self.spec.geometry_length + len(self.values) + number))
