"""The values of a traced call, and the rules that keep each one computable in a single kernel.

A value has at most one *anchor*: a reduction (or several over the same rows), a scan, a matrix
product or an attention. When an operation would break that, it first stores an operand in a temporary buffer. Views
cost nothing: they change the strides of the leaves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from ..core import strides as st
from ..core.spec import Kind
from ..core.strides import Shape

# The nodes whose `attr` is a `Place`, those that have `sources`, and those that give a kernel its anchor.
LEAVES = ("load", "position")
READERS = ("load", "take", "matmul", "routine")
ANCHORS = ("reduce", "scan", "matmul")


@dataclass(eq=False)
class Buffer:
    """A flat storage. Reads of an operand (`slot` set) see it as it was before the call; reads of a
    temporary see it after all its writes.

    A temporary that lies `over` another is a later version of it, in the same memory: it starts with that one's
    contents, and its one write may read them. Nothing may read the older version after that.
    """

    numel: int
    dtype: torch.dtype
    slot: int | None = None
    writes: list[Write] = field(default_factory=list)
    margins: Margins | None = None
    over: Buffer | None = None

    def __post_init__(self) -> None:
        self._first: Buffer | None = self.over and self.over.memory

    @property
    def memory(self) -> Buffer:
        """Its first version."""
        return self._first or self


class Margins(NamedTuple):
    """Says of a temporary that `whole`, which loads it, is `inner` moved up by `before`, with zeros around."""

    whole: Any
    inner: Any
    before: Shape


class Place(NamedTuple):
    """An affine index. In an operand, `offset` counts from the offset that each call passes.

    In a complex tensor it counts reals, and has `pairs` set, since the call's offset counts pairs of them.
    """

    buffer: Buffer | None
    offset: int
    strides: Shape
    pairs: bool = False

    def moved(self, by: int, strides: Shape) -> Place:
        return Place(self.buffer, self.offset + by, strides, self.pairs)


class Argument(NamedTuple):
    """A Python number whose value each call passes anew; only its type is known to a rule."""

    slot: int
    kind: type


class Anchor(NamedTuple):
    """What decides a kernel's loops: a ``reduce`` or ``scan`` along `dims` of `domain`, a ``matmul`` or an
    ``attention``. Values with equal anchors can share a kernel."""

    kind: str
    domain: Shape
    dims: tuple[int, ...] = ()
    identity: object = None

    @property
    def row_shape(self) -> Shape:
        shape = list(self.domain)
        for dim in self.dims:
            shape[dim] = 1
        return tuple(shape)

    def admits(self, shape: Shape) -> bool:
        if self.kind == "attention":
            return True
        return shape == self.domain or (self.kind in ("reduce", "quantized") and shape == self.row_shape)


class Bound(NamedTuple):
    """A coordinate of a convolution's input, which has this `size` and `stride` along it, and zeros beyond."""

    place: Place
    size: int
    stride: int


class Product(NamedTuple):
    """The operands of a matrix product, for a kernel of this `kind`. Their strides cover the result's dimensions, then
    `depth`. The `bounds` are the right one's."""

    left: Place
    right: Place
    depth: Shape
    dtype: torch.dtype
    kind: Kind = "matmul"
    bounds: tuple[Bound, ...] = ()
    # Whether the right operand is int8, and only the left one has `dtype`.
    of_bytes: bool = False

    def viewed(self, move: Callable[[Place, int], Place | None]) -> Product | None:
        """This product with `move(place, len(depth))` for each place, if there are such, and no bound is split."""
        rank = len(self.depth)
        left, right, *places = (move(place, rank) for place in (*self[:2], *(bound.place for bound in self.bounds)))
        bounds = [old._replace(place=new) for old, new in zip(self.bounds, places) if new is not None]
        if left is None or right is None or len(bounds) < len(places):
            return None
        if any(sum(map(bool, bound.place.strides[:-rank])) > 1 for bound in bounds):
            return None
        return self._replace(left=left, right=right, bounds=tuple(bounds))


@dataclass(eq=False)
class Write:
    """Stores `value` at `place`, or, for a scatter, at the element `index` of the place's buffer.

    The dimensions `serial` may hit one element twice, and so run in order. The `twin` of a write of real parts is
    that of the imaginary ones, which the same kernel makes.
    """

    place: Place
    shape: Shape
    value: Value
    index: Value | None = None
    mask: Value | None = None
    combine: str | None = None
    serial: tuple[int, ...] = ()
    twin: Write | None = None

    @property
    def with_twin(self) -> list[Write]:
        return [self] if self.twin is None else [self, self.twin]

    @property
    def buffer(self) -> Buffer:
        assert self.place.buffer is not None
        return self.place.buffer

    @property
    def roots(self) -> list[Value]:
        if self.index is None and self.mask is None:
            return [self.value] if self.twin is None else [self.value, self.twin.value]
        return [value for value in (self.value, self.index, self.mask) if value is not None]


class Value:
    """A node of the graph. Operands broadcast, aligned at their last dimension."""

    __slots__ = ("anchor", "args", "attr", "dtype", "op", "shape", "stored")

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Shape,
        args: tuple[Self, ...] = (),
        attr: Any = None,
        anchor: Anchor | None = None,
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.shape = shape
        self.args = args
        self.attr = attr
        self.anchor = anchor
        self.stored: Self | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {list(self.shape)}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sources(self) -> list[Buffer]:
        """The buffers that this node itself reads."""
        if self.op == "routine":
            return self.attr.sources
        if self.op == "matmul":
            return [self.attr.left.buffer, self.attr.right.buffer]
        return [self.attr.buffer] if self.op == "load" else [self.attr] if self.op == "take" else []

    def numel(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def leaf(cls, op: str, dtype: torch.dtype, shape: Sequence[int], place: Place) -> Self:
        """A ``load`` from `place`, or its ``position``: the element's index itself."""
        shape = tuple(shape)
        strides = st.significant(shape, st.pad(place.strides, len(shape)))
        return cls(op, dtype, shape, attr=Place(place.buffer, place.offset, strides, place.pairs))

    @classmethod
    def blank(cls, shape: Sequence[int], dtype: torch.dtype, strides: Shape | None = None) -> Self:
        """A new temporary with dense `strides`, to be filled by writes before anything reads it."""
        place = Place(Buffer(math.prod(shape), dtype), 0, st.dense(shape) if strides is None else strides)
        return cls.leaf("load", dtype, shape, place)

    @classmethod
    def apply(cls, op: str, dtype: torch.dtype, *args: Self, attr: Any = None) -> Self:
        shape = st.broadcast(*[arg.shape for arg in args])
        anchor, operands = None, args
        for i, arg in enumerate(args):
            if arg.anchor is not None:
                if arg.stored is None and arg.anchor.admits(shape) and anchor in (None, arg.anchor):
                    anchor = arg.anchor
                else:
                    operands = (*operands[:i], arg.realize(), *operands[i + 1 :])
        return cls(op, dtype, shape, operands, attr, anchor)

    @classmethod
    def paired(cls, first: Self, second: Self) -> Self:
        """Two values side by side along a new last dimension, as a complex tensor's parts lie in memory.

        Its anchor admits no shape, so it is stored before anything uses it, except for views that keep the parts apart.
        """
        parts = [x if x.anchor is None or x.anchor.kind == "reduce" else x.realize() for x in (first, second)]
        both = cls.apply("paired", first.dtype, *parts)
        return cls("paired", both.dtype, (*both.shape, 2), both.args, anchor=Anchor("paired", ()))

    def part(self, number: int) -> Self:
        """One of the two items along the last dimension."""
        return self.as_strided(self.shape[:-1], st.dense(self.shape)[:-1], number)

    def realize(self, strides: Shape | None = None) -> Self:
        """This value as a load: from where it already is, unless other dense `strides` are asked for."""
        held = self if self.op == "load" else self.stored
        if held is not None and (strides is None or held.attr.strides == st.significant(self.shape, strides)):
            return held
        return self.copy(strides)

    def copy(self, strides: Shape | None = None) -> Self:
        """This value in a temporary of its own, which later kernels read instead of recomputing it."""
        target = self.blank(self.shape, self.dtype, strides)
        target.assign(self)
        if self.op != "load" and self.stored is None:
            self.stored = target
        return target

    def plain(self) -> Self:
        """This value without an anchor."""
        return self if self.anchor is None else self.realize()

    def assign(self, value: Self) -> None:
        """Writes `value`, of this dtype, to the elements that this load reads."""
        assert self.op == "load" and value.dtype == self.dtype
        if 0 not in self.shape and value.op == "paired":
            parts = [(self.part(i).attr, self.shape[:-1], value.part(i).expand(self.shape[:-1])) for i in range(2)]
            self.attr.buffer.writes.append(Write(*parts[0], twin=Write(*parts[1])))
        elif 0 not in self.shape:
            value = value if value.shape == self.shape else value.expand(self.shape)
            self.attr.buffer.writes.append(Write(self.attr, self.shape, value))

    def expand(self, shape: Sequence[int]) -> Self:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if st.broadcast(shape, self.shape) != shape:
            raise ValueError(f"cannot expand {self.shape} to {shape}")
        source = self if self.anchor is None or self.anchor.admits(shape) else self.realize()
        source = source.stored or source
        if source.op in LEAVES:
            return self.leaf(source.op, self.dtype, shape, source.attr)
        return type(self)("expand", self.dtype, shape, (source,), anchor=source.anchor)

    def as_strided(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0, layout: Shape | None = None
    ) -> Self:
        """A view of this value as if it were stored with the dense strides `layout` (row-major)."""
        shape, layout = tuple(shape), st.dense(self.shape) if layout is None else layout
        if 0 in shape:
            return self.blank(shape, self.dtype)
        view = (shape, st.significant(shape, strides), offset)
        if view == (self.shape, st.significant(self.shape, layout), 0):
            return self
        moved = self._push_view(layout, view)
        return moved or self.realize(layout).as_strided(shape, strides, offset, layout)

    def _push_view(self, layout: Shape, view: tuple[Shape, Shape, int]) -> Self | None:
        """The view as a copy of this value's graph with other strides at its leaves, if there are such strides."""
        shape, rank = view[0], self.ndim

        def move(place: Place, depth: int = 0) -> Place | None:
            strides = st.pad(place.strides, rank + depth)
            found = st.restride(self.shape, layout, strides[:rank], view)
            return found and place.moved(found[0], found[1] + strides[rank:])

        held = self.stored or self
        if held.op in LEAVES:
            place = move(held.attr)
            return place and self.leaf(held.op, held.dtype, shape, place)
        if held.op == "paired":
            return held._view_of_parts(layout, *view)
        moved: dict[Value, Self] = {}
        result: Any
        anchor: Anchor | None
        for node in walk([self], as_stored):
            if node.op in LEAVES:
                place = move(node.attr)
                result = place and self.leaf(node.op, node.dtype, shape, place)
            elif node.op == "matmul":
                once = math.prod(shape) == self.numel() and st.is_dense(shape, view[1])
                # A convolution's kernel suits one order of its result's dimensions.
                in_order = node.attr.kind == "matmul" or st.reshaped(self.shape, layout, shape) == view[1]
                attr = once and in_order and node.attr.viewed(move)
                anchor = Anchor("matmul", shape, identity=object())
                result = attr and type(self)("matmul", node.dtype, shape, (), attr, anchor)
            elif node.op in ("reduce", "scan"):
                result = None
            elif node.args:
                args = tuple([moved[arg.stored or arg] for arg in node.args])
                anchor = next((arg.anchor for arg in args if arg.anchor), None)
                result = type(self)(node.op, node.dtype, shape, args, node.attr, anchor)
            else:
                result = node
            if not result:
                return None
            moved[node] = result
        root = moved[held]
        return root if root.shape == shape else type(self)("expand", self.dtype, shape, (root,))

    def _view_of_parts(self, layout: Shape, shape: Shape, strides: Shape, offset: int) -> Self | None:
        has_both = (shape[-1:], strides[-1:], offset % 2) == ((2,), (1,), 0)
        rank = len(shape) - has_both
        if layout[-1] != 1 or any(stride % 2 for stride in strides[:rank]):
            return None
        halved, dense = (tuple(stride // 2 for stride in given) for given in (strides[:rank], layout[:-1]))
        parts = self.args if has_both else [self.args[offset % 2]]
        views = [part.expand(self.shape[:-1]).as_strided(shape[:rank], halved, offset // 2, dense) for part in parts]
        return self.paired(*views) if has_both else views[0]


def as_stored(node: Value) -> Value:
    return node.stored or node


def walk(roots: Iterable[Value], resolve: Callable[[Value], Value] | None = None) -> list[Value]:
    """Every node under `roots`, operands first. `resolve` may put another node in a node's place."""
    order: list[Value] = []
    seen: set[Value] = set()
    path: list[tuple[Value, Iterator[Value]]] = []
    rest = iter(roots)
    while True:
        for node in rest:
            if resolve is not None:
                node = resolve(node)
            if node not in seen:
                seen.add(node)
                if node.args:
                    path.append((node, rest))
                    rest = iter(node.args)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, rest = path.pop()
            order.append(node)


def count_products(buffers: Sequence[Buffer]) -> int:
    """How many matrix products it takes to fill these buffers."""
    filled = set(buffers)
    stack = [root for buffer in filled for write in buffer.writes for root in write.roots]
    seen: set[Value] = set()
    count = 0
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack += node.args
            count += node.op in ("matmul", "dot")
            for source in node.sources if node.op in READERS else ():
                if source.writes and source not in filled:
                    filled.add(source)
                    stack += [root for write in source.writes for root in write.roots]
    return count
