"""Turns a scheduled kernel into a spec and the scalars of one launch.

Dimensions that are contiguous together are collapsed and ranks are padded to fixed numbers, so that
calls of different shapes and ranks come out as the same spec.
"""

import math
from typing import NamedTuple

import torch

from ..core import dtypes
from ..core import strides as st
from ..core.program import Patch
from ..core.spec import Access, Binding, Kind, Node, Number, Spec, Store, Stride
from .nodes import Argument, Buffer, Place, Value
from .schedule import Cluster

Groups = list[list[int]]

# A window this narrow leaves vector lanes idle, so lanes run across windows instead.
_NARROW_WINDOW = 8


class SizedSpec(NamedTuple):
    """A launch, before its buffers have slots."""

    spec: Spec
    buffers: list[Buffer]
    scalars: list[Number]
    patches: list[Patch]


class _Loops(NamedTuple):
    kind: Kind
    groups: list[Groups]
    lane: list[int] | None


def lower(kernel: Cluster) -> SizedSpec:
    product = next((node.attr for node in kernel.nodes if node.op == "matmul"), None)
    rank = len(kernel.domain)
    shape = kernel.domain + (product.depth if product else ())

    def aligned(place: Place) -> Place:
        return place._replace(strides=st.pad(place.strides, rank) + (0,) * (len(shape) - rank))

    stores = [aligned(write.place) for write in kernel.writes if write.index is None]
    leaves = [aligned(node.attr) for node in kernel.nodes if node.op in ("load", "position")]
    operands: list[Place] = []
    if kernel.anchor is not None and kernel.anchor.kind == "attention":
        loops = _Loops("attention", [[[0], [1], [2]], [[3]], [[4]], [[5]]], None)
    elif product is None:
        loops = _loop_nest(kernel, stores, leaves)
    else:
        loops, operands = _product_nest(shape, rank, [product.left, product.right], stores + leaves)
    builder = _Builder(shape, loops)
    if product is not None:
        builder.add_operands(operands, product.dtype)
    for node in kernel.nodes:
        place = aligned(node.attr) if node.op in ("load", "position") else None
        builder.add(node, [kernel.resolve(arg) for arg in node.args], place)
    for write in kernel.writes:
        value = builder.ids[kernel.resolve(write.value)]
        index, mask = (None if v is None else builder.ids[kernel.resolve(v)] for v in (write.index, write.mask))
        binding = builder.binding(write.buffer, write.value.dtype, written=True)
        access = builder.access(aligned(write.place)) if index is None else None
        builder.stores.append(Store(binding, value, access, index, mask, write.combine))
    return builder.finish()


def _padded(groups: Groups, rank: int) -> Groups:
    return [[] for _ in range(rank - len(groups))] + groups


def _sorted_dims(shape: st.Shape, places: list[Place]) -> list[int]:
    """Dimensions from slowest to fastest, going by the first place that moves along the most of them."""
    guide = max(places, key=lambda place: sum(map(bool, place.strides)), default=None)
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    if guide is None:
        return dims
    # A dimension that the guide does not move along stays beside its neighbour.
    speed, keys = 0, {}
    for dim in reversed(dims):
        speed = abs(guide.strides[dim]) or speed
        keys[dim] = -speed
    return sorted(dims, key=keys.__getitem__)


def _loop_nest(kernel: Cluster, stores: list[Place], leaves: list[Place]) -> _Loops:
    shape = kernel.domain
    in_order = kernel.writes[0].serial or (kernel.anchor is not None and kernel.anchor.kind == "scan")
    row_dims = kernel.writes[0].serial if kernel.anchor is None else kernel.anchor.dims
    memory = [place for place in leaves if place.buffer is not None]
    order = _sorted_dims(shape, (memory + stores if row_dims else stores) or memory)
    accesses = [place.strides for place in stores + leaves]
    outer = st.collapse([dim for dim in order if dim not in row_dims], shape, accesses)
    rows = st.collapse(row_dims if in_order else [dim for dim in order if dim in row_dims], shape, accesses)
    if not rows:
        return _map_nest(outer, memory)
    across = bool(outer) and order[-1] not in row_dims
    if len(rows) > 1 and outer and not in_order:
        across = across or math.prod(shape[dim] for dim in rows[-1]) < _NARROW_WINDOW
    if across:
        return _Loops("columns", [_padded(outer, 4), _padded(rows, 2)], outer[-1])
    if in_order:
        return _Loops("serial", [_padded(outer, 3), _padded(rows, 2)], None)
    return _Loops("rows", [_padded(outer, 3), _padded(rows, 2)], rows[-1])


def _map_nest(groups: Groups, leaves: list[Place]) -> _Loops:
    """If an operand is transposed, the dimension that it is contiguous in moves next to the lanes."""
    lane = groups[-1] if groups else None
    strided = [place for place in leaves if lane and place.strides[lane[-1]] not in (0, 1)]
    line = next((group for place in strided for group in groups if place.strides[group[-1]] == 1), None)
    if line is not None:
        groups = [group for group in groups[:-1] if group is not line] + [line, groups[-1]]
    return _Loops("map", [_padded(groups, 4), []], lane)


def _product_nest(shape: st.Shape, rank: int, operands: list[Place], others: list[Place]) -> tuple[_Loops, list[Place]]:
    """Sorts the result's dimensions into batch, m and n. The operand that moves along the result's
    fastest dimension becomes the right one."""
    order = _sorted_dims(shape[:rank], others[:1])
    left, right = operands[::-1] if order and not operands[1].strides[order[-1]] else operands
    rest = [place.strides for place in others]
    every = rest + [left.strides, right.strides]
    columns: list[int] = []
    for group in st.collapse(order, shape, rest)[-1:]:
        while group and not left.strides[group[-1]]:
            columns.insert(0, group.pop())
    order = [dim for dim in order if dim not in columns]
    lines = st.collapse([dim for dim in order if not right.strides[dim]], shape, rest)
    rows = max(lines, key=lambda group: math.prod(shape[dim] for dim in group), default=[])
    batch = st.collapse([dim for dim in order if dim not in rows], shape, every)
    m, n = st.collapse(rows, shape, every), st.collapse(columns, shape, every)
    k = st.collapse(range(rank, len(shape)), shape, every)
    if len(m) > 1 and len(n) <= 1 and len(k) <= 1 and math.prod(shape[dim] for dim in m[-1]) >= 64:
        batch, m = batch + m[:-1], m[-1:]
    contiguous = not n or not k or 1 in (right.strides[n[-1][-1]], right.strides[k[-1][-1]])
    width = 1 if contiguous and max(len(m), len(n), len(k)) <= 1 else 3
    groups = [_padded(batch, 2), _padded(m, width), _padded(n, width), _padded(k, width)]
    return _Loops("matmul", groups, n[-1] if n else None), [left, right]


class _Builder:
    """Numbers the bindings, accesses and nodes of one spec."""

    def __init__(self, shape: st.Shape, loops: _Loops) -> None:
        self.loops = loops
        self.dims = [group for groups in loops.groups for group in groups]
        self.scalars: list[Number] = [math.prod(shape[dim] for dim in group) for group in self.dims]
        self.patches: list[Patch] = []
        self.values: list[tuple[Argument | Number, torch.dtype]] = []
        self.bindings: dict[tuple[Buffer, torch.dtype], bool] = {}
        self.accesses: list[Access] = []
        self.nodes: dict[Node, int] = {}
        self.stores: list[Store] = []
        self.ids: dict[Value, int] = {}
        self.loads: dict[tuple[Place, torch.dtype], int] = {}
        self.operands: tuple[int, ...] = ()

    def binding(self, buffer: Buffer | None, dtype: torch.dtype, written: bool = False) -> int:
        assert buffer is not None
        self.bindings[buffer, dtype] = written or self.bindings.get((buffer, dtype), False)
        return list(self.bindings).index((buffer, dtype))

    def access(self, place: Place, step: Stride | None = None) -> int:
        if place.buffer is not None and place.buffer.slot is not None:
            self.patches.append(Patch(len(self.scalars), place.buffer.slot))
        strides = [place.strides[group[-1]] if group else 0 for group in self.dims]
        self.scalars += [place.offset, *strides]
        if self.loops.kind == "attention":
            step = "any" if place.buffer is None else "unit"
        elif step is None:
            stride = 1 if self.loops.lane is None else place.strides[self.loops.lane[-1]]
            step = "fixed" if stride == 0 else "unit" if stride == 1 else "any"
        rows = len(self.loops.groups[-1]) if self.loops.kind not in ("matmul", "attention") else 0
        self.accesses.append(Access(step, per_row=rows > 0 and not any(strides[-rows:])))
        return len(self.accesses) - 1

    def _turned(self, place: Place) -> Stride | None:
        line, lane = self.dims[-2:]
        if self.loops.kind == "map" and line and place.strides[line[-1]] == 1 and place.strides[lane[-1]] not in (0, 1):
            return "across"
        return None

    def node(self, op: str, dtype: torch.dtype, args: tuple[int, ...] = (), attr: tuple = ()) -> int:
        return self.nodes.setdefault(Node(op, dtypes.NAMES[dtype], args, attr), len(self.nodes))

    def add_operands(self, operands: list[Place], dtype: torch.dtype) -> None:
        _, _, n, k = self.loops.groups
        right: Stride = "any"
        if len(k) == 1:
            right = "unit" if not n[0] or operands[1].strides[n[0][-1]] == 1 else "across"
        steps: list[Stride] = ["any", right]
        for place, step in zip(operands, steps):
            node = self.node("load", dtype, attr=(self.binding(place.buffer, dtype), self.access(place, step)))
            wide = dtypes.widened(dtype)
            self.operands += (node if wide == dtype else self.node("cast", wide, (node,)),)

    def add(self, value: Value, args: list[Value], place: Place | None) -> None:
        op, dtype, ids = value.op, value.dtype, tuple(self.ids[arg] for arg in args)
        if op == "expand":
            number = ids[0]
        elif op == "load" and place is not None:
            if (place, dtype) not in self.loads:
                attr = (self.binding(place.buffer, dtype), self.access(place, self._turned(place)))
                self.loads[place, dtype] = self.node(op, dtype, attr=attr)
            number = self.loads[place, dtype]
        elif place is not None:
            number = self.node(op, dtype, attr=(self.access(place),))
        elif op == "scalar":
            number = self.node(op, dtype, attr=(len(self.values),))
            self.values.append((value.attr, dtype))
        elif op == "const":
            number = self.node(op, dtype, attr=(repr(value.attr),))
        elif op == "take":
            number = self.node(op, dtype, ids, (self.binding(value.attr, dtype),))
        elif op == "matmul":
            number = self.node(op, dtype, self.operands)
        elif op == "dot":
            number = self.node("matmul", dtype, ids)
        else:
            number = self.node(value.attr if op in ("reduce", "scan") else op, dtype, ids)
        self.ids[value] = number

    def finish(self) -> SizedSpec:
        for value, dtype in self.values:
            if isinstance(value, Argument):
                self.patches.append(Patch(len(self.scalars), value.slot, dtype))
            self.scalars.append(0 if isinstance(value, Argument) else value)
        spec = Spec(
            self.loops.kind,
            tuple(len(groups) for groups in self.loops.groups),
            tuple(Binding(dtypes.NAMES[dtype], written) for (_, dtype), written in self.bindings.items()),
            tuple(self.accesses),
            tuple(self.nodes),
            tuple(self.stores),
        )
        return SizedSpec(spec, [buffer for buffer, _ in self.bindings], self.scalars, self.patches)
