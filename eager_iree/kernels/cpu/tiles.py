"""A CPU kernel's tiles, which its workgroups take in turn."""

from collections.abc import Callable

from ..builder import Register, Registers, product, unravel
from ..frame import Frame

Range = tuple[Register, Register]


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
