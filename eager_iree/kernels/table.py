"""The table of schedules, and what the rest of the package asks of them."""

from collections.abc import Sequence

from ..core.spec import Grid, Kind, Number, Spec
from ..core.target import Target
from .cpu.attention import CpuAttention
from .cpu.attention_backward import CpuAttentionBackward
from .cpu.factoring import CpuCholesky, CpuLu, CpuQr
from .cpu.fourier import CpuFourier
from .cpu.loops import CpuLoops
from .cpu.low_precision import CpuLowPrecision
from .cpu.matmul import CpuMatmul
from .cpu.moving import CpuBags, CpuJoin
from .cpu.ordering import CpuSelect, CpuSort
from .cpu.quantized import CpuQuantized
from .cpu.running import CpuCompact, CpuPaths, CpuRecurrence, CpuRunningExtreme
from .cpu.stencil import CpuStencil
from .cpu.substitution import CpuSubstitute, CpuSwapRows
from .gpu.attention import GpuAttention
from .gpu.attention_backward import GpuAttentionBackward
from .gpu.elementwise import GpuElementwise
from .gpu.matmul import GpuMatmul
from .gpu.rows import GpuRows
from .gpu.scan import GpuScan
from .gpu.scatter import GpuScatter
from .schedule import Schedule, beyond_limits

# A kernel goes to the first that accepts it.
SCHEDULES: tuple[Schedule, ...] = (
    CpuLoops("map", along_row=False, vectors=1),
    CpuLoops("rows", along_row=True, vectors=2),
    # A step down the columns reads two cache lines, however narrow the vectors are.
    CpuLoops("columns", along_row=False, lanes=32),
    CpuLoops("serial", along_row=True),
    CpuLowPrecision(),
    CpuMatmul(),
    CpuMatmul("windows"),
    CpuStencil(),
    CpuQuantized(),
    CpuAttention(),
    CpuAttentionBackward(),
    CpuSort(),
    CpuSelect(),
    CpuCompact(),
    CpuRunningExtreme(),
    CpuRecurrence(),
    CpuPaths(),
    CpuBags(),
    CpuJoin(),
    CpuFourier(),
    CpuCholesky(),
    CpuLu(),
    CpuQr(),
    CpuSubstitute(),
    CpuSwapRows(),
    GpuElementwise(),
    GpuScatter("columns", adjacent=False),
    GpuScatter("serial", adjacent=True),
    GpuScan("columns", adjacent=False),
    GpuScan("serial", adjacent=True),
    GpuRows("rows", adjacent=True),
    GpuRows("columns", adjacent=False),
    GpuRows("serial", adjacent=True),
    GpuMatmul(),
    GpuAttention(),
    GpuAttentionBackward(),
)

_PORTABLE_KINDS: frozenset[Kind] = frozenset(("map", "rows", "columns", "serial", "matmul"))


def kinds(target: Target | None) -> frozenset[Kind]:
    """The kinds of kernel that a target runs; with none, those that every backend must."""
    return _PORTABLE_KINDS if target is None else frozenset(s.kind for s in SCHEDULES if s.serves(target))


def schedule_for(spec: Spec, target: Target) -> Schedule:
    for schedule in SCHEDULES:
        if schedule.accepts(spec, target):
            return schedule
    raise beyond_limits(f"{target.device} has no {spec.kind} kernel")


def check(spec: Spec, target: Target) -> None:
    """Raises `CompileError` for a kernel that needs what the target lacks."""
    schedule_for(spec, target).limits(spec, target)


def grids(spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
    """The dispatches of one launch, in order. Raises `CompileError` if its sizes are beyond the target."""
    return schedule_for(spec, target).grid(spec, scalars, target, threads)
