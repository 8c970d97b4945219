"""What a GPU can run, and how a launch is spread over its threads."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.spec import REDUCTIONS, SCANS, Number, Spec
from ...core.target import Gpu
from ...errors import CompileError
from .math import REMAINDER_STEPS
from .matmul import TILE_K, TILE_M, TILE_N
from .team import THREADS

# The most that every device allows. Kernels loop when there is more to do.
_MAX_GROUPS = 65535
# A 32-bit loop counter must survive its last step past the end.
_MAX_32_BIT_POINTS = 2**31 - THREADS * (_MAX_GROUPS + 1)
# Enough threads to keep a large GPU busy.
_PLENTY = 1 << 16
_THIN = 4
# One thread runs a scatter's row, so long rows go in pieces: a display's driver resets a slow launch.
_SCATTER_PIECE = 1 << 14

_NEEDS = {"i1": "i8", "ui8": "i8", "si8": "i8", "si16": "i16", "f16": "i16", "bf16": "i16", "f64": "f64"}
_FEATURES = {"i8": "8-bit types (bool, int8, uint8)", "i16": "16-bit types (int16, float16, bfloat16)"}
_FEATURES |= {"f64": "float64"}


class Dispatch(NamedTuple):
    """`words` are the kernel's scalars, then a team's width, its logarithm, and whether a product is tiled."""

    words: list[Number]
    groups: int


def _refuse(reason: str) -> CompileError:
    return CompileError(reason, "the check of the device's limits")


def check_kernel(spec: Spec, gpu: Gpu) -> None:
    """Raises CompileError for a kernel that needs what the device lacks."""
    used = {binding.dtype for binding in spec.bindings if binding.dtype == "i1"}
    used |= {node.dtype for node in spec.nodes if node.dtype != "i1"}
    for feature in sorted({_NEEDS[dtype] for dtype in used & _NEEDS.keys()}.intersection(gpu.without)):
        raise _refuse(f"the device lacks {_FEATURES[feature]}")
    if len(spec.bindings) >= gpu.max_bindings:
        raise _refuse(f"the kernel needs {len(spec.bindings) + 1} buffers, and the device binds {gpu.max_bindings}")


def dispatches(spec: Spec, scalars: Sequence[Number], gpu: Gpu) -> list[Dispatch]:
    """What to dispatch, in order, for one launch. Raises CompileError if its sizes are beyond the device."""
    found = []
    for piece in _scatter_pieces(spec, list(scalars), gpu) if _is_scatter(spec) else [list(scalars)]:
        *words, groups = _spread(spec, tuple(map(int, piece[: spec.rank])), gpu)
        found.append(Dispatch([*piece, *words], groups))
    return found


def _is_scatter(spec: Spec) -> bool:
    return spec.kind not in ("map", "matmul") and any(store.index is not None for store in spec.stores)


def _scatter_pieces(spec: Spec, scalars: list[Number], gpu: Gpu) -> Iterator[list[Number]]:
    longest = max(min(_SCATTER_PIECE, (gpu.loop_limit or 1 << 62) // (4 * _element_steps(spec))), 1)
    if math.prod(scalars[spec.ranks[0] : spec.rank]) <= longest:
        yield scalars
        return
    dim = next(dim for dim in range(spec.ranks[0], spec.rank) if scalars[dim] > 1)
    first, second = list(scalars), list(scalars)
    first[dim] = scalars[dim] // 2
    second[dim] -= first[dim]
    for offset in range(spec.rank, spec.geometry_length, spec.rank + 1):
        second[offset] += first[dim] * scalars[offset + 1 + dim]
    yield from _scatter_pieces(spec, first, gpu)
    yield from _scatter_pieces(spec, second, gpu)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _element_steps(spec: Spec) -> int:
    """The loop iterations that one element costs, at most."""
    return 1 + sum(REMAINDER_STEPS.get(node.dtype, 0) for node in spec.nodes if node.op == "remainder")


def _team_width(rows: int, length: int, adjacent: bool) -> int:
    """Gives each thread a few elements. Teams that interleave stay narrow enough to read whole cache lines."""
    width = length // 4 if adjacent else min(length // 4, _PLENTY // rows, THREADS // min(rows, 16))
    return 1 << max(min(width, THREADS), 1).bit_length() - 1


class _Option(NamedTuple):
    """One way to run: as `tasks` workgroups, in which each thread makes at most `steps` loop iterations."""

    width: int
    tiled: bool
    tasks: int
    steps: int


def _options(spec: Spec, sizes: tuple[int, ...]) -> Iterator[_Option]:
    """From the fastest to the one whose threads loop the least."""
    element = _element_steps(spec)
    rows, length = math.prod(sizes[: spec.rank - spec.ranks[-1]]), math.prod(sizes[spec.rank - spec.ranks[-1] :])
    if spec.kind == "map" or _is_scatter(spec):
        yield _Option(1, False, _ceil(rows, THREADS), length * element + element)
        return
    adjacent = spec.kind != "columns"
    if spec.kind == "matmul":
        batch, m, n = (math.prod(sizes[sum(spec.ranks[:i]) : sum(spec.ranks[: i + 1])]) for i in range(3))
        adjacent = spec.accesses[1].step == "across"
        if min(m, n) > _THIN:
            steps = _ceil(length, TILE_K) * (TILE_K + 2) + (TILE_M * TILE_N // THREADS + 1) * element + 1
            yield _Option(1, True, batch * _ceil(m, TILE_M) * _ceil(n, TILE_N), steps)
    tree = THREADS.bit_length()
    passes = 1 + sum(node.op in REDUCTIONS for node in spec.nodes)
    per_element = element + tree * sum(node.op in SCANS for node in spec.nodes)
    width = _team_width(rows, length, adjacent)
    while width <= THREADS:
        steps = passes * ((_ceil(length, width) + 1) * per_element + tree) + element
        yield _Option(width, False, _ceil(rows * width, THREADS), steps)
        width *= 2


@functools.lru_cache(maxsize=4096)
def _spread(spec: Spec, sizes: tuple[int, ...], gpu: Gpu) -> tuple[int, int, int, int]:
    outer = spec.rank - spec.ranks[-1]
    points = max(math.prod(sizes[:outer]), math.prod(sizes[outer:]))
    if gpu.index_bits == 32 and points > _MAX_32_BIT_POINTS:
        raise _refuse(f"the device indexes in 32 bits, and the kernel would loop over {points:,} elements")
    for width, tiled, tasks, steps in _options(spec, sizes):
        if not gpu.loop_limit or _ceil(tasks, _MAX_GROUPS) * (steps + 1) < gpu.loop_limit:
            return width, width.bit_length() - 1, int(tiled), min(tasks, _MAX_GROUPS)
    raise _refuse(f"the driver cuts a thread's loops short after {gpu.loop_limit:,} iterations, and this needs more")
