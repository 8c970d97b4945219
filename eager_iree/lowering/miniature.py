"""A miniature is a small call that PyTorch accepts only if it accepts the real one, and whose results it lays out
in the same way. It remembers how to grow those results back."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..compat import torch as internals
from ..core import strides as st
from ..core.storage import Meta
from .call import Call, TensorSlot

_SIZE_ARGUMENTS = ("size", "normalized_shape", "input_sizes", "num_weights", "k", "repeats")
# No product of these is another product of them, so renaming cannot make two element counts agree.
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)


class Unfaithful(Exception):
    """The miniature cannot speak for this call."""


class Place(NamedTuple):
    """Item `at` of the shapes or lists called `names`, where a digit names a result. An integer is its own item.

    It shrinks by multiples of `step`, and keeps two steps more than `keep`.
    """

    names: str
    at: int = 0
    step: int = 1
    keep: int = 0


def resized(meta: Meta, shape: st.Shape) -> Meta:
    """The same order of strides, with gaps and repeats where they were, for other sizes."""
    if shape == meta.shape:
        return meta
    # A dimension ends at its size times its stride. `moved` says where each stride and the last end go.
    moved, end, new_end, highest = {0: 0}, 1, 1, 0
    for stride, size, new_size in sorted(zip(meta.strides, meta.shape, shape)):
        if stride not in moved:
            if stride < end and 3 <= len(shape) <= 5 and 0 < meta.strides[1] <= meta.strides[-1]:
                raise Unfaithful  # Whether it counts as channels-last depends on how far its dimensions interleave.
            wanted = new_end if stride == end else new_end + 1 if stride > end or size > 1 else 0
            moved[stride] = highest = max(wanted, highest + 1)
        if stride and size > 1:
            end, new_end = stride * size, moved[stride] * max(new_size, 1)
    return Meta(shape, tuple([moved[stride] for stride in meta.strides]), meta.dtype)


class Miniature:
    """It starts as the call itself. Indexing gives an argument by name, and a tensor as its shape.

    `shape` and `strides`, if set, are those of the real result. Without `takes_outs`, its `out=` tensors are empty.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.arguments = dict(zip(call.signature.names, call.args)) | call.kwargs
        self.shapes = [operand.layout.shape for operand in call.operands]
        self.shape: Sequence[int] | None = None
        self.strides: Sequence[int] | None = None
        self.takes_outs = True
        self._real_sizes: dict[int, int] | None = None
        self._growth: list[tuple[int, int, int, bool]] = []

    def __contains__(self, name: str) -> bool:
        return self.arguments.get(name) is not None

    def __getitem__(self, name: str) -> Any:
        if name not in self.arguments:
            schema = internals.schema(self.call.signature.op)
            return next((argument.default_value for argument in schema.arguments if argument.name == name), None)
        value = self.arguments[name]
        return self.shapes[value.index] if type(value) is TensorSlot else value

    def __setitem__(self, name: str, value: Any) -> None:
        if type(slot := self.arguments.get(name)) is TensorSlot:
            self.shapes[slot.index] = tuple(value)
        else:
            self.arguments[name] = value

    def rename(self) -> None:
        """Replaces the sizes by small ones that compare with each other, and with one, as they did."""
        given = {name: self.arguments[name] for name in _SIZE_ARGUMENTS if name in self.arguments}
        sizes = set(itertools.chain(*self.shapes, *(x if type(x) is not int else (x,) for x in given.values())))
        small = itertools.chain(_PRIMES, itertools.count(_PRIMES[-1] + 1))
        names = {size: min(size, name) for size, name in zip(sorted(size for size in sizes if size > 1), small)}
        self.shapes = [tuple([names.get(size, size) for size in shape]) for shape in self.shapes]
        for name, x in given.items():
            self.arguments[name] = names.get(x, x) if type(x) is int else [names.get(size, size) for size in x]
        self._real_sizes = {name: size for size, name in names.items()}

    def cut(self, *places: Place, loose: bool = False) -> None:
        """Takes the same number of steps from all the places, as many as each can spare.

        So sizes that agreed still do, and those that did not still do not. Arguments that the call lacks are
        passed over. With `loose`, so are sizes of zero or one, and dimensions that are absent, as in broadcasting.
        """
        if any(place.step < 1 for place in places):
            return
        chosen, spare = [], []
        for place in places:
            for name in place.names.split():
                if name in self:
                    value = self[name]
                    if loose and not (-len(value) <= place.at < len(value) and value[place.at] > 1):
                        continue
                    size = value if type(value) is int else value[place.at]
                    spare.append((size - place.keep) // place.step - 2)
                chosen.append((name, place))
        if (steps := min(spare, default=0)) > 0:
            for name, place in chosen:
                self.subtract(name, place.at, steps * place.step, loose)

    def subtract(self, name: str, index: int, amount: int, loose: bool = False) -> None:
        if name.isdigit():
            self._growth.append((int(name), index, amount, loose))
        elif name in self and type(self[name]) is int:
            self[name] -= amount
        elif name in self:
            sizes = list(self[name])
            sizes[index] -= amount
            self[name] = sizes

    def growth(self) -> int:
        """About how many times the elements of the miniature's results the real ones have."""
        if self.shape is not None:
            return math.prod(self.shape)
        return math.prod({(index, amount): 1 + amount // 2 for _, index, amount, _ in self._growth}.values())

    def operands(self) -> list[Meta]:
        return [resized(operand.layout.meta, shape) for operand, shape in zip(self.call.operands, self.shapes)]

    def restore(self, number: int, meta: Meta, operands: Sequence[Meta]) -> Meta:
        """What the real call has in place of result `number` of the miniature, which ran on `operands`."""
        shape = self._real_shape(number, meta.shape)
        if self.strides is not None:
            return Meta(shape, tuple(self.strides), meta.dtype)
        if 1 in shape and meta.strides != st.dense(meta.shape):
            # The stride of a dimension of size one may be any number, which PyTorch copies from an operand.
            for small, operand in zip(operands, self.call.operands):
                if small[:2] == meta[:2] and operand.layout.shape == shape:
                    return Meta(shape, operand.layout.strides, meta.dtype)
        return resized(meta, shape)

    def _real_shape(self, number: int, small: st.Shape) -> st.Shape:
        if self.shape is not None:
            return tuple(self.shape)
        if self._real_sizes is not None:
            try:
                return tuple([self._real_sizes[size] if size > 1 else size for size in small])
            except KeyError:
                raise Unfaithful from None
        shape = list(small)
        for result, index, amount, loose in self._growth:
            if result == number:
                if -len(small) <= index < len(small) and small[index] > 1 and (loose or 0 not in small):
                    shape[index] += amount
                elif not loose:
                    raise Unfaithful
        return tuple(shape)
