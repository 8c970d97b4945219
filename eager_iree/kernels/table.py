"""What the rest of the package asks of the schedules."""

import functools
from collections.abc import Sequence
from typing import get_args

from ..core.spec import Grid, Kind, Number, Spec
from ..core.target import Target
from ..errors import CompileError
from .cpu import ring, tiling
from .gpu import launch

_tiling = functools.lru_cache(maxsize=4096)(tiling.tile_for_cpu)


def kinds(target: Target | None) -> frozenset[Kind]:
    """The kinds of kernel that a target runs; with none, those that every backend must."""
    return frozenset(kind for kind in get_args(Kind) if kind != "attention" or (target and not target.is_gpu))


def check(spec: Spec, target: Target) -> None:
    """Raises `CompileError` for a kernel that needs what the target lacks."""
    most = ring.SLOT_WORDS - ring.SLOT_HEADER - 1
    if target.gpu is not None:
        launch.check_kernel(spec, target.gpu)
    elif len(spec.bindings) > most:
        reason = f"the kernel needs {len(spec.bindings)} storages, and a launch holds {most}"
        raise CompileError(reason, "the check of the device's limits")


def grids(spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
    """The dispatches of one launch, in order. Raises `CompileError` if its sizes are beyond the target."""
    if target.gpu is not None:
        return [Grid(*dispatch) for dispatch in launch.dispatches(spec, scalars, target.gpu)]
    sizes = tuple(map(int, scalars[: spec.rank]))
    found = _tiling(spec, sizes, threads)
    return [Grid((*scalars, *found.sizes), found.groups, tiling.microseconds(spec, sizes))]
