"""How a product multiplies its elements: one at a time, or by an instruction that sums several into each lane.

A *word* is as wide as a sum, and holds the `group` elements, consecutive along k, that one lane takes in one step.
"""

from typing import NamedTuple

from ..builder import Register, type_of
from ..frame import Machine
from ..point import widen

# By feature, the vectors' bytes and the instruction that multiplies unsigned by signed bytes, or 16-bit integers.
_BYTE_DOTS = {"avx512vnni": (64, "x86.avx512.vpdpbusd.512"), "avxvnni": (32, "x86.avx512.vpdpbusd.256")}
_PAIR_DOTS = {"avx512bw": (64, "x86.avx512.pmaddw.d.512"), "avx2": (32, "x86.avx2.pmadd.wd")}
_PAIR_DOTS |= {"sse2": (16, "x86.sse2.pmadd.wd")}
_BFLOAT_DOTS = {"avx512bf16": (64, "x86.avx512bf16.dpbf16ps.512")}


def converted(value: Register, dtype: str, element: str) -> Register:
    """A loaded element of a spec's `dtype` as the wider MLIR type `element`."""
    if dtype in ("si8", "ui8"):
        whole = value.cast("arith.extsi" if dtype == "si8" else "arith.extui", "i16" if element == "i16" else "i32")
        return whole.cast("arith.sitofp", element) if element.startswith("f") else whole
    return widen(value, dtype)


class Arithmetic(NamedTuple):
    """Sums of type `element` take `group` factors of type `factor` at a time, by LLVM's `intrinsic` if it is set."""

    element: str
    factor: str
    group: int = 1
    intrinsic: str = ""

    @property
    def flushes(self) -> bool:
        """Whether it takes subnormal numbers for zero."""
        return self.factor == "bf16"

    def factors(self, value: Register, dtype: str) -> Register:
        """Loaded elements as factors. Those of bfloat16 are its bits."""
        if self.factor == "i8" or self.factor == dtype:
            return value
        if self.factor != "bf16":
            return converted(value, dtype, self.factor)
        # The values are bytes, or were bfloat16, so nothing is lost.
        halves = value.builder.reinterpret(converted(value, dtype, "f32"), "i16")
        return value.builder.shuffle(halves, halves, range(1, halves.lanes, 2))

    def words(self, value: Register, dtype: str) -> Register:
        """A vector of loaded elements, consecutive along k, as words."""
        return value.builder.reinterpret(self.factors(value, dtype), self.element)

    def interleaved(self, rows: list[Register], dtype: str) -> Register:
        """A word for each lane of `group` vectors, which were loaded at consecutive k."""
        b, lanes = rows[0].builder, rows[0].lanes
        while len(rows) > 1:
            half, count = len(rows) // 2, rows[0].lanes
            picks = [i // 2 + i % 2 * count for i in range(2 * count)]
            rows = [b.shuffle(first, second, picks) for first, second in zip(rows[:half], rows[half:])]
        assert rows[0].lanes == lanes * self.group
        return self.words(rows[0], dtype)

    def multiply_add(self, left: Register, right: Register, total: Register) -> Register:
        """Adds the products of two vectors of words. With bytes, those on the left are unsigned."""
        b = total.builder
        if not self.intrinsic:
            return b.fma(left, right, total) if self.element.startswith("f") else total + left * right
        factors = type_of(self.factor, total.lanes * self.group)
        operands = [
            b.define(f"llvm.bitcast {x} : {x.type} to {factors}", self.factor, total.lanes * self.group)
            for x in (left, right)
        ]
        if self.factor != "i16":
            operands.insert(0, total)
        names, types = ", ".join(map(str, operands)), ", ".join(x.type for x in operands)
        text = f'llvm.call_intrinsic "llvm.{self.intrinsic}"({names}) : ({types}) -> {total.type}'
        result = b.define(text, self.element, total.lanes)
        return total + result if self.factor == "i16" else result

    def add(self, first: Register, second: Register) -> Register:
        return first.builder.op("arith.addf" if self.element.startswith("f") else "arith.addi", first, second)


def plain(element: str) -> Arithmetic:
    """Each factor is widened to the sums' type."""
    return Arithmetic(element, element)


def _with(machine: Machine, instructions: dict[str, tuple[int, str]], element: str, factor: str) -> Arithmetic | None:
    for feature, (size, name) in instructions.items():
        if feature in machine.features and size == machine.vector_bytes:
            return Arithmetic(element, factor, 4 if factor == "i8" else 2, name)
    return None


def fastest(machine: Machine, left_dtype: str, element: str, any_signs: bool = False) -> Arithmetic:
    """The quickest way for a product whose left operand has this dtype, and whose right one is no wider.

    Unless `any_signs` is set, it may be one whose factors are bytes, of which one side must be unsigned.
    """
    found = None
    if left_dtype == "bf16":
        found = _with(machine, _BFLOAT_DOTS, element, "bf16")
    elif left_dtype in ("si8", "ui8"):
        found = None if any_signs else _with(machine, _BYTE_DOTS, element, "i8")
        found = found or _with(machine, _PAIR_DOTS, element, "i16")
    return found or plain(element)
