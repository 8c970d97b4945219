"""Elementwise kernels on a GPU: a thread per element."""

from collections.abc import Iterator, Sequence

from ...core.spec import Kind, Spec
from ..builder import Register, product, unravel
from ..frame import Frame
from ..point import Point
from .limits import GpuSchedule, Option, thread_option
from .team import THREADS, for_each_workgroup, thread_number


class GpuElementwise(GpuSchedule):
    kind: Kind = "map"

    def options(self, spec: Spec, sizes: Sequence[int]) -> Iterator[Option]:
        yield thread_option(spec, sizes)

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        total, thread = product(frame.sizes), thread_number(b)

        def task(number: Register) -> None:
            flat = number * THREADS + thread
            b.branch(flat < total, lambda: Point(frame, unravel(flat, frame.sizes)).finish(frame.spec.stores))

        for_each_workgroup(b, total.ceil_div(THREADS), task)
