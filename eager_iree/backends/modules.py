"""Upstream modules as IREE compiles and runs them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch

from .. import interrupts
from ..compiler.build import Build
from ..compiler.worker import Failure, Stage
from ..core.device import Array, Invoker
from ..core.program import Dense, Invoke, Scalar
from ..core.source import AtenSource
from ..core.spec import Number
from ..core.strides import Shape
from ..errors import CompileError

if TYPE_CHECKING:
    from ..runtime.hal import Driver
    from ..runtime.modules import ModuleFunction


def blame(source: AtenSource, label: str, failure: Failure) -> str:
    """What failed. In a whole graph, the locations in the compiler's message name the op."""
    if source.pipeline == "op":
        return f"The module for {label}"
    blamed = re.search(r'(\w+\.\w+\.\w+)"?:\d+:0', failure.details)
    ops = sorted(set(re.findall(r'loc\("(\w+\.\w+\.\w+)"', source.text)))
    return f"{label}, at {blamed[1] if blamed else 'one of ' + ', '.join(ops)},"


def check_shapes(step: Invoke, shapes: Sequence[Sequence[int]], name: str) -> None:
    """With dynamic sizes no compiler has checked them, and later kernels would read past a result that is short."""
    wanted = [result.shape for result in step.results]
    fits = len(shapes) == len(wanted) and all(
        len(found) == len(shape) and all(size in (None, other) for size, other in zip(shape, found))
        for found, shape in zip(shapes, wanted)
    )
    if not fits:
        raise _failed_run(step.source, name, f"its results have shapes {[tuple(s) for s in shapes]}, not {wanted}")


def _failed_run(source: AtenSource, name: str, reason: str) -> CompileError:
    command = "iree-compile --iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu input.mlir"
    stage = Stage("execution", source.text, f"{command} -o output.vmfb")
    return Failure(stage, reason, transient=False).as_error(f"The module for {name}")


class IreeModule:
    """What the IREE backend's `compile` returns for an upstream module: a function of device arrays, which gives
    one array or a tuple of them. It is an `UpstreamKernel` too."""

    def __init__(self, driver: "Driver", source: AtenSource, build: Build, name: str) -> None:
        self._driver, self.source, self._build, self._name = driver, source, build, name
        self.from_disk = build.from_disk
        self._function: ModuleFunction | None = None

    def ready(self) -> bool:
        return self._build.poll()

    def wait(self) -> None:
        self._build.wait()

    def _loaded(self) -> "ModuleFunction":
        from ..runtime.modules import ModuleFunction  # It imports IREE's runtime.

        if self._function is None:
            module = self._build.module(lambda failure: blame(self.source, self._name, failure))
            self._function = ModuleFunction(self._driver, module, self._build.symbol, self.source.pipeline == "op")
        return self._function

    def _argument(self, given: Array | Number, operand: Dense | Scalar) -> Array | Number:
        """An operand with open sizes has its shape already."""
        if operand.dtype is None:
            return given
        array, shape = self._driver.adopt(given), operand.shape if type(operand) is Dense else ()
        return array if None in shape else array.view(cast(Shape, shape), operand.dtype)

    def invoker(self, step: Invoke) -> Invoker:
        function = self._loaded()
        dtypes = [result.dtype for result in step.results]

        def invoke(operands: Sequence[Array | Number]) -> Sequence[Array]:
            arguments = list(map(self._argument, operands, step.operands))
            try:
                results = function(arguments, dtypes)
            except (RuntimeError, ValueError, IndexError) as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise torch.OutOfMemoryError(
                        f"IREE device {self._driver.name!r} is out of memory: {error}"
                    ) from None
                if type(error) not in (RuntimeError, ValueError, IndexError):
                    raise
                raise _failed_run(self.source, self._name, str(error)) from None
            check_shapes(step, [array.size for array in results], self._name)
            return results

        return invoke

    @interrupts.held
    def __call__(self, *arguments: Array) -> Array | tuple[Array, ...]:
        results = self._loaded()([self._driver.adopt(array) for array in arguments])
        return results[0] if len(results) == 1 else tuple(results)
