"""Elementwise kernels on a GPU: a thread per element."""

from collections.abc import Iterator

from ...core.spec import Geometry, Kind, Spec
from ...core.target import Gpu
from ..builder import product, unravel
from ..frame import Frame
from ..point import Point
from .limits import GpuSchedule, Option, thread_option
from .team import for_each_thread


class GpuElementwise(GpuSchedule):
    kind: Kind = "map"

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        yield thread_option(spec, geometry)

    def emit(self, frame: Frame) -> None:
        sizes, stores = frame.sizes, frame.spec.stores
        for_each_thread(frame, product(sizes), lambda flat: Point(frame, unravel(flat, sizes)).finish(stores))
