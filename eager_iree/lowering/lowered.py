"""What a lowering makes of a call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import strides as st
from ..core.program import Program
from ..core.storage import Meta
from .call import Call, flatten
from .metadata import Description


class Outputs(NamedTuple):
    """Where a call's results go: into the operands `targets`, or into new storages if there are none."""

    targets: list[int]
    results: Sequence[Meta | None]

    @classmethod
    def of(cls, call: Call, description: Description) -> "Outputs":
        targets = call.slots(call.signature.targets)
        if targets:
            return cls(targets, description.targets)
        return cls(targets, flatten(description.results) if call.signature.returns else [])

    @property
    def fresh(self) -> list[Meta]:
        return [] if self.targets else [meta for meta in self.results if meta is not None]

    @property
    def shape(self) -> st.Shape:
        return next((meta.shape for meta in self.results if meta is not None), ())


@dataclasses.dataclass(eq=False)
class Lowered:
    """A call's program, or a function that makes it, and what the dispatcher must know before it runs.

    `written` are the operands that it changes. One that is `fusable` may join a region, and then needs no program
    of its own; one that `leads` starts a region, unless it takes the result of a `prologue` that has just done so.
    A prologue that `feeds` converts a matrix of bytes to floats. Even without `fuse` it waits for a product to join it,
    which then reads the bytes.
    """

    call: Call
    outputs: Outputs
    source: Program | Callable[[], Program]
    written: frozenset[int]
    has_checks: bool
    fusable: bool = False
    leads: bool = False
    prologue: bool = False
    feeds: bool = False

    def program(self) -> Program:
        if not isinstance(self.source, Program):
            self.source = self.source()
        return self.source
