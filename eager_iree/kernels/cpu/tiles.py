"""What the CPU's schedules share: a launch is cut into tiles along three extents, and workgroups take them in turn.

The caller chooses the tile's sizes, and the kernel reads them from the three words that follow its scalars.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...core.spec import Grid, Number, Spec
from ...core.target import Target
from ..builder import Register, Registers, product, unravel
from ..frame import Frame
from ..schedule import Schedule, beyond_limits, ceil_div

Range = tuple[Register, Register]

LINE_BYTES = 64

# Starting the workers costs about 15 microseconds, so shorter work runs on the caller's thread.
_PARALLEL_MICROSECONDS = 40
_TILE_MICROSECONDS = 10
_TILES_PER_THREAD = 24
# IREE's HAL module takes 32 bindings, and the last one holds the scalars.
_MAX_STORAGES = 31


class Tiling(NamedTuple):
    """A cut of three extents into `tiles` pieces of `sizes`."""

    sizes: tuple[int, ...]
    tiles: int = 1

    def cut(self, dim: int, unit: int, wanted: int) -> "Tiling":
        """Cuts an extent that is still whole into multiples of `unit`, to make about `wanted` tiles in all."""
        extent = self.sizes[dim]
        size = min(extent, ceil_div(ceil_div(extent, ceil_div(wanted, self.tiles)), unit) * unit)
        return Tiling((*self.sizes[:dim], size, *self.sizes[dim + 1 :]), self.tiles * ceil_div(extent, size))


class CpuSchedule(Schedule):
    """A schedule over tiles. One tile means that the launch should run on the caller's thread."""

    on_gpu = False

    @abc.abstractmethod
    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        """The three extents that `emit` passes to `for_each_tile`."""

    @abc.abstractmethod
    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        """A rough time on one core, good enough to tell whether threads pay."""

    @abc.abstractmethod
    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        """Cuts the one tile `whole` into about `wanted`."""

    def limits(self, spec: Spec, target: Target) -> None:
        if len(spec.bindings) > _MAX_STORAGES:
            raise beyond_limits(f"the kernel needs {len(spec.bindings)} storages, and a launch holds {_MAX_STORAGES}")

    def grid(self, spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
        tiling, time = _tile(self, spec, tuple(map(int, scalars[: spec.rank])), threads)
        return [Grid((*scalars, *tiling.sizes), tiling.tiles, time)]


@functools.lru_cache(maxsize=4096)
def _tile(schedule: CpuSchedule, spec: Spec, sizes: tuple[int, ...], threads: int) -> tuple[Tiling, float]:
    whole, time = Tiling(schedule.extents(spec, sizes)), schedule.microseconds(spec, sizes)
    if threads == 1 or time < _PARALLEL_MICROSECONDS:
        return whole, time
    wanted = int(min(max(time / _TILE_MICROSECONDS, threads), threads * _TILES_PER_THREAD))
    return schedule.cut(spec, whole, wanted, threads), time


def for_each_tile(frame: Frame, extents: Registers, body: Callable[[Range, Range, Range], None]) -> None:
    """Calls `body` with a tile's range along each of three extents, slowest first."""
    b = frame.builder
    sizes = [frame.launch_word(i) for i in range(3)]
    counts = [extent.ceil_div(size) for extent, size in zip(extents, sizes)]
    me = b.define("hal.interface.workgroup.id[0] : index", "index")
    groups = b.define("hal.interface.workgroup.count[0] : index", "index")

    def run(tile: Register) -> None:
        starts = [number * size for number, size in zip(unravel(tile, counts), sizes)]
        body(*((at, (at + size).min(extent)) for at, size, extent in zip(starts, sizes, extents)))

    b.loop(me, product(counts), groups, run)
