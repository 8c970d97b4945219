"""What the GPU's schedules share: what a device can run, and the choice of a way to launch that stays within it."""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...core.elements import ELEMENTS
from ...core.spec import Geometry, Grid, Number, Spec
from ...core.target import THREADS, Gpu, Target
from ..frame import Frame
from ..schedule import Schedule, beyond_limits, ceil_div
from .math import REMAINDER_STEPS

# The most that every device allows. Kernels loop when there is more to do.
MAX_GROUPS = 65535
# A 32-bit loop counter must survive its last step past the end.
_MAX_32_BIT_POINTS = 2**31 - THREADS * (MAX_GROUPS + 1)
# Enough threads to keep a large GPU busy.
PLENTY = 1 << 16
# The levels of the widest team's tree.
LEVELS = THREADS.bit_length() - 1

_FEATURES = {"i8": "8-bit types (bool, int8, uint8)", "i16": "16-bit types (int16, float16, bfloat16)"}
_FEATURES |= {"f64": "float64"}


class Dispatch(NamedTuple):
    """`tasks` workgroups of the kernel's function `entry`, whose threads make at most `steps` loop iterations each."""

    tasks: int
    steps: int
    words: tuple[int, ...] = ()
    entry: int = 0


class Option(NamedTuple):
    """One way to launch. Its dispatches run in order, and share `scratch_bytes` of the device's memory."""

    dispatches: Sequence[Dispatch]
    scratch_bytes: int = 0


class GpuSchedule(Schedule):
    """A schedule over workgroups of `THREADS` threads.

    A kernel may have several functions, each with registers and shared memory of its own. Its code does not depend on
    sizes, so it has all that any launch may choose.
    """

    on_gpu = True

    @abc.abstractmethod
    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        """From the fastest to the one whose threads loop the least."""

    def entries(self, spec: Spec, gpu: Gpu) -> Sequence[Callable[[Frame], None]]:
        """What writes each of the kernel's functions."""
        return [self.emit]

    def has_scratch(self, spec: Spec) -> bool:
        """Whether the kernel takes a last binding, for what one dispatch leaves to the next."""
        return False

    def shared_bytes(self, spec: Spec) -> int:
        """The shared memory that a device must have."""
        return 0

    def limits(self, spec: Spec, target: Target) -> None:
        gpu = gpu_of(target)
        # A bool needs 8-bit types only in memory.
        used = {binding.dtype for binding in spec.bindings} | ({node.dtype for node in spec.nodes} - {"i1"})
        for feature in sorted({ELEMENTS[dtype].on_gpu for dtype in used}.intersection(gpu.without)):
            raise beyond_limits(f"the device lacks {_FEATURES[feature]}")
        if (needed := len(spec.bindings) + 1 + self.has_scratch(spec)) > gpu.max_bindings:
            raise beyond_limits(f"the kernel needs {needed} buffers, and the device binds {gpu.max_bindings}")
        if (needed := self.shared_bytes(spec)) > gpu.shared_bytes:
            raise beyond_limits(
                f"the kernel needs {needed:,} bytes of shared memory, and the device has {gpu.shared_bytes:,}"
            )

    def grid(self, spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
        option = _choose(self, spec, tuple(scalars[: spec.geometry_length]), gpu_of(target))
        scratch_bytes = option.scratch_bytes if self.has_scratch(spec) else None
        return [
            Grid([*scalars, 0, *words], min(tasks, MAX_GROUPS), entry=entry, scratch_bytes=scratch_bytes)
            for tasks, _, words, entry in option.dispatches
        ]


def gpu_of(target: Target) -> Gpu:
    assert target.gpu is not None
    return target.gpu


@functools.lru_cache(maxsize=4096)
def _choose(schedule: GpuSchedule, spec: Spec, scalars: tuple[int, ...], gpu: Gpu) -> Option:
    geometry = spec.geometry(scalars)
    extents = spec.extents(geometry.sizes)
    # An attention never numbers its scores.
    points = max(extents) if spec.kind.startswith("attention") else max(math.prod(extents[:-1]), extents[-1])
    if gpu.index_bits == 32 and points > _MAX_32_BIT_POINTS:
        raise beyond_limits(f"the device indexes in 32 bits, and the kernel would loop over {points:,} elements")
    for option in schedule.options(spec, geometry, gpu):
        steps = max(ceil_div(dispatch.tasks, MAX_GROUPS) * (dispatch.steps + 1) for dispatch in option.dispatches)
        if not gpu.loop_limit or steps < gpu.loop_limit:
            return option
    raise beyond_limits(
        f"the driver cuts a thread's loops short after {gpu.loop_limit:,} iterations, and this needs more"
    )


def element_steps(spec: Spec) -> int:
    """The loop iterations that one element costs, at most."""
    return 1 + sum(REMAINDER_STEPS.get(node.dtype, 0) for node in spec.nodes if node.op == "remainder")


def thread_option(spec: Spec, geometry: Geometry) -> Option:
    """A thread for each row."""
    rows, length = spec.extents(geometry.sizes)
    return Option([Dispatch(ceil_div(rows, THREADS), (length + 1) * element_steps(spec))])


def team_levels(rows: int, length: int, adjacent: bool) -> range:
    """The logarithms of teams' widths: at first so wide that each thread has a few elements, and then ever wider."""
    # Teams that interleave stay narrow enough to read whole cache lines.
    most = length // 4 if adjacent else min(length // 4, PLENTY // rows, THREADS // min(rows, 16))
    return range(max(min(most, THREADS), 1).bit_length() - 1, LEVELS + 1)
