"""What the GPU's schedules share: what a device can run, and the choice of a way to launch that stays within it."""

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.elements import ELEMENTS
from ...core.spec import REDUCTIONS, SCANS, Grid, Number, Spec
from ...core.target import Gpu, Target
from ..schedule import Schedule, beyond_limits, ceil_div
from .math import REMAINDER_STEPS
from .team import THREADS

# The most that every device allows. Kernels loop when there is more to do.
_MAX_GROUPS = 65535
# A 32-bit loop counter must survive its last step past the end.
_MAX_32_BIT_POINTS = 2**31 - THREADS * (_MAX_GROUPS + 1)
# Enough threads to keep a large GPU busy.
_PLENTY = 1 << 16

_FEATURES = {"i8": "8-bit types (bool, int8, uint8)", "i16": "16-bit types (int16, float16, bfloat16)"}
_FEATURES |= {"f64": "float64"}


class Option(NamedTuple):
    """One way to launch: as `tasks` workgroups, in which each thread makes at most `steps` loop iterations.

    The kernel reads the teams' `width`, its logarithm, and `tiled` from the three words that follow its scalars.
    """

    tasks: int
    steps: int
    width: int = 1
    tiled: bool = False


class GpuSchedule(Schedule):
    """A schedule over workgroups of `THREADS` threads."""

    on_gpu = True

    @abc.abstractmethod
    def options(self, spec: Spec, sizes: Sequence[int]) -> Iterator[Option]:
        """From the fastest to the one whose threads loop the least."""

    def limits(self, spec: Spec, target: Target) -> None:
        gpu = gpu_of(target)
        # A bool needs 8-bit types only in memory.
        used = {binding.dtype for binding in spec.bindings} | ({node.dtype for node in spec.nodes} - {"i1"})
        for feature in sorted({ELEMENTS[dtype].on_gpu for dtype in used}.intersection(gpu.without)):
            raise beyond_limits(f"the device lacks {_FEATURES[feature]}")
        needed = len(spec.bindings) + 1
        if needed > gpu.max_bindings:
            raise beyond_limits(f"the kernel needs {needed} buffers, and the device binds {gpu.max_bindings}")

    def grid(self, spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
        tasks, _, width, tiled = _choose(self, spec, tuple(map(int, scalars[: spec.rank])), gpu_of(target))
        return [Grid([*scalars, width, width.bit_length() - 1, int(tiled)], min(tasks, _MAX_GROUPS))]


def gpu_of(target: Target) -> Gpu:
    assert target.gpu is not None
    return target.gpu


@functools.lru_cache(maxsize=4096)
def _choose(schedule: GpuSchedule, spec: Spec, sizes: tuple[int, ...], gpu: Gpu) -> Option:
    points = max(_rows_and_length(spec, sizes))
    if gpu.index_bits == 32 and points > _MAX_32_BIT_POINTS:
        raise beyond_limits(f"the device indexes in 32 bits, and the kernel would loop over {points:,} elements")
    for option in schedule.options(spec, sizes):
        if not gpu.loop_limit or ceil_div(option.tasks, _MAX_GROUPS) * (option.steps + 1) < gpu.loop_limit:
            return option
    raise beyond_limits(
        f"the driver cuts a thread's loops short after {gpu.loop_limit:,} iterations, and this needs more"
    )


def _rows_and_length(spec: Spec, sizes: Sequence[int]) -> tuple[int, int]:
    *outer, length = spec.extents(sizes)
    return math.prod(outer), length


def element_steps(spec: Spec) -> int:
    """The loop iterations that one element costs, at most."""
    return 1 + sum(REMAINDER_STEPS.get(node.dtype, 0) for node in spec.nodes if node.op == "remainder")


def thread_option(spec: Spec, sizes: Sequence[int]) -> Option:
    """A thread for each row."""
    rows, length = _rows_and_length(spec, sizes)
    return Option(ceil_div(rows, THREADS), (length + 1) * element_steps(spec))


def team_options(spec: Spec, sizes: Sequence[int], adjacent: bool) -> Iterator[Option]:
    """A team for each row, at first so wide that each thread has a few elements, and then ever wider."""
    (rows, length), element, tree = _rows_and_length(spec, sizes), element_steps(spec), THREADS.bit_length()
    passes = 1 + sum(node.op in REDUCTIONS for node in spec.nodes)
    per_element = element + tree * sum(node.op in SCANS for node in spec.nodes)
    # Teams that interleave stay narrow enough to read whole cache lines.
    most = length // 4 if adjacent else min(length // 4, _PLENTY // rows, THREADS // min(rows, 16))
    width = 1 << max(min(most, THREADS), 1).bit_length() - 1
    while width <= THREADS:
        steps = passes * ((ceil_div(length, width) + 1) * per_element + tree) + element
        yield Option(ceil_div(rows * width, THREADS), steps, width)
        width *= 2
