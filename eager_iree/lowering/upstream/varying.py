"""Decides which sizes and numbers of a call its module leaves open.

Static sizes give IREE's best code, so a module starts with them. Once an op has been seen with several values at
the same places, as in a loop over a growing sequence, those places become arguments.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from ...compat import torch as internals
from ...core import strides as st
from ...core.spec import Number
from ...core.storage import Meta
from ..call import Call, TensorSlot

# ("operand", number, dim), ("result", number, dim) or ("argument", name, position in its list).
Site = tuple[str, int | str, int]
Values = dict[Site, Number]

# This many earlier calls that differ from a new one in the same way make a loop.
_IN_LINE = 3
# However they differ, an op gets no more static modules than this for operands of one kind.
_MOST_STATIC = 8
_MAX_FAMILIES = 4096
# The integer arguments that follow the sizes of tensors. The others, such as `dim` and `stride`, choose the code.
_SIZES = frozenset(
    "size output_size input_size input_sizes normalized_shape num_weights n m k steps repeats start end index "
    "length diagonal pad shifts N C HxW".split()
)


@dataclasses.dataclass
class Family:
    """Calls of one op that differ only in sizes above 1 and in numbers. `patterns` hold the values that are still
    fixed in each of its dynamic modules, and `refused` the sets of open sites that did not compile."""

    seen: list[Values] = dataclasses.field(default_factory=list)
    patterns: list[Values] = dataclasses.field(default_factory=list)
    refused: set[frozenset[Site]] = dataclasses.field(default_factory=set)

    def free_sites(self, values: Values) -> frozenset[Site]:
        """What to leave open for this call; nothing, for a static module."""
        if values in self.seen:
            return frozenset()
        for fixed in self.patterns:
            if fixed.items() <= values.items():
                return frozenset(values.keys() - fixed.keys())
        changes = [frozenset(site for site in values if old[site] != values[site]) for old in self.seen]
        # From layer to layer some sizes grow while others shrink. In a loop they all move together.
        together = [c for c, old in zip(changes, self.seen) if len({old[site] < values[site] for site in c}) == 1]
        free = next((change for change in together if together.count(change) >= _IN_LINE), frozenset())
        if len(self.seen) >= _MOST_STATIC or self.patterns:
            free = frozenset().union(*changes, *(values.keys() - fixed.keys() for fixed in self.patterns))
        return frozenset() if free in self.refused else free

    def record(self, values: Values, free: frozenset[Site]) -> None:
        """Notes that a module with these open sites has served a call."""
        fixed = {site: value for site, value in values.items() if site not in free}
        known = self.patterns if free else self.seen
        if fixed not in known:
            known.append(fixed)
            del known[: -4 * _MOST_STATIC]


class History:
    """The families of calls that one device has seen."""

    def __init__(self) -> None:
        self._families: dict[Hashable, Family] = {}

    def family(self, call: Call, arguments: dict[str, Any], results: Sequence[Meta | None]) -> tuple[Family, Values]:
        values: Values = {}

        def vary(site: Site, value: Number) -> Hashable:
            values[site] = value
            return type(value).__name__

        def tensor(role: str, number: int, meta: Meta) -> Hashable:
            # Sizes of 0 and 1 change what an op does: a dynamic size would not broadcast.
            shape = [size if size < 2 else vary((role, number, dim), size) for dim, size in enumerate(meta.shape)]
            order = [dim for dim in st.order_of(meta.strides) if meta.shape[dim] > 1]
            return meta.dtype, *shape, *order

        def argument(name: str, value: Any, position: int = 0) -> Hashable:
            if isinstance(value, list | tuple):
                return tuple(argument(name, item, i) for i, item in enumerate(value))
            if type(value) is TensorSlot:
                return tensor("operand", value.index, call.operands[value.index].layout.meta)
            return vary(("argument", name, position), value) if may_vary(name, value) else repr(value)

        def may_vary(name: str, value: Any) -> bool:
            if type(value) not in (int, float) or value != value:
                return False
            if name == "exponent":  # torch-mlir multiplies out a whole constant, and has no other way for x < 0.
                return value % 1 != 0
            return name in numbers or (name in _SIZES and value > 1)

        schema = internals.schema(call.signature.op).arguments
        numbers = {a.name for a in schema if any(kind in str(a.type) for kind in ("number", "float", "Tensor"))}
        key = call.signature.op, *(argument(*item) for item in arguments.items())
        key += tuple(meta and tensor("result", number, meta) for number, meta in enumerate(results))
        if len(self._families) >= _MAX_FAMILIES:
            self._families.clear()
        return self._families.setdefault(key, Family()), values
