"""Turns a cluster into a spec and the scalars of one launch.

Dimensions that are contiguous together are collapsed and ranks are padded to fixed numbers, so that
calls of different shapes and ranks come out as the same spec.
"""

import functools
import math
import operator
from typing import NamedTuple, get_args

import torch

from ..core import dtypes
from ..core import strides as st
from ..core.program import Patch
from ..core.spec import Access, Binding, Kind, Node, Number, Spec, Store, Stride
from .nodes import LEAVES, Argument, Buffer, Place, Product, Value, Write
from .schedule import Cluster

Groups = list[list[int]]
_NodeFields = tuple[str, torch.dtype, tuple[int, ...], tuple]

# A window this narrow leaves vector lanes idle, so lanes run across windows instead.
_NARROW_WINDOW = 8
# The accesses of a stencil's weights, its input and its bounds.
_STENCIL_OPERANDS = 5
_ACCESSES = {(step, per_row): Access(step, per_row) for step in get_args(Stride) for per_row in (False, True)}


class SizedSpec(NamedTuple):
    """A launch, before its buffers have slots."""

    spec: Spec
    buffers: list[Buffer]
    scalars: list[Number]
    patches: list[Patch]


class _Loops(NamedTuple):
    """A kernel's loop nest: for each of its ranks, the dimensions that each loop covers, and those of the lanes."""

    kind: Kind
    groups: list[Groups]
    lane: list[int] | None


def offset_patches(place: Place, position: int) -> list[Patch]:
    """What adds a call's offset to the scalar at `position`: twice, if it counts pairs."""
    if place.buffer is None or place.buffer.slot is None:
        return []
    return [Patch(position, place.buffer.slot)] * (1 + place.pairs)


def lower(cluster: Cluster) -> SizedSpec:
    product: Product | None = None
    if cluster.anchor is not None and cluster.anchor.kind == "matmul":
        product = next(node.attr for node in cluster.nodes if node.op == "matmul")
    shape = cluster.domain
    rank, depth = len(shape), product.depth if product else ()
    shape += depth

    def aligned(place: Place) -> Place:
        if len(place.strides) == rank and not depth:
            return place
        return place.moved(0, st.pad(place.strides, rank) + (0,) * len(depth))

    stores = {write: aligned(write.place) for write in cluster.writes if write.index is None}
    leaves = {node: aligned(node.attr) for node in cluster.nodes if node.op in LEAVES}
    operands: list[Place] = []
    if cluster.anchor is not None and cluster.anchor.kind == "attention":
        backward = any(node.op == "dot" and node.attr == 3 for node in cluster.nodes)
        loops = _Loops("attention_backward" if backward else "attention", [[[0], [1], [2]], [[3]], [[4]], [[5]]], None)
    elif cluster.anchor is not None and cluster.anchor.kind == "quantized":
        loops = _Loops("quantized", [[[0], [1], [2], [3]], [[4], [5]]], [3])
    elif product is None:
        loops = _loop_nest(cluster, [*stores.values()], [*leaves.values()])
    else:
        others = [*stores.values(), *leaves.values()]
        if product.kind == "matmul":
            loops, operands = _product_nest(shape, rank, product, others)
        else:
            loops, operands = (_stencil_nest if product.kind == "stencil" else _windows_nest)(
                shape, rank, product, others
            )
    builder = _Builder(shape, loops)
    if product is not None:
        builder.add_operands(operands, product)
    ids: dict[Value, int] = {}
    resolve = cluster.resolve
    for node in cluster.nodes:
        if node in leaves:
            ids[node] = builder.add_leaf(node, leaves[node])
        else:
            ids[node] = builder.add(node, tuple([ids[resolve(arg) if arg.stored else arg] for arg in node.args]))
    twins = {one for write in cluster.writes if _is_interleaved(write) for one in write.with_twin}
    for write in cluster.writes:
        index = None if write.index is None else ids[resolve(write.index)]
        mask = None if write.mask is None else ids[resolve(write.mask)]
        binding = builder.binding(write.buffer, write.value.dtype)
        access = builder.access(stores[write], paired=write in twins) if index is None else None
        builder.stores.append(Store(binding, ids[resolve(write.value)], access, index, mask, write.combine))
    return builder.finish()


def _is_interleaved(write: Write) -> bool:
    return write.twin is not None and write.twin.place.offset == write.place.offset + 1


def _padded(groups: Groups, rank: int) -> Groups:
    return [[] for _ in range(rank - len(groups))] + groups


def _sorted_dims(shape: st.Shape, places: list[Place]) -> list[int]:
    """Dimensions from slowest to fastest, going by the first place that moves along the most of them."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    if len(dims) < 2 or not places:
        return dims
    guide = min(places, key=lambda place: place.strides.count(0))
    # A dimension that the guide does not move along stays beside its neighbour.
    speed, keys = 0, {}
    for dim in reversed(dims):
        speed = abs(guide.strides[dim]) or speed
        keys[dim] = -speed
    return sorted(dims, key=keys.__getitem__)


def _loop_nest(cluster: Cluster, stores: list[Place], leaves: list[Place]) -> _Loops:
    shape = cluster.domain
    in_order = cluster.writes[0].serial or (cluster.anchor is not None and cluster.anchor.kind == "scan")
    row_dims = cluster.writes[0].serial if cluster.anchor is None else cluster.anchor.dims
    memory = [place for place in leaves if place.buffer is not None]
    order = _sorted_dims(shape, (memory + stores if row_dims else stores) or memory)
    accesses = [place.strides for place in stores + leaves]
    outer = st.collapse([dim for dim in order if dim not in row_dims], shape, accesses)
    inner = row_dims if in_order or not row_dims else [dim for dim in order if dim in row_dims]
    rows = st.collapse(inner, shape, accesses)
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


def _product_nest(shape: st.Shape, rank: int, product: Product, others: list[Place]) -> tuple[_Loops, list[Place]]:
    """Sorts the result's dimensions into batch, m and n. The operand that moves along the result's
    fastest dimension becomes the right one, unless that is of bytes."""
    order = _sorted_dims(shape[:rank], others[:1])
    swaps = order and not product.right.strides[order[-1]] and not product.of_bytes
    left, right = (product.right, product.left) if swaps else (product.left, product.right)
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


def _windows_nest(shape: st.Shape, rank: int, product: Product, others: list[Place]) -> tuple[_Loops, list[Place]]:
    """The lanes run along the input's windows, or along the channels if the result is contiguous in those."""
    left, right = product.left, product.right
    order = _sorted_dims(shape[:rank], [] if product.bounds else others[:1])
    swaps = bool(order) and not right.strides[order[-1]] and not product.bounds
    left, right = (right, left) if swaps else (left, right)
    every = [place.strides for place in (*others, left, right, *(bound.place for bound in product.bounds))]
    columns = [dim for dim in order if not left.strides[dim]]
    rows = [dim for dim in order if not right.strides[dim] and dim not in columns]
    batch = [dim for dim in order if dim not in rows + columns]
    groups = [st.collapse(dims, shape, every) for dims in (batch, rows, columns, range(rank, len(shape)))]
    ranks = (1, 4, 1, 4) if swaps else (1, 1, 4, 4)
    lane = groups[2][-1] if groups[2] else None
    return _Loops("windows", list(map(_padded, groups, ranks)), lane), [left, right]


def _stencil_nest(shape: st.Shape, rank: int, product: Product, others: list[Place]) -> tuple[_Loops, list[Place]]:
    """The lanes run along the channels if the input is contiguous in those, or else along its lines."""
    operands = [product.left, product.right]
    space = [[dim for dim in range(rank) if bound.place.strides[dim]] for bound in product.bounds]
    every = [place.strides for place in others + operands]
    batch = st.collapse([dim for dim in range(rank) if [dim] not in space], shape, every)
    channels = [group for group in batch if all(place.strides[group[-1]] == 1 for place in operands)][-1:]
    batch = [group for group in batch if group not in channels] + channels
    taps = [[dim] for dim in range(rank, len(shape))]
    return _Loops("stencil", [_padded(batch, 3), space, taps], (channels or space)[-1] or None), operands


class _Builder:
    """Numbers the bindings, accesses and nodes of one spec."""

    def __init__(self, shape: st.Shape, loops: _Loops) -> None:
        self.shape, self.loops = shape, loops
        dims = [group for groups in loops.groups for group in groups]
        self.scalars: list[Number] = [math.prod(map(shape.__getitem__, group)) if group else 1 for group in dims]
        # A loop steps as the last of its dimensions does, and one that only pads the rank takes an appended zero.
        self.pick = operator.itemgetter(*[group[-1] if group else -1 for group in dims])
        self.row_rank = len(loops.groups[1]) if len(loops.groups) == 2 else 0
        self.patches: list[Patch] = []
        self.values: list[tuple[Argument | Number, torch.dtype]] = []
        self.bindings: dict[tuple[Buffer, torch.dtype], int] = {}
        self.accesses: list[Access] = []
        self.nodes: dict[_NodeFields, int] = {}
        self.stores: list[Store] = []
        self.loads: dict[tuple[Place, torch.dtype], int] = {}
        self.operands: tuple[int, ...] = ()

    def binding(self, buffer: Buffer | None, dtype: torch.dtype) -> int:
        assert buffer is not None
        return self.bindings.setdefault((buffer.memory, dtypes.stored(dtype)), len(self.bindings))

    def access(self, place: Place, step: Stride | None = None, may_turn: bool = False, paired: bool = False) -> int:
        self.patches += offset_patches(place, len(self.scalars))
        kind, groups, lane = self.loops
        strides = self.pick((*place.strides, 0))
        self.scalars += (place.offset, *strides)
        if kind in ("attention", "attention_backward"):
            step = "any" if place.buffer is None else "unit"
        elif step is None:
            stride = 1 if lane is None else place.strides[lane[-1]]
            step = "fixed" if stride == 0 else "unit" if stride == 1 else "any"
            if paired and stride == 2 and kind in ("map", "rows", "columns"):
                step = "pair"
            if may_turn and step == "any" and kind == "map" and strides[-2] == 1:
                step = "across"
        per_row = self.row_rank > 0 and not any(strides[-self.row_rank :])
        if kind == "stencil" and lane is not None and len(self.accesses) >= _STENCIL_OPERANDS:
            per_row = not any(place.strides[dim] for group in groups[1] for dim in group)
        self.accesses.append(_ACCESSES[step, per_row])
        return len(self.accesses) - 1

    def node(self, op: str, dtype: torch.dtype, args: tuple[int, ...] = (), attr: tuple = ()) -> int:
        return self.nodes.setdefault((op, dtype, args, attr), len(self.nodes))

    def add_operands(self, operands: list[Place], product: Product) -> None:
        wide, types = dtypes.widened(product.dtype), (product.dtype, torch.int8 if product.of_bytes else product.dtype)
        steps = self._operand_steps(operands[0], operands[1], bool(product.bounds))
        for place, step, dtype in zip(operands, steps, types):
            node = self.node("load", dtype, attr=(self.binding(place.buffer, dtype), self.access(place, step)))
            self.operands += (node if wide == dtype else self.node("cast", wide, (node,)),)
        for place, *numbers in product.bounds:
            self.access(place, "bound")
            for number in numbers:
                self.add(Value("scalar", torch.int64, (), attr=number), ())

    def _operand_steps(self, left: Place, right: Place, bounded: bool) -> tuple[Stride, Stride]:
        kind, (batch, *_, n, k), lane = self.loops
        if kind == "stencil":
            return "any", "unit" if lane == batch[-1] else "any"
        if kind == "matmul":
            along_lanes = not n[0] or right.strides[n[0][-1]] == 1
            return "any", "any" if len(k) > 1 else "unit" if along_lanes else "across"
        depth = st.collapse([dim for group in k for dim in group], self.shape, [left.strides])
        flat = len(depth) < 2 and all(left.strides[group[-1]] == 1 for group in depth)
        # The right operand is read along k or along the lanes, whichever has the longer contiguous runs.
        runs = [
            math.prod(self.shape[d] for d in dims) if dims and right.strides[dims[-1]] == 1 else 0
            for dims in (k[-1], lane)
        ]
        turned = not bounded and runs[0] > runs[1]
        return "unit" if flat else "any", "across" if turned else "any"

    def add_leaf(self, value: Value, place: Place) -> int:
        op, dtype = value.op, value.dtype
        if op == "position":
            return self.node(op, dtype, (), (self.access(place),))
        number = self.loads.get((place, dtype))
        if number is None:
            attr = (self.binding(place.buffer, dtype), self.access(place, may_turn=True, paired=place.pairs))
            number = self.loads[place, dtype] = self.node(op, dtype, (), attr)
        return number

    def add(self, value: Value, args: tuple[int, ...]) -> int:
        op, dtype = value.op, value.dtype
        attr: tuple = ()
        if op == "expand" or (op == "cast" and dtypes.stored(dtype) == dtypes.stored(value.args[0].dtype)):
            return args[0]
        if op == "where" and args[1] == args[2]:  # torch-mlir would fold it, and get the rank wrong.
            return args[1]
        if op == "scalar":
            attr = (len(self.values),)
            self.values.append((value.attr, dtypes.stored(dtype)))
        elif op == "const":
            attr = (repr(value.attr),)
        elif op == "take":
            attr = (self.binding(value.attr, dtype),)
        elif op in ("matmul", "dot"):
            op, args, attr = "matmul", args or self.operands, (value.attr,) if op == "dot" else ()
        elif op in ("reduce", "scan"):
            op = value.attr
        return self.node(op, dtype, args, attr)

    def finish(self) -> SizedSpec:
        for value, dtype in self.values:
            if isinstance(value, Argument):
                self.patches.append(Patch(len(self.scalars), value.slot, dtype))
            self.scalars.append(0 if isinstance(value, Argument) else value)
        buffers, types = zip(*self.bindings)
        ranks = tuple(map(len, self.loops.groups))
        spec = _spec(self.loops.kind, ranks, types, tuple(self.accesses), tuple(self.nodes), tuple(self.stores))
        return SizedSpec(spec, list(buffers), self.scalars, self.patches)


@functools.lru_cache(maxsize=4096)
def _spec(
    kind: Kind,
    ranks: tuple[int, ...],
    types: tuple[torch.dtype, ...],
    accesses: tuple[Access, ...],
    nodes: tuple[_NodeFields, ...],
    stores: tuple[Store, ...],
) -> Spec:
    """Calls of every size have the same specs, so each is built once, and their plans share it."""
    written = {store.binding for store in stores}
    bindings = tuple(Binding(dtypes.NAMES[dtype], number in written) for number, dtype in enumerate(types))
    named = tuple(Node(op, dtypes.NAMES[dtypes.stored(dtype)], args, attr) for op, dtype, args, attr in nodes)
    return Spec(kind, ranks, bindings, accesses, named, stores)
