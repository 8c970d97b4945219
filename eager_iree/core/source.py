"""What the upstream lowering compiles. Workers read it, so it needs no torch."""

from typing import Literal, NamedTuple

# ``op`` is the way of one eager op. The others are torch-mlir's backends, for a graph that was traced whole.
Pipeline = Literal["op", "linalg", "tosa"]


class AtenSource(NamedTuple):
    """A module in the torch dialect whose one function is `main`, and the pipeline that lowers it."""

    text: str
    pipeline: Pipeline = "op"

    def __str__(self) -> str:
        return self.text
