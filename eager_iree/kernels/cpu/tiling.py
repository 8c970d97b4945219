"""How a CPU launch is cut into tiles. The runtime chooses the tiles; kernels read them as scalars."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core.spec import Spec
from .constants import PANEL, THIN_ROWS, TILE_ROWS

# Starting the workers costs about 15 microseconds, so shorter work runs on the caller's thread.
_PARALLEL_MICROSECONDS = 40
_TILE_MICROSECONDS = 10
_TILES_PER_THREAD = 24
_TURNED_LINES = 128
_SLOW_OPS = dict.fromkeys(("exp", "log", "log1p", "expm1", "tanh", "erf", "atan", "take"), 20)
_SLOW_OPS |= {"div": 12, "sqrt": 16, "quotient": 200, "pow": 600, "remainder": 600}


class Tiling(NamedTuple):
    """`sizes` are a tile's extents along planes, lines and lanes (batch, m and n in a product)."""

    sizes: tuple[int, int, int]
    groups: int


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def microseconds(spec: Spec, sizes: Sequence[int]) -> float:
    """A rough time on one core, good enough to tell whether threads pay."""
    if spec.kind == "matmul":
        batch, m, n, k = _extents(spec, sizes)
        return batch * n * (k * (m / 40e3 + 1 / 3e3) + m / 4e3)
    if spec.kind == "attention":
        *batch_sizes, queries, keys, features = sizes
        return math.prod(batch_sizes) * keys * (queries * (2 * features + 30) / 40e3 + features / 3e3)
    cycles = sum(_SLOW_OPS.get(node.op, 1) for node in spec.nodes if node.op not in ("scalar", "const"))
    cycles += sum({"fixed": 0, "unit": 5, "across": 12}.get(access.step, 30) for access in spec.accesses)
    return math.prod(sizes) * cycles / (3e3 if spec.kind == "serial" else 40e3)


def _extents(spec: Spec, sizes: Sequence[int]) -> list[int]:
    if spec.kind == "matmul":
        ends = [sum(spec.ranks[: i + 1]) for i in range(4)]
        return [math.prod(sizes[end - rank : end]) for end, rank in zip(ends, spec.ranks)]
    if spec.kind == "attention":
        return [math.prod(sizes[:3]), sizes[3], 1]
    outer = [*sizes[: spec.ranks[0]], *([] if spec.kind in ("map", "columns") else [1])]
    return [math.prod(outer[:-2]), *outer[-2:]]


def tile_for_cpu(spec: Spec, sizes: Sequence[int], threads: int) -> Tiling:
    """One tile means that the launch should run on the caller's thread."""
    planes, lines, lanes = extents = _extents(spec, sizes)[:3]
    time = microseconds(spec, sizes)
    if threads == 1 or time < _PARALLEL_MICROSECONDS:
        return Tiling((planes, lines, lanes), 1)
    wanted = int(min(max(time / _TILE_MICROSECONDS, threads), threads * _TILES_PER_THREAD))
    turned = any(access.step == "across" for access in spec.accesses)
    units, order = (1, _TURNED_LINES if turned else 1, PANEL), (0, 1, 2)
    if spec.kind == "attention":
        units = (1, PANEL, 1)
    elif spec.kind == "matmul":
        # Tiles that share columns each pack them, so rows are cut last, and only to feed every thread.
        units, order = (1, TILE_ROWS, PANEL), (0, 2, 1)
        if lines <= THIN_ROWS and spec.accesses[1].step == "unit":
            wanted = threads  # Long runs of each row of the right operand stream best.
    tile, groups = list(extents), 1
    for dim in order:
        if spec.kind == "matmul" and dim == 1:
            balanced = groups % threads == 0 and lanes % PANEL == 0
            wanted = groups if balanced or groups >= 4 * threads else groups * threads
        parts = _ceil(wanted, groups)
        tile[dim] = min(extents[dim], _ceil(_ceil(extents[dim], parts), units[dim]) * units[dim])
        groups *= _ceil(extents[dim], tile[dim])
    return Tiling((tile[0], tile[1], tile[2]), groups)
