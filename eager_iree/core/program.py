"""A program: the steps that compute an op or a fused region, as plain data.

Its *slots* number storages: the operands', then the results', then temporaries. Its *values* are what changes from
call to call: each operand's offset, then the call's numbers.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import dtypes
from .source import AtenSource
from .spec import Number, Spec

_MOST_SHOWN = 6
# The reason of the checks that PyTorch always answers with an error.
OUT_OF_RANGE = "an index is out of range"


class Allocate(NamedTuple):
    """Gives a slot new memory for `length` elements."""

    slot: int
    length: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"%{self.slot} = allocate {str(self.dtype).removeprefix('torch.')}[{self.length}]"


class Patch(NamedTuple):
    """Completes the scalar at `position` with a value: a number converted to `dtype`, or else an offset to add."""

    position: int
    value: int
    dtype: torch.dtype | None = None


class Launch(NamedTuple):
    """Runs a kernel on flat storages, which it writes in place."""

    source: Spec
    slots: tuple[int, ...]
    scalars: tuple[Number, ...]
    patches: tuple[Patch, ...]

    @property
    def written(self) -> list[int]:
        return [self.slots[binding] for binding in self.source.written]

    def completed(self, values: Sequence[Number]) -> list[Number]:
        """The scalars of one call."""
        scalars = list(self.scalars)
        for position, value, dtype in self.patches:
            given = values[value]
            scalars[position] = scalars[position] + given if dtype is None else dtypes.convert(given, dtype)
        return scalars

    def __str__(self) -> str:
        spec = self.source
        read = [f"%{slot}" for slot, binding in zip(self.slots, spec.bindings) if not binding.written]
        read += [f"${value}" for value in dict.fromkeys(p.value for p in self.patches if p.dtype is not None)]
        ops = dict.fromkeys(node.op for node in spec.nodes if node.op not in ("load", "scalar", "const"))
        sizes = "x".join(str(size) for size in self.scalars[: spec.rank] if size != 1) or "1"
        written = ", ".join(f"%{slot}" for slot in self.written)
        return f"{written} <- {spec.kind}[{sizes}] {' '.join(ops) or 'copy'} ({', '.join(read)})"


class Dense(NamedTuple):
    """All of a slot, as a row-major array. A size of None is one that only the kernel knows."""

    slot: int
    shape: tuple[int | None, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"%{self.slot}: {str(self.dtype).removeprefix('torch.')}[{sizes}]"


class Scalar(NamedTuple):
    """A number: the call's `value` of that position, or else `constant`. With a `dtype` it is passed as an array of
    no dimensions."""

    value: int | None
    constant: Number = 0
    dtype: torch.dtype | None = None

    def number(self, values: Sequence[Number]) -> Number:
        return self.constant if self.value is None else values[self.value]

    def __str__(self) -> str:
        return repr(self.constant) if self.value is None else f"${self.value}"


class Invoke(NamedTuple):
    """Calls a module of the upstream lowering, which gives its `results` new arrays. One of them may be an operand's
    slot only on a device whose arrays are never written in place."""

    source: AtenSource
    operands: tuple[Dense | Scalar, ...]
    results: tuple[Dense, ...]

    @property
    def written(self) -> list[int]:
        return [result.slot for result in self.results]

    def __str__(self) -> str:
        ops = dict.fromkeys(re.findall(r"= torch\.(aten\.[\w.]+)", self.source.text))
        named = " ".join(ops) if len(ops) <= _MOST_SHOWN else f"{len(ops)} kinds of op"
        return f"{', '.join(map(str, self.results))} <- invoke {named} ({', '.join(map(str, self.operands))})"


class Check(NamedTuple):
    """Stops the program if the int32 that a slot starts with is not zero. No operand has been written by then."""

    slot: int
    reason: str

    def __str__(self) -> str:
        return f"stop if %{self.slot}: {self.reason}"


class Release(NamedTuple):
    """Gives up a temporary."""

    slot: int

    def __str__(self) -> str:
        return f"release %{self.slot}"


Step = Allocate | Launch | Invoke | Check | Release


class Program(NamedTuple):
    """`name` is that of its ops. It allocates all that it needs before it first writes an operand."""

    name: str
    steps: tuple[Step, ...]
    operands: int
    results: int

    @property
    def slots(self) -> int:
        made = [step.slot for step in self.steps if type(step) is Allocate]
        made += [slot for step in self.steps if type(step) is Invoke for slot in step.written]
        return max(self.operands + self.results, max(made, default=-1) + 1)

    def writes(self, step: Step) -> list[int]:
        """The operands that a step changes."""
        return [slot for slot in step.written if slot < self.operands] if isinstance(step, Launch | Invoke) else []

    @property
    def written(self) -> set[int]:
        return {slot for step in self.steps for slot in self.writes(step)}

    def __str__(self) -> str:
        names = [f"%{slot}" for slot in range(self.operands + self.results)]
        header = f"{self.name}({', '.join(names[: self.operands])}) -> ({', '.join(names[self.operands :])})"
        return "\n  ".join([header, *map(str, self.steps)])
