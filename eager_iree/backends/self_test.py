"""A few kernels with known results. A target that does not match its device fails silently, with wrong sums
or lost stores, so a GPU runs these before it is trusted."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ..compiler import bundled
from ..compiler.build import Build
from ..core.dtypes import BY_NAME
from ..core.spec import Access, Binding, Node, Number, Spec, Store
from ..core.target import Target, override_variable
from ..errors import CompileError, DeviceUnavailableError
from ..kernels import table
from ..runtime.array import numpy_dtype
from ..runtime.gpu.driver import GpuDriver

_ROWS, _LENGTH = 3, 1001
_COUNT = 7
_TYPES = {"si64": "", "f64": "f64", "si16": "i16", "si8": "i8"}


class _Case(NamedTuple):
    """`contents` holds each binding's elements: as given if the kernel reads it, or as expected."""

    name: str
    spec: Spec
    scalars: list[Number]
    contents: list[np.ndarray]


def _row_sums() -> _Case:
    """Each sum is added to its result, so a row that two workgroups both take shows too."""
    spec = Spec(
        "rows",
        (3, 2),
        (Binding("f32", False), Binding("f32", True)),
        (Access("unit", False), Access("fixed", True)),
        (Node("load", "f32", (), (0, 0)), Node("sum", "f32", (0,))),
        (Store(1, 1, 1, combine="sum"),),
    )
    values = np.arange(_ROWS * _LENGTH, dtype=np.float32)
    scalars: list[Number] = [1, 1, _ROWS, 1, _LENGTH, *(0, 0, 0, _LENGTH, 0, 1), *(0, 0, 0, 1, 0, 0)]
    return _Case("sums", spec, scalars, [values, values.reshape(_ROWS, _LENGTH).sum(1)])


def _stores(without: tuple[str, ...]) -> _Case:
    """Neighbouring threads store an odd number of elements of each width."""
    dtypes = [dtype for dtype, feature in _TYPES.items() if feature not in without]
    spec = Spec(
        "map",
        (4, 0),
        tuple(Binding(dtype, True) for dtype in dtypes),
        (Access("unit", False),) * 2,
        (Node("position", "si64", (), (0,)), *(Node("cast", dtype, (0,)) for dtype in dtypes[1:])),
        tuple(Store(i, i, 1) for i in range(len(dtypes))),
    )
    contents = [np.arange(100, 100 + _COUNT, dtype=numpy_dtype(BY_NAME[dtype])) for dtype in dtypes]
    return _Case("stores", spec, [1, 1, 1, _COUNT, *(100, 0, 0, 0, 1), *(0, 0, 0, 0, 1)], contents)


def _cases(target: Target) -> list[_Case]:
    return [_row_sums(), _stores(target.gpu.without if target.gpu else ())]


def specs(target: Target) -> list[Spec]:
    """What a bundle must hold for a GPU to be opened with it."""
    return [case.spec for case in _cases(target)]


class SelfTest:
    """Its kernels are cached like any others, and do not count in `stats()`."""

    def __init__(self, device: GpuDriver) -> None:
        self._device, self._cases = device, _cases(bundled.planned_target(device.target))
        try:
            self._builds = [Build(case.spec, device.target, "self-test", "the self-test") for case in self._cases]
        except CompileError as error:
            raise DeviceUnavailableError(f"device {device.name!r} cannot run its self-test: {error}") from None

    def _failure(self, problem: str) -> DeviceUnavailableError:
        return DeviceUnavailableError(
            f"device {self._device.name!r} failed its self-test: {problem}\nUpdate its driver, or correct "
            f"the target with {override_variable(self._device.target.device)}; it was {self._device.target.gpu}"
        )

    def module(self, number: int = 0) -> bytes:
        try:
            return self._builds[number].module()
        except CompileError as error:
            raise self._failure(str(error)) from error

    def run(self) -> None:
        device = self._device
        device.start(self.module())
        for number, (name, spec, scalars, contents) in enumerate(self._cases):
            arrays = [device.allocator(content.nbytes, torch.uint8)() for content in contents]
            for binding, array, content in zip(spec.bindings, arrays, contents):
                device.upload(array, (np.zeros_like(content) if binding.written else content).view(np.uint8))
            grids = functools.partial(table.grids, spec, scalars, self._builds[number].target)
            device.launcher(self.module(number), self._builds[number].symbol, spec, grids)(arrays)
            for i in spec.written:
                found = np.empty_like(contents[i])
                device.download(arrays[i], found.view(np.uint8))
                if not np.array_equal(found, contents[i]):
                    raise self._failure(f"its {found.dtype} {name} gave {found.tolist()}, not {contents[i].tolist()}")
